"""Marks a PyTorch job's phases as its hook sees them begin and end."""

import functools
from collections.abc import Callable
from threading import get_ident

from smhook.adapter import OpenStep
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase
from smhook_torch.observer import Job, Observer
from smhook_torch.profiling.device import EventClock
from smhook_torch.profiling.watch import Watch

_FORWARD, _BACKWARD, _OPTIMIZER = Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER
_OTHER = Phase.OTHER


class PhaseMarker(Observer):
    """The job's `Marks` while profiling is on."""

    def __init__(self, job: Job, profiler: Profiler) -> None:
        self.forward_begins: Callable[[], object] = functools.partial(profiler.enter, _FORWARD)
        self.phase_ends: Callable[[], object] = functools.partial(profiler.enter, _OTHER)
        self._job = job
        self._profiler = profiler
        self._enter = profiler.enter
        self._watch = Watch(profiler, job.recorder)
        self._needs_device = False
        self._after_backward = _OTHER

    def switch(self, on: bool) -> None:
        job = self._job
        job.marks, self._needs_device = self if on else None, on
        if on:
            job.add_observers([self])
            self._watch.start()
        else:
            job.remove_observers([self])
            self._watch.stop()

    def step_began(self, step: OpenStep) -> None:
        self._watch.training_thread = get_ident()
        if self._needs_device:
            self._needs_device = False
            self._find_device()

    def backward_begins(self) -> Callable[[], object]:
        previous = self._enter(_BACKWARD)
        # An optimizer's closure runs backward passes, and so does a forward pass that takes
        # gradients itself. Any other phase that is still open was left by an exception.
        self._after_backward = previous if previous in (_OPTIMIZER, _FORWARD) else _OTHER
        return self.backward_ends

    def backward_ends(self) -> None:
        self._enter(self._after_backward)

    def update_begins(self) -> None:
        self._watch.update_begins()
        self._enter(_OPTIMIZER)

    def _find_device(self) -> None:
        """The first accelerator that holds a parameter."""
        for model in self._job.models:
            for parameter in model.module.parameters():
                if clock := EventClock.of(parameter.device):
                    self._profiler.use_device(clock)
                    return
