"""Follows DataLoaders and their workers, and DDP's wait for buffers, while profiling is on."""

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from smhook.adapter import Function, Patch, Patches, Phase, Profiler, Recorder, batches
from smhook.exceptions import MissingFeature
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced

_DATA_WAIT = Phase.DATA_WAIT

#: The latest loaders whose workers started before there was a hook, and the patch that saw them.
_early_rings: deque[tuple[weakref.ref[Any], batches.Rings]] = deque(maxlen=16)
_early = Patches(uncompiled, end_at_fork=True)


class LoaderWatch:
    def __init__(self, profiler: Profiler, recorder: Recorder) -> None:
        self._profiler = profiler
        self._recorder = recorder
        self._patches = Patches(uncompiled, end_at_fork=True)
        self.stop = self._patches.undo
        self._events = batches.BatchEvents()
        #: The settings of the loader that was read last, and those that are recorded already.
        self._latest: tuple[Any, ...] | None = None
        self._described: set[tuple[Any, ...] | None] = {None}

    def start(self) -> None:
        patches, events, profiler = self._patches, self._events, self._profiler
        profiler.training_thread, self._described = threading.get_ident(), {None}
        profiler.sources[:] = [events.take]
        for iterator, rings in _end_early_watch():
            events.add_rings(iterator, rings)
        patches.wrap(DataLoader, "__iter__", untraced(self._around_iter))
        patches.replace(_private.LoaderIterator, "__next__", self._wrap_next)
        for fetcher in _fetchers():
            patches.replace(
                fetcher, "fetch", functools.partial(batches.timed_fetch, events.loaded_here)
            )
        start = functools.partial(_start_workers, events.add_rings, self._recorder.failed)
        patches.wrap(_private.WorkersIterator, "__init__", start)
        # Here a rank waits for the others. As `other`, it would look like the slow one.
        sync = untraced(functools.partial(self._timed, Phase.FORWARD))
        patches.wrap(DistributedDataParallel, _private.sync_buffers.__name__, sync)

    def describe_new_loader(self) -> None:
        if (loader := self._latest) not in self._described and loader:
            self._described.add(loader)
            self._profiler.describe_loader(num_workers=loader[0], persistent_workers=loader[1])

    def _timed(self, phase: Phase, original: Function, instance: Any) -> Any:
        if threading.get_ident() != self._profiler.training_thread:
            return original(instance)
        return self._profiler.during(phase, original, instance)

    def _around_iter(self, original: Function, loader: DataLoader[Any]) -> Any:
        if loader.num_workers:
            self._profiler.loader_starts_workers()
        return self._timed(_DATA_WAIT, original, loader)

    def _wrap_next(self, original: Function, patch: Patch) -> Function:
        def timed_next(iterator: Any) -> Any:
            if not patch.is_on:
                return original(iterator)
            self._events.count_batch()
            self._latest = (
                _private.loader_workers(iterator),
                _private.are_workers_persistent(iterator),
            )
            return self._timed(_DATA_WAIT, original, iterator)

        return untraced(timed_next)


def watch_early() -> Callable[[], object]:
    """For `smhook run`, whose hook is made after the first epoch's workers. Returns the undo."""
    if batches.will_profile():
        start = functools.partial(_start_workers, lambda *both: _early_rings.append(both), None)
        with contextlib.suppress(MissingFeature):
            _fetchers()
            _early.wrap(_private.WorkersIterator, "__init__", start)
    return _end_early_watch


def _end_early_watch() -> list[tuple[weakref.ref[Any], batches.Rings]]:
    """Gives the rings of the loaders that are still being read."""
    _early.undo()
    taken = [each for each in _early_rings if each[0]() is not None]
    _early_rings.clear()
    return taken


def _fetchers() -> tuple[type, ...]:
    return _private.MapFetcher, _private.IterableFetcher


def _start_workers(
    keep: Callable[[weakref.ref[Any], batches.Rings], None],
    failed: Callable[[str, BaseException], None] | None,
    original: Function,
    iterator: Any,
    loader: DataLoader[Any],
) -> None:
    """Run an iterator's `__init__`, and hand `keep` the rings that its workers will write."""
    own = loader.worker_init_fn
    try:
        rings = batches.Rings(loader.num_workers, loader.prefetch_factor or 0)
    except OSError as error:
        if failed is not None:
            failed("timing loader workers", error)
    else:
        keep(weakref.ref(iterator), rings)
        loader.worker_init_fn = functools.partial(batches.start_worker, rings, _fetchers(), own)
    try:
        original(iterator, loader)
    finally:
        loader.worker_init_fn = own
