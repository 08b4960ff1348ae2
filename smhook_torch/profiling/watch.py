"""Follows DataLoaders, and DDP's wait for buffers, for as long as profiling is on."""

import functools
import os
import threading
import weakref
from array import array
from typing import Any

import numpy as np
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, dataloader

from smhook.adapter import Recorder
from smhook.profiler import batches, stored
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase
from smhook.values.statistics import Floats
from smhook_torch.patching import Method, Patch, Wrap, calling
from smhook_torch.profiling import workers
from smhook_torch.steps.patches import untraced

#: Bounds the events that wait in memory while a loader is read and no step ends.
_MOST_EVENTS = 100_000
_COLUMNS = len(stored.COLUMNS[stored.EVENTS])
_DATA_WAIT = Phase.DATA_WAIT


class Watch:
    """The `_around` methods replace PyTorch's, and get the original, then its arguments."""

    def __init__(self, profiler: Profiler, recorder: Recorder) -> None:
        #: The settings of the loader that was read last, unless they are recorded already.
        self.new_loader: tuple[Any, ...] | None = None
        self._profiler = profiler
        self._recorder = recorder
        self._pid = os.getpid()
        self._patches: list[Patch] = []
        #: Rows end to end: a tuple for each would bring on garbage collections.
        self._events = array("d")
        self._rings: list[tuple[weakref.ref[Any], batches.Rings]] = []
        self._reading = threading.Lock()
        self._batches = 0
        self._described: set[tuple[Any, ...]] = set()
        profiler.sources.append(self._take_events)

    def start(self) -> None:
        self._profiler.training_thread, self._described = threading.get_ident(), set()
        for iterator, rings in workers.take_early_rings():
            self._add_rings(iterator, rings)
        self._patch(DataLoader, "__iter__", calling(untraced(self._around_iter)))
        self._patch(dataloader._BaseDataLoaderIter, "__next__", self._wrap_next)
        self._patch(workers.ITERATOR, "__init__", calling(self._around_start))
        sync = calling(untraced(self._around_buffer_sync))
        self._patch(DistributedDataParallel, "_sync_buffers", sync)
        for fetcher in workers.FETCHERS:
            self._patch(fetcher, "fetch", functools.partial(batches.timed_fetch, self._loaded))

    def stop(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def describe_new_loader(self) -> None:
        loader, self.new_loader = self.new_loader, None
        if loader is not None:
            self._described.add(loader)
            names = ("num_workers", "persistent_workers")
            self._profiler.describe_loader(**dict(zip(names, loader, strict=True)))

    def _patch(self, owner: type, name: str, wrap: Wrap) -> None:
        self._patches.append(Patch(owner, name, wrap))

    def _timed(self, phase: Phase, original: Method, instance: Any) -> Any:
        if threading.get_ident() != self._profiler.training_thread:
            return original(instance)
        enter = self._profiler.enter
        previous = enter(phase)
        try:
            return original(instance)
        finally:
            enter(previous)

    def _around_iter(self, original: Method, loader: DataLoader[Any]) -> Any:
        if loader.num_workers:
            self._profiler.loader_starts_workers()
        return self._timed(_DATA_WAIT, original, loader)

    def _wrap_next(self, original: Method, patch: Patch) -> Method:
        def timed_next(iterator: Any) -> Any:
            if not patch.is_on:
                return original(iterator)
            self._batches += 1
            if not self._batches % batches.BATCHES_BETWEEN_READS:
                self._read_rings()
            loader = (iterator._num_workers, iterator._persistent_workers)
            self.new_loader = None if loader in self._described else loader
            return self._timed(_DATA_WAIT, original, iterator)

        return untraced(timed_next)

    def _around_buffer_sync(self, original: Method, model: DistributedDataParallel) -> Any:
        """Here a rank waits for the others. As `other`, it would look like the slow one."""
        return self._timed(Phase.FORWARD, original, model)

    def _around_start(self, original: Method, iterator: Any, loader: DataLoader[Any]) -> None:
        workers.start_timed(self._add_rings, self._recorder.failed, original, iterator, loader)

    def _add_rings(self, iterator: weakref.ref[Any], rings: batches.Rings) -> None:
        with self._reading:
            self._rings.append((iterator, rings))

    def _loaded(self, start: float, seconds: float, collating: float) -> None:
        self._events.fromlist([stored.LOAD_BATCH, start, seconds, self._pid, -1, collating])

    def _read_rings(self) -> None:
        with self._reading:
            # Asked first: the workers of an iterator that is gone have written all they will.
            alive = [(iterator, rings) for iterator, rings in self._rings if iterator() is not None]
            for _, rings in self._rings:
                for row in rings.read():
                    self._events.extend(row)
            self._rings = alive
            del self._events[: -_MOST_EVENTS * _COLUMNS]

    def _take_events(self) -> Floats:
        self._read_rings()
        with self._reading:
            taken = self._events[:]
            del self._events[: len(taken)]  # another thread's loader may have added to them
        return np.array(taken, np.float64).reshape(-1, _COLUMNS)
