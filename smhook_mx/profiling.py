"""The phases of a Gluon step, for the profiler."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from smhook.adapter import COMPUTING, Patches, Phase, Profiler
from smhook_mx import _private
from smhook_mx.arrays import is_on_host

_UNMARKED = contextlib.nullcontext()


class PhaseMarks:
    """MXNet's calls only queue work. On the host, a phase is timed by waiting for that work."""

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._patches = Patches()
        self._can_wait = True
        profiler.detailed = _OperatorProfile()
        profiler.when_switched(self._switch)

    def remove(self) -> None:
        self._patches.undo()

    def phase(
        self, phase: Phase, batch: NDArray | None = None
    ) -> contextlib.AbstractContextManager[None]:
        if not self._profiler.on:
            return _UNMARKED
        if batch is not None and self._can_wait and not is_on_host(batch):
            self._can_wait = False
            why = "MXNet has no timing events, and waiting for the GPU would slow it"
            self._profiler.cannot_tell(*COMPUTING, why=why)
        return self._timed(phase) if self._can_wait else _UNMARKED

    @contextlib.contextmanager
    def _timed(self, phase: Phase) -> Iterator[None]:
        outer = self._profiler.enter(phase)
        try:
            yield
            mx.nd.waitall()
        finally:
            self._profiler.enter(outer)

    def _switch(self, on: bool) -> None:
        self._patches.undo()
        if on:
            self._patches.wrap(mx.gluon.data.DataLoader, "__iter__", self._iterate)
            self._patches.wrap(mx.io.DataIter, "__next__", self._wait_for)

    def _iterate(self, iterate: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
        self._profiler.describe_loader(num_workers=_private.loader_workers(loader))
        batches = self._wait_for(iterate, loader)
        return map(self._wait_for, itertools.repeat(next), itertools.repeat(batches))

    def _wait_for(self, fetch: Callable[[Any], Any], source: Any) -> Any:
        return self._profiler.during(Phase.DATA_WAIT, fetch, source)


class _OperatorProfile:
    """MXNet's own profiler, which writes a Chrome trace of its operators."""

    def start(self, folder: str) -> None:
        path = os.path.join(folder, "operators.trace.json")
        mx.profiler.set_config(
            filename=path, profile_symbolic=True, profile_imperative=True, continuous_dump=False
        )
        mx.profiler.set_state("run")

    def stop(self) -> None:
        mx.nd.waitall()
        mx.profiler.set_state("stop")
        mx.profiler.dump(finished=True)
