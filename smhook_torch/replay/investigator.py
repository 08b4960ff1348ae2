"""Decides whether a step's loss and gradient norm show a fault, and makes an incident of it."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from smhook.adapter import Blame, FirstNaN, OpenStep, naming
from smhook_torch.models.model import Variable
from smhook_torch.replay import archive
from smhook_torch.replay.tape import Tape, TapedCall
from smhook_torch.replay.tracer import Cause
from smhook_torch.replay.verdict import Verdict, judge, not_replayed
from smhook_torch.steps.job import Job
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.nested import worst_value

_MOST_LAYERS = 200
#: Replays that find nothing, as after a scaler's overflow: so many at once, then one per period.
_SPARE_REPLAYS = 20
_STEPS_PER_REPLAY = 200
#: What is still not finite at this loss scale is nothing that a scaler can cure.
_HOPELESS_SCALE = 2.0**-8


class _Signs(NamedTuple):
    loss: float | None = None
    norm: float | None = None
    scale: float | None = None
    #: The parameter with the first bad gradient.
    gradient: Variable | None = None

    @property
    def may_be_harmless(self) -> bool:
        """A scaler overflows on purpose, and finite gradients can have a norm that overflows."""
        return _is_finite(self.loss) and (self.scale is not None or self.gradient is None)


class Investigator:
    def __init__(self, job: Job, tape: Tape, first_nan: FirstNaN) -> None:
        self._first_nan = first_nan
        self._job = job
        self._recorder = job.recorder
        self._tape = tape
        #: An incident that is not in the run yet.
        self.write_note: Callable[[OpenStep], None] | None = None
        self._replays_left = float(_SPARE_REPLAYS)
        self._last_replayed = -1

    def check(self, has_bad_targets: bool) -> None:
        """Waits for the loss and the norm, if they are on an accelerator."""
        job, step = self._job, self._recorder.step
        loss, norm = _on_host(job.signals.loss), _on_host(job.signals.gradient_norm)
        if _is_finite(loss) and _is_finite(norm):
            self._first_nan.is_news(False)
            return
        if step is None or not self._first_nan.is_on_watch:
            return
        scale = _on_host(job.signals.loss_scale)
        if scale is not None and scale <= _HOPELESS_SCALE:
            scale = None
        signs = _Signs(loss, norm, scale, self._first_bad_gradient())
        if signs.may_be_harmless and not self._take_spare_replay(step):
            return
        verdict = self._investigate(signs, has_bad_targets)
        if not signs.may_be_harmless or verdict.cause != Cause("unknown"):
            self._report(verdict, signs)

    def check_abandoned(self, calls: Iterable[TapedCall]) -> None:
        """A script that tests its loss itself may give up before the backward pass."""
        outputs = [x for call in calls for x in (call.outputs or {}).values()]
        if self._first_nan.is_on_watch and any(worst_value(x.value) == "nan" for x in outputs):
            self._report(self._investigate(_Signs(), False), _Signs())

    def check_weights(self) -> None:
        """After an update from a finite loss and norm. Reads every parameter, and waits for it."""
        if not self._first_nan.is_on_watch:
            return
        for each in (each for model in self._job.models for each in model.parameters):
            # An infinite parameter may be meant, as a bound or a mask.
            if each.tensor.requires_grad and worst_value(each.tensor.detach()) == "nan":
                self._first_nan.is_news(True)
                kind = naming.kind_of_parameter(each.key)
                entry = each.layer.place.derive(self._recorder, each.name, kind)
                self.write_note = Blame.on("update", entry).record
                return

    def _take_spare_replay(self, step: OpenStep) -> bool:
        if step.global_step == self._last_replayed:  # another of its micro-batches
            return True
        earned = (step.global_step - self._last_replayed) / _STEPS_PER_REPLAY
        if self._replays_left + earned < 1:
            return False
        self._replays_left = min(self._replays_left + earned, _SPARE_REPLAYS) - 1
        self._last_replayed = step.global_step
        return True

    def _investigate(self, signs: _Signs, has_bad_targets: bool) -> Verdict:
        tape, world_size = self._tape, self._recorder.worker.world_size
        if self._recorder.settings.incidents == "off":
            return not_replayed('incidents="off" is set')
        calls = [call for call in tape.calls if call.outputs is not None]
        if any(map(tape.lost_inputs, calls)):
            return not_replayed("the script overwrote the model's inputs in place")
        for model in self._job.models:
            model.refresh()
        with self._job.suspended():
            verdict = judge(calls, signs.loss, signs.scale)
        if tape.is_partial and (verdict.is_clean or verdict.cause == Cause("loss")):
            return not_replayed("its first micro-batches were too large to keep")
        if verdict.cause == Cause("loss") and has_bad_targets:
            verdict.cause = Cause("batch")
            verdict.detail = "The targets that the loss function was given are not finite."
        if verdict.is_clean and not signs.may_be_harmless and world_size > 1:
            verdict.cause = Cause("other_rank")
            verdict.detail = "This rank's own forward and backward passes are finite on replay."
        return verdict

    def _first_bad_gradient(self) -> Variable | None:
        """The one nearest to the loss, which the backward pass reached first."""
        variables = [each for model in self._job.models for each in model.parameters]
        variables.sort(key=lambda each: each.layer.place.order or 0)
        norms = self._job.signals.parameter_norms or {}
        for each in reversed(variables):
            # Clipping may have spread a NaN since the norms were taken.
            norm, gradient = float(norms.get(id(each.tensor), 0)), each.tensor.grad
            is_overflow = math.isinf(norm) and gradient is not None and worst_value(gradient)
            if math.isnan(norm) or is_overflow:
                return each
        return None

    def _report(self, verdict: Verdict, signs: _Signs) -> None:
        self._first_nan.is_news(True)
        loss, norm, scale, gradient = signs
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
            name = f"incident-{self._first_nan.incidents}.npz"
            what = "storing an incident's batch and weights"
            keep = self._recorder.guard(what, archive.store)
            incident["attachment"] = keep(self._recorder, name, call, loss, scale)
        path, kind = (layer.name, layer.type) if layer else (None, None)
        blame = Blame(cause.origin, tensor, path, kind, detail)
        self.write_note = functools.partial(blame.record, operation=cause.op, incident=incident)


def _is_finite(number: float | None) -> bool:
    return number is None or math.isfinite(number)


def _on_host(number: Number | None) -> float | None:
    return float(number) if isinstance(number, Tensor) else number


def _around_the_fault(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    bad = (place for place, row in enumerate(layers) if row["nans"] or row["infs"])
    start = max(min(next(bad, 0) - _MOST_LAYERS * 3 // 4, len(layers) - _MOST_LAYERS), 0)
    return layers[start : start + _MOST_LAYERS]
