"""The loss of evaluation, which no backward pass shows, from loss modules never registered."""

from typing import Any

from torch.nn.modules.loss import _Loss

from smhook.model.mode import Mode
from smhook_torch.discovery import live_instances
from smhook_torch.models import Model
from smhook_torch.observer import Job
from smhook_torch.signals import Signals, Source
from smhook_torch.taps import Tap, is_not_a_real_pass


class Criteria:
    def __init__(self, job: Job, signals: Signals) -> None:
        self._job = job
        self._signals = signals
        self._taps: list[Tap] | None = None
        self._offer = job.recorder.guard("reading an evaluation loss", self._offer_loss)

    def look_for_them(self) -> None:
        """Once, at the first batch that has no loss from a source that the hook knows."""
        job = self._job
        if self._taps is not None or job.loss is not None or not self._signals.needs_a_loss:
            return
        is_known = any(x.is_loss for model in job.models for x in model.layers.values())
        self._taps = [
            Tap(module, Model(module, "").root, self._on_call)
            for module in (() if is_known else live_instances(_Loss))
            # A sum over the batch would be on another scale than the training loss.
            if getattr(module, "reduction", None) == "mean"
        ]

    def detach(self) -> None:
        for tap in self._taps or ():
            tap.remove()
        self._taps = []

    def _on_call(self, tap: Tap, compiling: Any, args: Any, kwargs: Any) -> Any:
        output = tap.run(compiling, args, kwargs)
        step = self._job.recorder.step
        if step is not None and step.mode is Mode.EVAL:
            self._offer(output)
        return output

    def _offer_loss(self, output: Any) -> None:
        if self._signals.needs_a_loss and not (self._job.is_suspended or is_not_a_real_pass()):
            self._signals.offer_loss(Source.MODULE, output)
