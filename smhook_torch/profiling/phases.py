"""Marks a PyTorch job's phases as its hook sees them begin and end."""

import functools
from collections.abc import Callable
from threading import get_ident

from smhook.adapter import OpenStep
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase
from smhook_torch.profiling.device import EventClock
from smhook_torch.profiling.watch import Watch
from smhook_torch.steps.job import Job, Observer

_BACKWARD, _OPTIMIZER = Phase.BACKWARD, Phase.OPTIMIZER


class PhaseMarker(Observer):
    """The job's `Marks` while profiling is on."""

    def __init__(self, job: Job, profiler: Profiler) -> None:
        marks: list[Callable[[], object]] = [functools.partial(profiler.enter, x) for x in Phase]
        self.forward_begins = marks[Phase.FORWARD]
        self.phase_ends = self.backward_ends = marks[Phase.OTHER]
        # An optimizer's closure runs backward passes, and so does a forward pass that takes
        # gradients itself. Any other phase that is still open was left by an exception.
        self._after_backward = [
            marks[x if x in (Phase.OPTIMIZER, Phase.FORWARD) else Phase.OTHER] for x in Phase
        ]
        self._job = job
        self._profiler = profiler
        self._enter = profiler.enter
        self._watch = Watch(profiler, job.recorder)

    def switch(self, on: bool) -> None:
        job = self._job
        job.marks = self if on else None
        if on:
            job.add_observers([self])
            self._watch.start()
        else:
            job.remove_observers([self])
            self._watch.stop()

    def step_began(self, step: OpenStep) -> None:
        self._job.remove_observers([self])  # only the first step is of interest
        self._find_device()

    def backward_begins(self) -> Callable[[], object]:
        self.backward_ends = self._after_backward[self._enter(_BACKWARD)]
        return self.backward_ends

    def update_begins(self) -> None:
        """Now this thread, and the loader that was read last, are surely training's."""
        self._profiler.training_thread = get_ident()
        if self._watch.new_loader is not None:
            self._watch.describe_new_loader()
        self._enter(_OPTIMIZER)

    def _find_device(self) -> None:
        """The first accelerator that holds a parameter."""
        for model in self._job.models:
            for parameter in model.module.parameters():
                if clock := EventClock.of(parameter.device):
                    self._profiler.use_device(clock)
                    return
