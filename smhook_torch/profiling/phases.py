"""Marks a PyTorch job's phases as its hook sees them begin and end."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import OpenStep
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase
from smhook_torch.observer import Call, Job, Observer
from smhook_torch.profiling.device import EventClock
from smhook_torch.profiling.watch import Watch

_FORWARD, _BACKWARD, _OPTIMIZER = Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER
_OTHER = Phase.OTHER


class PhaseMarker(Observer):
    def __init__(self, job: Job, profiler: Profiler) -> None:
        self._job = job
        self._profiler = profiler
        self._enter = profiler.enter
        self._watch: Watch | None = None
        self._needs_device = False
        self._after_backward = _OTHER

    def switch(self, on: bool) -> None:
        if self._watch is None:
            self._watch = Watch(self._profiler, self._job.recorder)
            self._job.add_observers([self])
        self._needs_device = on
        if on:
            self._watch.start()
        else:
            self._watch.stop()

    def step_began(self, step: OpenStep) -> None:
        assert self._watch is not None
        self._watch.training_thread = threading.get_ident()
        if self._needs_device:
            self._needs_device = False
            self._find_device()

    def forward_began(self, call: Call) -> None:
        self._enter(_FORWARD)

    def forward_ended(self, call: Call, output: Any) -> None:
        self._enter(_OTHER)

    def backward_began(self, loss: Tensor | None, roots: Sequence[Tensor]) -> None:
        previous = self._enter(_BACKWARD)
        # An optimizer's closure runs backward passes, and so does a forward pass that takes
        # gradients itself. Any other phase that is still open was left by an exception.
        self._after_backward = previous if previous in (_OPTIMIZER, _FORWARD) else _OTHER

    def backward_ended(self) -> None:
        self._enter(self._after_backward)

    def before_update(self, optimizer: Optimizer) -> None:
        assert self._watch is not None
        self._watch.describe_training_loader()
        self._enter(_OPTIMIZER)

    def after_update(self, optimizer: Optimizer | None) -> None:
        self._enter(_OTHER)

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        self._enter(_OTHER)

    def _find_device(self) -> None:
        """The first accelerator that holds a parameter."""
        for model in self._job.models:
            for parameter in model.module.parameters():
                if clock := EventClock.of(parameter.device):
                    self._profiler.use_device(clock)
                    return
