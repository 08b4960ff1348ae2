"""Timing the loading of each batch, in whichever process loads it.

A fetcher has `fetch(index)` and `collate_fn`, as PyTorch's does. A spawned worker imports this as
it starts, and an adapter's package would take it seconds.
"""

import ctypes
import functools
import multiprocessing
import os
import threading
import time
import weakref
from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from smhook.adapter.patching import Patch
from smhook.config.sources import resolve_settings
from smhook.exceptions import ConfigError
from smhook.job import order
from smhook.profiler import sagemaker, stored
from smhook.profiler.config import parse_profile
from smhook.values.statistics import Floats

#: Takes a batch's start since the epoch, its seconds, and those in collate.
Report = Callable[[float, float, float], None]
Row = tuple[float, ...]

#: The training process empties the rings at least this often, counted in batches.
_BATCHES_BETWEEN_READS = 256

_FIELDS = 4
#: Bounds the events that wait in memory while a loader is read and no step ends.
_MOST_EVENTS = 100_000
_COLUMNS = len(stored.COLUMNS[stored.EVENTS])


def timed_fetch(
    report: Report, original: Callable[..., Any], switch: Patch | None = None
) -> Callable[..., Any]:
    """A fetcher's `fetch`. A call that raises, as at the data's end, loaded no batch."""

    def fetch(fetcher: Any, index: Any) -> Any:
        if switch is not None and not switch.is_on:
            return original(fetcher, index)
        collate, collating = fetcher.collate_fn, 0.0

        def timed_collate(samples: Any) -> Any:
            nonlocal collating
            began = time.perf_counter()
            batch = collate(samples)
            collating = time.perf_counter() - began
            return batch

        fetcher.collate_fn = timed_collate
        start, began = time.time(), time.perf_counter()
        try:
            batch = original(fetcher, index)
        finally:
            fetcher.collate_fn = collate
        report(start, time.perf_counter() - began, collating)
        return batch

    return fetch


class Rings:
    """Shared memory with a ring of events for each of a loader's workers.

    It reaches the workers as an argument, so it works under every start method. Writing takes no
    system call and no lock, and nothing is left behind if a process is killed. A worker cannot
    get further ahead of training than its prefetch, so no ring overflows.
    """

    def __init__(self, workers: int, prefetch: int) -> None:
        self._capacity = 2 * _BATCHES_BETWEEN_READS + prefetch
        self._written = multiprocessing.RawArray(ctypes.c_int64, workers)
        self._values = multiprocessing.RawArray(ctypes.c_double, workers * self._capacity * _FIELDS)
        self._read = [0] * workers

    def write(self, worker: int, start: float, seconds: float, collating: float) -> None:
        count = self._written[worker]
        self._values[self._slot(worker, count)] = [start, seconds, os.getpid(), collating]
        self._written[worker] = count + 1

    def read(self) -> list[Row]:
        """The events since the last call, as rows of `stored.EVENTS`."""
        rows: list[Row] = []
        for worker, written in enumerate(self._written[:]):
            for count in range(max(self._read[worker], written - self._capacity), written):
                start, seconds, pid, collating = self._values[self._slot(worker, count)]
                rows.append((stored.LOAD_BATCH, start, seconds, pid, worker, collating))
            self._read[worker] = written
        return rows

    def _slot(self, worker: int, count: int) -> slice:
        first = (worker * self._capacity + count % self._capacity) * _FIELDS
        return slice(first, first + _FIELDS)


def start_worker(
    rings: Rings, fetchers: Iterable[Any], then: Callable[[int], None] | None, worker: int
) -> None:
    """A `worker_init_fn`. Its patch ends with the worker's process."""
    report = functools.partial(rings.write, worker)
    for kind in fetchers:
        kind.fetch = timed_fetch(report, kind.fetch)
    if then is not None:
        then(worker)


class BatchEvents:
    """The batches of this process and of loaders' workers. `take` is a profiler's source."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        #: Rows end to end: a tuple for each would bring on garbage collections.
        self._events = array("d")
        self._rings: list[tuple[weakref.ref[Any], Rings]] = []
        self._reading = threading.Lock()
        self._batches = 0

    def add_rings(self, iterator: weakref.ref[Any], rings: Rings) -> None:
        with self._reading:
            self._rings.append((iterator, rings))

    def loaded_here(self, start: float, seconds: float, collating: float) -> None:
        self._events.fromlist([stored.LOAD_BATCH, start, seconds, self._pid, -1, collating])

    def count_batch(self) -> None:
        self._batches += 1
        if not self._batches % _BATCHES_BETWEEN_READS:
            self._read_rings()

    def take(self) -> Floats:
        self._read_rings()
        with self._reading:
            taken = self._events[:]
            del self._events[: len(taken)]  # another thread's loader may have added to them
        return np.array(taken, np.float64).reshape(-1, _COLUMNS)

    def _read_rings(self) -> None:
        with self._reading:
            # Asked first: the workers of an iterator that is gone have written all they will.
            alive = [(iterator, rings) for iterator, rings in self._rings if iterator() is not None]
            for _, rings in self._rings:
                for row in rings.read():
                    self._events.extend(row)
            self._rings = alive
            del self._events[: -_MOST_EVENTS * _COLUMNS]


def will_profile() -> bool:
    """Whether the hook that `smhook run` has yet to make will have the profiler on."""
    arguments = order.Order.current().arguments if order.VARIABLE in os.environ else {}
    try:
        setting = resolve_settings({"out_dir": os.curdir, **arguments}).profile
        if setting is not None:
            return parse_profile(setting) is not None
    except ConfigError:  # the hook will report it
        return False
    smdebug_file = sagemaker.profiler_config_path()
    return smdebug_file is not None and os.path.exists(smdebug_file)
