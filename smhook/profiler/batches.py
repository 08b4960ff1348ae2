"""Timing the loading of each batch, in whichever process loads it.

A fetcher is PyTorch's: it has `fetch(index)` and `collate_fn`. This lies outside smhook_torch
because a spawned worker imports it as it starts, and that package takes seconds to import.
"""

import ctypes
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from smhook.profiler import stored

#: Takes a batch's start since the epoch, its seconds, and those in collate.
Report = Callable[[float, float, float], None]
Row = tuple[float, ...]

#: The training process empties the rings at least this often, counted in batches.
BATCHES_BETWEEN_READS = 256

_FIELDS = 4


class Switch(Protocol):
    is_on: bool


def timed_fetch(
    report: Report, original: Callable[..., Any], switch: Switch | None = None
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
        self._capacity = 2 * BATCHES_BETWEEN_READS + prefetch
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
