"""Marks a PyTorch job's phases as its hook sees them begin and end."""

import functools
from collections.abc import Callable, Sequence
from threading import get_ident

from smhook.adapter import Listener, OpenStep, Phase, Profiler, Recorder
from smhook_torch.models.model import Model
from smhook_torch.profiling.detailed import TorchProfiler
from smhook_torch.profiling.device import EventClock
from smhook_torch.profiling.loaders import LoaderWatch

_BACKWARD, _OPTIMIZER = Phase.BACKWARD, Phase.OPTIMIZER


class PhaseMarks(Listener):
    """Unlike an observer, it leaves a step its short cuts."""

    def __init__(self, recorder: Recorder, profiler: Profiler, models: Sequence[Model]) -> None:
        marks: list[Callable[[], object]] = [functools.partial(profiler.enter, x) for x in Phase]
        self.forward_begins = marks[Phase.FORWARD]
        self.phase_ends = self.backward_ends = marks[Phase.OTHER]
        # An optimizer's closure runs backward passes, and so does a forward pass that takes
        # gradients itself. Any other phase that is still open was left by an exception.
        self._after_backward = [
            marks[x if x in (Phase.OPTIMIZER, Phase.FORWARD) else Phase.OTHER] for x in Phase
        ]
        #: Whether steps are being timed. If not, a mark does nothing.
        self.on = False
        self._recorder, self._profiler, self._models = recorder, profiler, models
        self._loaders = LoaderWatch(profiler, recorder)

    def attach(self) -> None:
        self._profiler.detailed = TorchProfiler()
        self._profiler.when_switched(self._switch)

    def detach(self) -> None:
        """The profiler, which the closed hook keeps, holds on to this."""
        self._models = ()

    def backward_begins(self) -> Callable[[], object]:
        """Returns `backward_ends`."""
        self.backward_ends = self._after_backward[self._profiler.enter(_BACKWARD)]
        return self.backward_ends

    def update_begins(self) -> None:
        """Now this thread, and the loader that was read last, are surely training's."""
        if self._profiler.on:
            self._profiler.training_thread = get_ident()
            self._loaders.describe_new_loader()
            self._profiler.enter(_OPTIMIZER)

    def step_began(self, step: OpenStep) -> None:
        """The first profiled step finds the first accelerator that holds a parameter."""
        self._recorder.listeners.remove([self])
        devices = (each.device for model in self._models for each in model.module.parameters())
        if clock := next(filter(None, map(EventClock.of, devices)), None):
            self._profiler.use_device(clock)

    def _switch(self, on: bool) -> None:
        self.on = on
        if on:
            self._recorder.listeners.add([self])
            self._loaders.start()
        else:
            self._loaders.stop()
