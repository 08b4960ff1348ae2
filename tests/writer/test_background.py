"""The queue's bound, and what a slow, stalled, failing or full store costs."""

import errno
import gc
import io
import itertools
import os
import threading
import time
import tracemalloc

import numpy as np
import pytest

import smhook
from smhook.config.settings import Settings
from smhook.writer import background, encoder, segments
from tests.helpers import notices, record, run_python, saving_all
from tests.jobs import assert_holds, expected, train, wait_until


@pytest.fixture
def disk(monkeypatch):
    """`disk.before_write(path)` runs before each write to a segment, and may wait or raise."""

    class Disk(io.FileIO):
        before_write = staticmethod(lambda path: None)

        def write(self, data):
            try:
                Disk.before_write(self.name)
            except OSError:
                super().write(data[: len(data) // 2])  # as a disk that fills up does
                raise
            return super().write(data)

    monkeypatch.setattr(segments, "io", type("io", (), {"FileIO": Disk}))
    return Disk


def full(path):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def lost(trial, what):
    return sum(gap.data["count"] for gap in trial.notes("gap") if gap.data["lost"] == what)


def test_a_slow_store_loses_nothing_and_memory_stays_within_the_bound(out_dir, disk):
    disk.before_write = lambda path: time.sleep(0.003)
    hook = saving_all(out_dir, queue_bytes=2 << 20)
    train(hook, 1, size=50_000)
    tracemalloc.start()
    train(hook, 59, size=50_000)  # 24 MB
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert hook.flush()
    assert peak < 5 << 20  # the queue, the step in hand, and what `train` itself makes
    assert_holds(out_dir, 60, size=50_000)


def test_a_step_larger_than_the_queue_streams_through_it(out_dir):
    tensors = {f"w{n}": np.full(50_000, float(n)) for n in range(50)}  # 20 MB
    hook = saving_all(out_dir, queue_bytes=2 << 20)
    tracemalloc.start()
    record(hook, tensors | {"huge": np.ones(300_000)})
    assert hook.flush()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    (step,) = smhook.create_trial(out_dir).iter_steps()
    assert all(np.array_equal(step.tensors[name], value) for name, value in tensors.items())


def test_a_streamed_step_is_invisible_until_it_is_finished(out_dir):
    hook = saving_all(out_dir, queue_bytes=100_000)
    step = hook.recorder.begin_step(smhook.modes.TRAIN)
    for n in range(5):
        step.capture([hook.recorder.declare(f"w{n}", "weight")], [np.ones(10_000)])
    assert hook.flush()
    assert smhook.create_trial(out_dir).steps() == []


def test_a_stalled_store_costs_whole_tensors_first_and_then_steps(out_dir, disk, monkeypatch):
    monkeypatch.setattr(background, "RESERVE_BYTES", 30_000)
    awake = threading.Event()
    hook = saving_all(out_dir, queue_bytes=50_000)
    train(hook, 2, size=1000)
    assert hook.flush()
    with monkeypatch.context() as stalled:
        stalled.setattr(Settings, "stall_secs", 0.3)
        disk.before_write = lambda path: awake.wait(120)
        train(hook, 60, size=1000)
        assert not hook.flush() and not hook.flush(0.01)
    awake.set()
    hook.flush()
    train(hook, 2, size=1000)
    hook.close()
    trial = smhook.create_trial(out_dir)
    whole, steps = trial.tensor("w").values(), trial.steps()
    assert steps[:-2] == list(range(len(steps) - 2)) and steps[-2:] == list(whole)[-2:] == [62, 63]
    assert 64 - len(steps) == lost(trial, "steps") > 0
    assert len(steps) - len(whole) == lost(trial, "tensors") > 10
    assert all(np.array_equal(value, expected(step, size=1000)) for step, value in whole.items())


def test_one_failed_write_loses_nothing(out_dir, disk):
    count = itertools.count(1)
    disk.before_write = lambda path: next(count) == 3 and full(path)
    with saving_all(out_dir, queue_bytes=5000, strict=True) as hook:
        train(hook, 20)
    assert next(count) > 3
    assert notices(assert_holds(out_dir, 20)) == []


def test_a_store_that_fails_from_the_third_write_on_stops_nothing(out_dir, disk, caplog):
    count = itertools.count(1)
    disk.before_write = lambda path: next(count) >= 3 and full(path)
    hook = saving_all(out_dir, queue_bytes=5000, flush_secs=0.2)
    train(hook, 50)
    assert not hook.flush()
    hook.close()
    assert caplog.text.count("writing the run failed: OSError: [Errno 28]") == 1
    trial = smhook.create_trial(out_dir)
    assert f"{50 - len(trial.steps())} steps were lost" in caplog.text
    assert trial.damage == []


def test_strict_raises_the_stores_error(out_dir, disk):
    disk.before_write = full
    with (
        pytest.raises(OSError, match="No space"),
        saving_all(out_dir, flush_secs=0.1, strict=True) as hook,
    ):
        train(hook, 1)
        hook.flush()


def test_recording_resumes_when_a_full_disk_has_room_again(out_dir, disk):
    with saving_all(out_dir, flush_secs=0.1) as hook:
        for before_write in (full, lambda path: "/tensors/" in path and full(path), lambda path: 0):
            disk.before_write = before_write
            train(hook, 3)
            hook.flush()
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.tensor("w").steps()) == ([3, 4, 5, 6, 7, 8], [6, 7, 8])
    assert (lost(trial, "steps"), trial.damage, trial.status) == (3, [], "finished")
    np.testing.assert_array_equal(trial.tensor("w").value(6), expected(6))


def test_a_real_limit_on_file_size_costs_only_whole_tensors(out_dir):
    script = """
        import resource, sys
        from tests.helpers import saving_all
        from tests.jobs import train
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        train(saving_all(sys.argv[1], flush_secs=0.2), 5, size=10_000)
    """
    result = run_python(script, out_dir)
    assert result.returncode == 0 and "5 steps lost their whole tensors" in result.stderr
    assert smhook.create_trial(out_dir).tensor("loss").steps() == list(range(5))


def test_memory_does_not_grow_with_the_steps(out_dir, monkeypatch):
    monkeypatch.setattr(encoder, "_INDEX_BYTES", 20_000)
    hook, held = saving_all(out_dir, rules=[]), []
    tracemalloc.start()
    for _ in range(3):
        train(hook, 2000)
        assert hook.flush()
        gc.collect()  # empties the free lists, which grow with the queue's deepest moment
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] - held[1] < 64_000  # half of what keeping just the index would take


def test_segments_are_closed_by_size(out_dir, monkeypatch):
    monkeypatch.setattr(encoder, "_STEP_SEGMENT_BYTES", 1000)
    monkeypatch.setattr(encoder, "_TENSOR_SEGMENT_BYTES", 1000)
    with saving_all(out_dir, queue_bytes=4000) as hook:
        train(hook, 40)
    assert_holds(out_dir, 40)
    (folder,) = os.scandir(f"{out_dir}/tensors")
    assert 4 <= len(os.listdir(folder)) <= 6


def test_closing_leaves_no_thread(any_run):
    before = set(threading.enumerate())
    with saving_all(any_run) as hook:
        train(hook, 1)
    shared = "smhook-requests"
    wait_until(lambda: all(x.name == shared for x in set(threading.enumerate()) - before))
