"""Decides whether a step's loss and gradient norm show a fault, and makes an incident of it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from smhook.adapter import Blame, FirstNaN, Floats, OpenStep, naming
from smhook_torch.models.model import Variable
from smhook_torch.replay import archive
from smhook_torch.replay.tape import Tape, TapedCall
from smhook_torch.replay.tracer import Cause
from smhook_torch.replay.verdict import Verdict, judge, not_replayed
from smhook_torch.steps.job import Job
from smhook_torch.tensors.devices import Number
from smhook_torch.tensors.nested import worst_value
from smhook_torch.tensors.norms import norm_of_norms

_MOST_LAYERS = 200
#: Replays that find nothing, as after a scaler's overflow: so many at once, then one per period.
_SPARE_REPLAYS = 20
_STEPS_PER_REPLAY = 200
#: What is still not finite at this loss scale is nothing that a scaler can cure.
_HOPELESS_SCALE = 2.0**-8
_TOO_LATE = (
    "its gradients reached the host only after the update "
    '(incidents="full" or on_finding="stop" waits for them)'
)


class _Signs(NamedTuple):
    loss: float | None = None
    norm: float | None = None
    scale: float | None = None
    #: The parameter with the first bad gradient.
    gradient: Variable | None = None

    def with_norms(self, variables: Sequence[Variable], norms: Floats) -> "_Signs":
        """The first bad gradient is that nearest to the loss, where the backward pass began."""
        if math.isfinite(norm := norm_of_norms(norms)):
            return _Signs(self.loss, norm, self.scale)
        bad = [each for each, own in zip(variables, norms, strict=True) if not math.isfinite(own)]
        return self._replace(norm=norm, gradient=_nearest_to_the_loss(bad))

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
        self._is_wary = False

    def check(self, is_final: bool, may_wait: bool = False) -> bool:
        """Returns whether that is settled. It is once the update is due, which `is_final` says.

        Norms on an accelerator are waited for only if there is cause. Else they are judged later.
        """
        signals, step = self._job.signals, self._recorder.step
        loss, measured = signals.loss, signals.norms
        total = None if measured is None else measured.total
        if type(loss) is float and total is not None and math.isfinite(loss + total):
            self._first_nan.is_news(False)
            return True
        loss = _on_host(signals.backpropagated)
        may_wait |= self._is_wary or self._recorder.settings.may_stop or self._tape.thorough
        if step is None:
            return True
        if not _is_finite(loss):
            self._recorder.commits.commit_all()  # an earlier step's gradients may be the cause
            if measured is None:
                signals.measure_gradients(self._job.variables.parameters, signals.loss_scale)
        elif measured is None and not is_final:
            return False
        elif measured is not None and measured.remote and not may_wait:
            if is_final:
                signs = _Signs(loss, scale=_curing(measured.loss_scale))
                measured.then(step, partial(self._judge_late, step, signs, measured.variables))
            return is_final
        signs = _Signs(loss, scale=_curing(_on_host(signals.loss_scale)))
        if (measured := signals.norms) is not None:
            signs = signs.with_norms(measured.variables, measured.wait())
        self._judge(step, signs)
        return True

    def _judge(self, step: OpenStep, signs: _Signs) -> None:
        if _is_finite(signs.loss) and _is_finite(signs.norm):
            self._is_wary = False
            self._first_nan.is_news(False)
        elif self._first_nan.is_on_watch and (
            not signs.may_be_harmless or self._take_spare_replay(step)
        ):
            verdict = self._investigate(signs)
            if not signs.may_be_harmless or verdict.cause != Cause("unknown"):
                self.write_note = self._report(verdict, signs)

    def _judge_late(
        self, step: OpenStep, signs: _Signs, variables: Sequence[Variable], norms: Floats
    ) -> None:
        """The update has been made by now, and this may be any thread."""
        signs = signs.with_norms(variables, norms)
        if _is_finite(signs.norm):
            self._first_nan.is_news(False)
        elif signs.may_be_harmless:
            self._is_wary = True  # a scaler kept the weights intact, so a repeat can be replayed
        elif self._first_nan.is_on_watch:
            self._report(not_replayed(_TOO_LATE), signs)(step)

    def check_abandoned(self, calls: Iterable[TapedCall]) -> None:
        """A script that tests its loss itself may give up before the backward pass."""
        outputs = [x for call in calls for x in (call.outputs or {}).values()]
        if self._first_nan.is_on_watch and any(worst_value(x.value) == "nan" for x in outputs):
            self.write_note = self._report(self._investigate(_Signs()), _Signs())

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

    def _investigate(self, signs: _Signs) -> Verdict:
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
        if verdict.cause == Cause("loss") and any(map(worst_value, self._job.signals.targets)):
            verdict.cause = Cause("batch")
            verdict.detail = "The targets that the loss function was given are not finite."
        if verdict.is_clean and not signs.may_be_harmless and world_size > 1:
            verdict.cause = Cause("other_rank")
            verdict.detail = "This rank's own forward and backward passes are finite on replay."
        return verdict

    def _report(self, verdict: Verdict, signs: _Signs) -> Callable[[OpenStep], None]:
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
        return partial(blame.record, operation=cause.op, incident=incident)


def _nearest_to_the_loss(variables: Sequence[Variable]) -> Variable | None:
    """Of layers whose order is unknown, the one that its model lists last."""
    models = {each.layer.model for each in variables}
    places = {each: at for model in models for at, each in enumerate(model.parameters)}
    return max(variables, key=lambda x: (x.layer.place.order or 0, places.get(x, 0)), default=None)


def _curing(scale: float | None) -> float | None:
    return scale if scale is not None and scale > _HOPELESS_SCALE else None


def _is_finite(number: float | None) -> bool:
    return number is None or math.isfinite(number)


def _on_host(number: Number | None) -> float | None:
    return float(number) if isinstance(number, Tensor) else number


def _around_the_fault(layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    bad = (place for place, row in enumerate(layers) if row["nans"] or row["infs"])
    start = max(min(next(bad, 0) - _MOST_LAYERS * 3 // 4, len(layers) - _MOST_LAYERS), 0)
    return layers[start : start + _MOST_LAYERS]
