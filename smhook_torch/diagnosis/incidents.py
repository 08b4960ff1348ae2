"""The first NaN: watches each step's loss and gradient norm, and investigates a bad one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import OpenStep
from smhook.model.mode import Mode
from smhook.probes import Probes
from smhook_torch.diagnosis import archive
from smhook_torch.diagnosis.losses import has_bad_targets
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
#: What is still not finite at this loss scale is nothing that a scaler can cure.
_HOPELESS_SCALE = 2.0**-8


class Incidents(Observer):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._recorder = job.recorder
        self._tape = Tape()
        self._is_on = self._is_taping = False
        self._reported = 0
        #: True from an incident until a finite step: what follows from a NaN is no news.
        self._is_in_spell = False
        self._was_updated = self._has_bad_targets = False
        #: Whether the latest backward pass has been checked, and whether it was replayed in vain.
        self._is_checked = self._was_harmless = False
        #: An incident waits for the update, which alone may show the step that it belongs to.
        self._write_note: Callable[[OpenStep], None] | None = None
        self._replays_left = float(_SPARE_REPLAYS)
        self._refilled_at = 0

    def begin(self, step: OpenStep) -> None:
        kept = self._recorder.settings.incidents
        self._is_on = self._reported < MOST_INCIDENTS
        self._is_taping = self._is_on and kept != "off"
        self._tape.thorough = kept == "full"
        self._was_updated = False

    def forward_began(self, call: Call) -> None:
        step = self._recorder.step
        if self._is_taping and step and (step.mode is Mode.TRAIN or torch.is_grad_enabled()):
            if self._is_checked:
                self._tape.drop_finished()
            self._tape.begin_call(call)

    def forward_ended(self, call: Call, output: Any) -> None:
        if self._is_taping:
            self._tape.end_call(call, output)

    def backward_began(self, loss: Tensor | None, roots: Sequence[Tensor]) -> None:
        total = self._job.loss
        if isinstance(total, float) and not math.isfinite(total) and not self._is_in_spell:
            self._has_bad_targets = has_bad_targets(roots)

    def backward_ended(self) -> None:
        if not self._is_on:
            return
        job = self._job
        self._tape.backward_passes += 1
        self._is_checked = False
        # An accelerator is waited for at the update, unless that may never be seen in time:
        # a scaler skips it in silence, and a loop may do it by hand.
        must_wait = isinstance(job.loss, Tensor) or isinstance(job.gradient_norm, Tensor)
        if not must_wait or job.scaler is not None or not job.optimizers:
            self._check()

    def before_update(self, optimizer: Optimizer) -> None:
        recorder = self._recorder
        if (
            self._conclude()
            and recorder.settings.on_finding == "stop"
            and recorder.worker.world_size == 1
        ):
            recorder.end_step()  # so that the rules can stop the job before its weights are spoilt

    def after_update(self, optimizer: Optimizer | None) -> None:
        self._was_updated = True
        self._forget(carry=True)

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        self._conclude()
        self.after_update(optimizer)

    def step_ending(self, step: OpenStep) -> None:
        if not self._was_updated:
            if self._tape.backward_passes:
                self._conclude()
            elif step.mode is Mode.TRAIN and self._is_taping:
                self._check_abandoned_pass()
            self._forget(carry=False)

    def detach(self) -> None:
        self._forget(carry=False)

    def _conclude(self) -> bool:
        """Returns whether the step has an incident."""
        if self._is_on and not self._is_checked:
            self._check()
        write, self._write_note = self._write_note, None
        if write is not None:
            self._recorder.on_current_step(write)
        return write is not None

    def _check_abandoned_pass(self) -> None:
        """A script that tests its loss itself may give up before the backward pass."""
        outputs = [x for call in self._tape.calls for x in (call.outputs or {}).values()]
        if not self._is_in_spell and any(worst_value(x.value) == "nan" for x in outputs):
            self._report(self._investigate(None, None, True), None, None, None, None)

    def _forget(self, carry: bool) -> None:
        if self._write_note is not None:
            self._conclude()
        self._tape.clear(carry)
        self._is_checked = self._was_harmless = self._has_bad_targets = False

    def _check(self) -> None:
        job, step = self._job, self._recorder.step
        self._is_checked = True
        loss, norm = _on_host(job.loss), _on_host(job.gradient_norm)
        loss_is_bad = loss is not None and not math.isfinite(loss)
        if not loss_is_bad and (norm is None or math.isfinite(norm)):
            self._is_in_spell = False
            return
        if self._is_in_spell or step is None or self._reported == MOST_INCIDENTS:
            return
        scale = _on_host(job.loss_scale)
        if scale is not None and scale <= _HOPELESS_SCALE:
            scale = None
        gradient = self._first_bad_gradient()
        # Finite gradients can have a norm that overflows.
        may_be_harmless = not loss_is_bad and (scale is not None or gradient is None)
        if may_be_harmless and not (self._was_harmless or self._take_spare_replay(step)):
            return
        verdict = self._investigate(loss, scale, may_be_harmless)
        self._was_harmless = may_be_harmless and verdict.cause == Cause("unknown")
        if not self._was_harmless:
            self._report(verdict, gradient, loss, norm, scale)

    def _take_spare_replay(self, step: OpenStep) -> bool:
        earned = max(step.global_step - self._refilled_at, 0) / _STEPS_PER_REPLAY
        self._replays_left = min(self._replays_left + earned, _SPARE_REPLAYS)
        self._refilled_at = step.global_step
        if self._replays_left < 1:
            return False
        self._replays_left -= 1
        return True

    def _investigate(
        self, loss: float | None, scale: float | None, may_be_harmless: bool
    ) -> Verdict:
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
        if verdict.cause == Cause("loss") and self._has_bad_targets:
            verdict.cause = Cause("batch")
            verdict.detail = "The targets that the loss function was given are not finite."
        if verdict.is_clean and not may_be_harmless and self._recorder.worker.world_size > 1:
            verdict.cause = Cause("other_rank")
            verdict.detail = "This rank's own forward and backward passes are finite on replay."
        return verdict

    def _first_bad_gradient(self) -> Variable | None:
        """The one nearest to the loss, which the backward pass reached first."""
        variables = [each for model in self._job.models for each in model.parameters]
        variables.sort(key=lambda each: each.layer.order or 0)
        norms = self._job.parameter_norms or {}
        for each in reversed(variables):
            # Clipping may have spread a NaN since the norms were taken.
            norm, gradient = float(norms.get(id(each.tensor), 0)), each.tensor.grad
            if math.isnan(norm) or (
                math.isinf(norm) and gradient is not None and worst_value(gradient)
            ):
                return each
        return None

    def _report(
        self,
        verdict: Verdict,
        gradient: Variable | None,
        loss: float | None,
        norm: float | None,
        scale: float | None,
    ) -> None:
        self._reported += 1
        self._is_in_spell = True
        cause, call, layer, detail = verdict.cause, verdict.call, verdict.layer, verdict.detail
        tensor = cause.holder if cause.origin == "weights" else None
        first_bad = f"gradient/{gradient.name}" if gradient else None
        if gradient is not None and cause.origin in ("unknown", "backward"):
            tensor = first_bad
            if cause.origin == "unknown":
                detail += f" The first bad gradient is {tensor}."
                if loss is not None and math.isfinite(loss):  # else all gradients are bad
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
            name = f"incident-{self._reported}.npz"
            what = "storing an incident's batch and weights"
            keep = self._recorder.guard(what, archive.store)
            incident["attachment"] = keep(self._recorder, name, call, loss, scale)
        self._write_note = functools.partial(
            Probes.non_finite,
            origin=cause.origin,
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
