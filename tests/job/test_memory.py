"""Memory, as the timer reads it with default settings. The tests give the ticks themselves."""

import mmap
import signal
import types
from pathlib import Path

import numpy as np
import pytest

import smhook
from smhook.job import attempt, memory_watch
from smhook.job.memory_watch import MemoryWatch
from smhook.job.vitals import Vitals
from smhook.profiler import memory
from smhook.profiler.memory import HostMemory
from smhook.profiler.reading import Place
from smhook.rules.live import LiveRules
from smhook.rules.trends import Readings
from tests.helpers import run_python

MB = 1e6


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes files below a made-up /sys/fs/cgroup."""
    monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup/own")

    def write(files):
        for name, text in files.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(text)

    return write


@pytest.fixture
def train(out_dir, monkeypatch):
    """Runs 200 steps of a second each, and returns what the job found."""
    monkeypatch.setattr(attempt.Attempt, "_begin_watching", lambda self: {})
    now = types.SimpleNamespace(step=0)
    monkeypatch.setattr(memory_watch, "time", types.SimpleNamespace(monotonic=lambda: now.step))

    def train(megabytes, limit=1000, on_device=False, error=None, **arguments):
        def gauge():
            return megabytes(now.step) * MB, (limit - megabytes(now.step)) * MB

        vitals, live = Vitals(), []
        host = (lambda: (100 * MB, 1e4 * MB)) if on_device else gauge
        vitals.device_memory = gauge if on_device else lambda: None
        monkeypatch.setattr(HostMemory, "container", lambda self: None)
        monkeypatch.setattr(HostMemory, "used", lambda self: host()[0])
        monkeypatch.setattr(HostMemory, "room", lambda self: host()[1])
        with smhook.BaseHook(out_dir, **{"on_finding": live.append} | arguments) as hook:
            act = hook.recorder.listeners.find(LiveRules).hand_over
            watch = MemoryWatch(hook.recorder, vitals, act)
            for now.step in range(200):
                with hook.step():
                    hook.record_loss(1 / (now.step + 1))
                watch.tick()
            if error:
                raise error
        return live

    return train


def found(out_dir):
    return [x for x in smhook.check(out_dir).findings if x.rule == "memory_growth"]


@pytest.mark.parametrize(
    ("megabytes", "limit", "in_the_job", "afterwards"),
    [
        (lambda step: 100 + 4 * step + 20 * (step % 3), 1000, ["warning"], ["warning"]),
        (lambda step: 300 + 20 * max(step - 170, 0), 1000, ["warning"], ["warning"]),
        (lambda step: 100 + 4 * step, 50_000, [], ["info"]),
        (lambda step: 100 + 4 * min(step, 120), 1000, [], []),
        (lambda step: 100 + 8 * min(step, 100), 1000, ["warning"], []),
        (lambda step: 900 - 800 * 0.95**step, 1000, [], []),
        (lambda step: 100 + 850 * (step > 100), 1000, [], []),
        (lambda step: 500 + 10 * (step % 25), 1000, [], []),
        (lambda step: 950 + 0.01 * step, 1000, [], []),
    ],
    ids=[
        *("leak", "late leak", "far from the limit", "a cache fills", "a huge cache fills"),
        *("a cache fills ever more slowly", "one jump", "collected", "full and level"),
    ],
)
def test_a_leak_is_a_warning_near_the_limit(
    train, out_dir, megabytes, limit, in_the_job, afterwards
):
    assert [x.severity for x in train(megabytes, limit)] == in_the_job
    assert [x.severity for x in found(out_dir)] == afterwards
    assert ("memory_growth" in smhook.check(out_dir).passed) == (not afterwards)


def test_the_warning_is_sent_and_can_stop_the_job_in_time(train, out_dir, webhook):
    with pytest.raises(smhook.StopTraining, match="memory grows by"):
        train(lambda step: 100 + 5 * step, on_finding="stop", notify=webhook.url)
    assert webhook.titles == ["memory growth"]
    assert smhook.create_trial(out_dir).steps()[-1] < 150


def test_the_rule_can_be_turned_off(train):
    assert train(lambda step: 100 + 4 * step, rules={"memory_growth": False}) == []


@pytest.mark.parametrize("rate", [0, 4])
def test_a_rank_that_is_not_the_chief_stores_only_a_leak(train, out_dir, rate):
    train(lambda step: 100, rank=0, world_size=2)
    train(lambda step: 100 + rate * step, rank=1, world_size=2)
    assert [x.worker for x in found(out_dir)] == ["worker_1"] * bool(rate)
    assert len(list(Path(out_dir).glob("steps/*"))) == 1 + bool(rate)


def test_an_accelerator_that_runs_out_gets_its_trend(train, out_dir):
    with pytest.raises(RuntimeError):
        train(lambda x: 100 + 4 * x, on_device=True, error=RuntimeError("CUDA out of memory."))
    failure, growth = smhook.check(out_dir).findings
    assert "accelerator memory had grown by 4.0 MB a step" in failure.message
    assert "killer" not in failure.message and growth.rule == "memory_growth"


def test_a_long_run_keeps_few_readings_and_still_sees_a_late_leak():
    readings = Readings()
    for step in range(20_000):
        place = Place(step, smhook.modes.TRAIN, step, "worker_0")
        readings.add(500 * MB + MB * max(step - 19_900, 0), place)
    assert len(readings.points) <= 512 and readings.overall() is None
    assert readings.latest().rate == pytest.approx(MB, rel=0.25)


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/job/step/task",
            "job/step/task/memory.max": "max",
            "job/step/memory.max": "900000000",
            "job/memory.max": "500000000",
            "job/memory.stat": "anon 100000000\nfile 390000000\nshmem 20000000",
        },
        {
            "own": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
            "memory/memory.limit_in_bytes": "500000000",
            "memory/memory.stat": "total_cache 9\ntotal_rss 100000000\ntotal_shmem 20000000",
        },
    ],
    ids=["version 2, limited by a parent", "version 1, in a container"],
)
def test_the_cgroups_limit_is_found(cgroups, files):
    cgroups(files)
    assert HostMemory().container() == (120 * MB, 380 * MB)


@pytest.mark.parametrize("limit", ["max", str(2**63), ""])
def test_a_cgroup_without_a_limit_is_none(cgroups, limit):
    cgroups({"own": "0::/", "memory.max": limit, "memory.stat": "anon 1\nshmem 1"})
    assert HostMemory().container() is None


def test_a_mapped_data_set_is_not_the_process_s_memory(tmp_path):
    (tmp_path / "data").write_bytes(bytes(30_000_000))
    host = HostMemory()
    before = host.used()
    with open(tmp_path / "data", "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert not np.frombuffer(mapped, np.uint8).any()
    assert host.used() - before < 10 * MB


@pytest.mark.parametrize(
    ("kept", "said"),
    [(2_000_000, "so the out-of-memory killer is the likely cause"), (0, "no steady growth")],
)
def test_a_kill_comes_with_the_trend(out_dir, kept, said):
    script = """
        import signal, sys, time, smhook
        smhook.job.attempt.TICK_SECS = 0.01
        hook, history = smhook.BaseHook(sys.argv[1]), []
        for step in range(40):
            with hook.step():
                hook.record_loss(1.0)
            history.append(b"x" * int(sys.argv[2]))
            time.sleep(0.02)
        hook.flush()
        signal.raise_signal(signal.SIGKILL)
    """
    assert run_python(script, out_dir, str(kept)).returncode == -signal.SIGKILL
    (finding,) = smhook.check(out_dir).findings
    assert (finding.rule, finding.severity) == ("job_failed", "error") and said in finding.message
