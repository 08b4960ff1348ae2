import os
import threading
from collections import Counter
from statistics import median

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset, dataloader
from torch.utils.data._utils import fetch

import smhook
from smhook.profiler import breakdown, stored
from smhook.profiler.reading import read_columns
from smhook_torch.profiling.loaders import watch_early
from tests.profiler.helpers import findings
from tests.smhook_torch.helpers import series
from tests.smhook_torch.profiling.jobs import (
    Samples,
    Sleepy,
    profiled,
    slow_collate,
    slow_start,
    train,
)


def loads(out_dir):
    """Each `load_batch` event's process id and seconds."""
    events = read_columns(list(smhook.create_trial(out_dir).iter_steps()), stored.EVENTS)
    chosen = events["kind"] == stored.LOAD_BATCH
    return list(zip(events["pid"][chosen].tolist(), events["seconds"][chosen], strict=True))


def by_process(batches):
    return Counter(pid for pid, _ in batches)


@pytest.mark.parametrize("method", [None, "fork", "spawn", "forkserver"])
def test_one_event_for_each_batch_in_the_process_that_loaded_it(out_dir, method):
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    model, loader = Sleepy(), DataLoader(Samples(10, 0.06), 2, **(options if method else {}))
    with profiled(out_dir, model):
        loaded = train(model, loader) + train(model, loader)

    assert by_process(loads(out_dir)) == by_process(loaded)
    assert (os.getpid() in by_process(loaded)) == (method is None)
    measured, slept = (median(x for _, x in each) for each in (loads(out_dir), loaded))
    assert measured == pytest.approx(slept, rel=0.1)
    assert "in the dataset" in findings(out_dir)["dataloader"].advice
    assert loader.worker_init_fn is None
    assert len(train(model, loader)) == 5, "workers that outlive the hook go on working"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_collate_and_a_slow_start_are_waits_and_not_compute(out_dir, workers):
    model = Sleepy()
    loader = DataLoader(
        Samples(20), collate_fn=slow_collate, num_workers=workers, worker_init_fn=slow_start
    )
    with profiled(out_dir, model):
        slept = [seconds for _, seconds in train(model, loader)]
    trial = smhook.create_trial(out_dir)

    times, waits = breakdown(trial), series(trial, "profile/data_wait")
    assert times.collate.median_ms == pytest.approx(1000 * median(slept), rel=0.1)
    assert times.phases["forward"].median_ms < 10
    if workers:
        assert waits[0] >= 0.25
    else:
        assert np.median(np.divide(waits, slept)) == pytest.approx(1, rel=0.1)
        assert "in collate_fn" in findings(trial)["dataloader"].advice


@pytest.mark.parametrize("asked", ["1", "0"])
def test_workers_that_start_before_the_hook_as_under_smhook_run(out_dir, monkeypatch, asked):
    monkeypatch.setenv("SMHOOK_PROFILE", asked)
    plain = dataloader._MultiProcessingDataLoaderIter.__init__
    watch_early()
    batches, model = iter(DataLoader(Samples(6), num_workers=2)), Sleepy()
    with profiled(out_dir, model):
        loaded = train(model, batches)
    assert by_process(loads(out_dir)) == (by_process(loaded) if asked == "1" else {})
    assert dataloader._MultiProcessingDataLoaderIter.__init__ is plain


class Stream(IterableDataset):
    def __iter__(self):
        return (Samples(3)[index] for index in range(3))


@pytest.mark.parametrize("workers", [0, 2])
def test_the_end_of_a_stream_is_no_batch(out_dir, workers):
    model = Sleepy()
    with profiled(out_dir, model):
        loaded = train(model, DataLoader(Stream(), 2, num_workers=workers))
    assert by_process(loads(out_dir)) == by_process(loaded)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(700))


def test_more_batches_between_steps_than_a_ring_holds(out_dir):
    model = Sleepy()
    with profiled(out_dir, model):
        assert len(list(DataLoader(Numbers(), None, num_workers=1))) == 700
        train(model, DataLoader(Samples(1)))
    assert len(loads(out_dir)) == 701


def test_another_threads_wait_is_not_trainings(out_dir):
    model, batches = Sleepy(), []
    with profiled(out_dir, model):
        thread = threading.Thread(target=lambda: batches.extend(DataLoader(Samples(3))))
        thread.start()
        thread.join()
        train(model, batches)
    assert breakdown(out_dir).phases["data_wait"].total_secs == 0
    assert len(loads(out_dir)) == 3


def test_a_datasets_error_reaches_the_loop(out_dir):
    with profiled(out_dir, Sleepy()), pytest.raises(ValueError, match="non-negative"):
        next(iter(DataLoader(Samples(1, delay=-1))))


def test_patches_are_only_there_while_profiling_in_whatever_order_hooks_close(tmp_path):
    def methods():
        iterators = (dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
        return [dict(vars(x)) for x in (DataLoader, *iterators, fetch._MapDatasetFetcher)]

    before = methods()
    with profiled(tmp_path / "off", Sleepy(), profile=False):
        assert methods() == before
    first, second = (profiled(tmp_path / name, Sleepy()) for name in "ab")
    first.close()
    assert methods() != before
    second.close()
    assert methods() == before
