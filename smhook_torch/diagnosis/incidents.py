"""The first NaN: watches each step's loss and gradient norm, and investigates a bad one."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import OpenStep
from smhook.model.mode import Mode
from smhook.probes import Probes
from smhook_torch.diagnosis import archive
from smhook_torch.diagnosis.naming import name_of
from smhook_torch.diagnosis.nested import worst_value
from smhook_torch.diagnosis.tape import Tape
from smhook_torch.diagnosis.tracer import Cause
from smhook_torch.diagnosis.verdict import Verdict, judge, not_replayed
from smhook_torch.models import Variable
from smhook_torch.observer import Call, Job, Number, Observer

MOST_INCIDENTS = 3
_MOST_LAYERS = 200
#: Replays that find nothing, as after a scaler's overflow: so many at once, then one per period.
_SPARE_REPLAYS = 20
_STEPS_PER_REPLAY = 200


class Incidents(Observer):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recorder = job.recorder
        self._tape = Tape()
        self._is_on = self._is_taping = False
        self._reported = 0
        #: True from an incident until a finite step: what follows from a NaN is no news.
        self._is_in_spell = False
        self._has_seen_optimizer = False
        self._was_updated = False
        self._judged_passes = -1
        self._bad_gradient: Variable | None = None
        self._replays_left = float(_SPARE_REPLAYS)
        self._refilled_at = 0

    def step_began(self, step: OpenStep) -> None:
        kept = self._recorder.settings.incidents
        self._is_on = step.plan.health and self._reported < MOST_INCIDENTS
        self._is_taping = self._is_on and kept != "off"
        self._tape.thorough = kept == "full"
        self._was_updated = False

    def forward_began(self, call: Call) -> None:
        if self._is_taping and not self._is_evaluating():
            self._tape.begin_call(call)

    def forward_ended(self, call: Call, output: Any) -> None:
        if self._is_taping:
            self._tape.end_call(call, output)

    def backward_ended(self) -> None:
        if not self._is_on:
            return
        self._tape.backward_passes += 1
        norm = self._job.gradient_norm
        if isinstance(norm, float) and not math.isfinite(norm) and self._bad_gradient is None:
            self._bad_gradient = self._first_bad_gradient()  # before clipping spreads it
        if not self._has_seen_optimizer:  # an update by hand would come without warning
            self._check()

    def before_update(self, optimizer: Optimizer) -> None:
        self._has_seen_optimizer = True
        self._check()

    def after_update(self, optimizer: Optimizer | None) -> None:
        self._was_updated = True
        self._forget(carry=True)

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        self._check(was_skipped=True)
        self.after_update(optimizer)

    def step_ending(self, step: OpenStep) -> None:
        if not self._was_updated:
            if self._tape.backward_passes:
                self._check()
            self._forget(carry=False)

    def detach(self) -> None:
        self._forget(carry=False)

    def _is_evaluating(self) -> bool:
        step = self._recorder.step
        return step is None or (step.mode is not Mode.TRAIN and not torch.is_grad_enabled())

    def _forget(self, carry: bool) -> None:
        self._tape.clear(carry)
        self._bad_gradient, self._judged_passes = None, -1

    def _check(self, was_skipped: bool = False) -> None:
        job, step = self._job, self._recorder.step
        if not self._is_on or step is None:
            return
        loss, norm = _on_host(job.loss), _on_host(job.gradient_norm)
        loss_is_bad = loss is not None and not math.isfinite(loss)
        if not (loss_is_bad or was_skipped or (norm is not None and not math.isfinite(norm))):
            self._is_in_spell = False
            return
        if self._is_in_spell or self._judged_passes == self._tape.backward_passes:
            return
        self._judged_passes = self._tape.backward_passes
        scale = _on_host(job.loss_scale)
        if scale is not None and scale <= 1:  # nothing is left for the scaler to cure
            scale = None
        gradient = self._bad_gradient or self._first_bad_gradient()
        # Finite gradients can have a norm that overflows.
        may_be_harmless = not loss_is_bad and (scale is not None or not (gradient or was_skipped))
        if may_be_harmless and not self._take_spare_replay(step):
            return
        verdict = self._investigate(loss, scale)
        if not (may_be_harmless and verdict.cause.origin == "unknown"):
            self._report(step, verdict, gradient, loss, norm, scale)

    def _take_spare_replay(self, step: OpenStep) -> bool:
        earned = max(step.global_step - self._refilled_at, 0) / _STEPS_PER_REPLAY
        self._replays_left = min(self._replays_left + earned, _SPARE_REPLAYS)
        self._refilled_at = step.global_step
        if self._replays_left < 1:
            return False
        self._replays_left -= 1
        return True

    def _investigate(self, loss: float | None, scale: float | None) -> Verdict:
        tape = self._tape
        if not self._is_taping:
            return not_replayed('incidents="off" is set')
        calls = [call for call in tape.calls if call.outputs is not None]
        if any(map(tape.lost_inputs, calls)):
            return not_replayed("the script overwrote the model's inputs in place")
        for model in self._job.models:
            model.refresh()
        with self._job.suspended():
            verdict = judge(calls, loss, scale)
        if tape.is_partial and (verdict.is_clean or verdict.cause == Cause("loss")):
            return not_replayed("its first micro-batches were too large to keep")
        if verdict.is_clean and self._recorder.worker.world_size > 1:
            verdict.cause = Cause("other_rank")
            verdict.detail = "This rank's own forward and backward passes are finite on replay."
        return verdict

    def _first_bad_gradient(self) -> Variable | None:
        """The one nearest to the loss, which the backward pass reached first."""
        variables = [each for model in self._job.models for each in model.parameters]
        variables.sort(key=lambda each: each.layer.order or 0)
        for each in reversed(variables):
            if each.tensor.grad is not None and worst_value(each.tensor.grad):
                return each
        return None

    def _report(
        self,
        step: OpenStep,
        verdict: Verdict,
        gradient: Variable | None,
        loss: float | None,
        norm: float | None,
        scale: float | None,
    ) -> None:
        self._reported += 1
        self._is_in_spell = True
        self._is_on = self._reported < MOST_INCIDENTS
        cause, call, layer, detail = verdict.cause, verdict.call, verdict.layer, verdict.detail
        tensor = cause.holder if cause.origin == "weights" else None
        first_bad = f"gradient/{gradient.name}" if gradient else None
        if gradient is not None and cause.origin in ("unknown", "backward"):
            tensor = first_bad
            if cause.origin == "unknown":
                detail += f" The first bad gradient is {tensor}."
                layer = gradient.layer
        incident = {
            "value": cause.value,
            "model": call and call.model.name,
            "source": cause.site.source,
            "micro_batch": call and call.micro_batch,
            "replayed": verdict.was_replayed,
            "loss": repr(loss),
            "gradient_norm": repr(norm),
            "first_bad_gradient": first_bad,
            "layers": _around_the_fault(verdict.layers),
        }
        if self._tape.thorough and call and verdict.was_replayed and cause.origin != "other_rank":
            name = f"incident-{step.global_step}-{self._reported}.npz"
            what = "storing an incident's batch and weights"
            keep = self._recorder.guard(what, archive.store)
            incident["attachment"] = keep(self._recorder, name, call, loss, scale)
        Probes.non_finite(
            step,
            cause.origin,
            layer=name_of(layer),
            layer_type=layer.type if layer else None,
            tensor=tensor,
            operation=cause.op,
            detail=detail,
            incident=incident,
        )


def _on_host(number: Number | None) -> float | None:
    return float(number) if isinstance(number, Tensor) else number


def _around_the_fault(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    bad = (place for place, row in enumerate(layers) if row["nans"] or row["infs"])
    start = max(min(next(bad, 0) - _MOST_LAYERS * 3 // 4, len(layers) - _MOST_LAYERS), 0)
    return layers[start : start + _MOST_LAYERS]
