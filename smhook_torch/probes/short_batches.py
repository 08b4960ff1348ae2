"""An epoch's last batch may be a few examples, whose mean loss says little."""

from torch import Tensor

from smhook.adapter import Mode, OpenStep
from smhook.probes import Probes
from smhook_torch.steps.job import Call, Observer


class ShortBatches(Observer):
    """It runs on every step, so it reads one shape and no more."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._rows = self._usual = 0

    def forward_began(self, call: Call) -> None:
        first = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        if isinstance(first, Tensor) and first.ndim and not first.is_nested:
            self._rows = first.shape[0]

    @property
    def share(self) -> float:
        """That of the open step's batch, if it is a short one."""
        return self._rows / self._usual if 0 < 2 * self._rows <= self._usual else 1.0

    def step_ending(self, step: OpenStep) -> None:
        if self._rows != self._usual and self._rows and step.mode is Mode.TRAIN:
            if (share := self.share) < 1:
                self._probes.short_batch(step, share)
            self._usual = self._rows
        self._rows = 0
