"""Weighs the replays of a step's calls, and says where its non-finite value came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from smhook_torch.models.model import Layer
from smhook_torch.replay.rerun import Replay, replay
from smhook_torch.replay.sandbox import CannotReplay
from smhook_torch.replay.tape import TapedCall
from smhook_torch.replay.tracer import Cause
from smhook_torch.tensors.nested import worst_value

_LOSS_WORDS = ("loss", "cross_entropy", "crossentropy")


@dataclass
class Verdict:
    cause: Cause
    #: The call that shows the fault, else the last; and its layers' statistics.
    call: TapedCall | None = None
    layers: list[dict[str, Any]] = field(default_factory=list)
    #: A sentence or two for the finding.
    detail: str = ""
    was_replayed: bool = True
    #: Whether the replay was faithful and found nothing.
    is_clean: bool = False

    @property
    def layer(self) -> Layer | None:
        path = self.cause.site.layer
        if self.call is None or path is None or self.cause.origin == "loss":
            return None
        return self.call.model.layers.get(path)


def not_replayed(reason: str) -> Verdict:
    detail = f"The step could not be replayed, because {reason}, so the module is not known."
    return Verdict(Cause("unknown"), detail=detail, was_replayed=False)


def judge(calls: Sequence[TapedCall], loss: float | None, loss_scale: float | None) -> Verdict:
    """With a `loss_scale`, gradients that overflowed only because of it do not count."""
    if not calls:
        return not_replayed("its forward pass was not seen, as when a step is compiled whole")
    loss_is_bad = loss is not None and not math.isfinite(loss)
    results: list[tuple[TapedCall, Replay]] = []
    for call in calls:
        try:
            result = replay(call, loss_scale)
        except CannotReplay as error:
            return replace(not_replayed(str(error)), call=call)
        results.append((call, result))
        did_harm = loss_is_bad or loss is None or (loss_scale is None and _got_bad_gradient(call))
        if result.forward and did_harm:
            earlier = [each for each in results if each[0].micro_batch < call.micro_batch]
            return _first_backward(earlier) or _explain(call, result, result.forward, False)
    if not loss_is_bad and (verdict := _first_backward(results)):
        return verdict
    call, result = next((each for each in results if _got_bad_gradient(each[0])), results[-1])
    verdict = Verdict(Cause("unknown"), call, result.layers)
    differing = [call for call, result in results if not result.matches]
    if any(map(_had_bad_output, differing)):
        verdict.detail = (
            "The model's output was not finite, but that could not be reproduced: on replay it "
            "was. The forward pass depends on state that is not recorded, or the hardware erred."
        )
    elif not any(each.outputs for each in calls):
        verdict.detail = "It could not be reproduced: no tensor was found in the model's result."
    elif loss_is_bad:
        verdict.cause = Cause("loss")
        verdict.detail = f"The loss is {loss}."
    elif loss_scale is None and _got_bad_gradient(call):
        verdict.cause = Cause("loss")
        verdict.detail = "The loss is finite, but the loss function's own gradient is not."
    elif differing:
        verdict.detail = (
            "It could not be reproduced: the replay gave other outputs than training did, as it "
            "does for compiled dropout, or for state that a module keeps in Python."
        )
    else:
        verdict.is_clean = True
        verdict.detail = (
            "It could not be reproduced: on replay the model's passes are finite. Look at what "
            "else adds to the gradients, such as a penalty on the weights or a gradient hook."
        )
    return verdict


def _got_bad_gradient(call: TapedCall) -> bool:
    return any(each.has_bad_gradient for each in (call.outputs or {}).values())


def _had_bad_output(call: TapedCall) -> bool:
    return any(x.is_intact and worst_value(x.value) for x in (call.outputs or {}).values())


def _first_backward(results: list[tuple[TapedCall, Replay]]) -> Verdict | None:
    """Micro-batches run in order, and the calls within one run backward in reverse."""
    found = [(call, x, x.backward) for call, x in reversed(results) if x.backward]
    if not found:
        return None
    first = min(found, key=lambda each: (each[0].awaits_backward, each[0].micro_batch))
    return _explain(*first, True)


def _explain(call: TapedCall, result: Replay, cause: Cause, in_gradients_only: bool) -> Verdict:
    value = "NaN" if cause.value == "nan" else "infinity"
    line = f", at {cause.site.source}" if cause.site.source else ""
    if cause.origin == "batch" and any(x.grad_fn and worst_value(x) for x, _ in call.watched):
        cause = replace(cause, origin="unknown")
        detail = (
            f"Code outside the registered modules made the {value}, and passed it to "
            f"{type(call.module).__name__} as input {cause.holder}."
        )
    elif cause.origin == "batch":
        detail = f"Input {cause.holder} of {call.model.name} already held the {value}."
    elif cause.origin == "weights":
        detail = (
            f"{cause.holder} held the {value} before the step began: an earlier update wrote it, "
            "or it was loaded so."
        )
    else:
        layer = call.model.layers.get(cause.site.layer or "")
        if (layer and layer.is_loss) or any(x in (cause.op or "").lower() for x in _LOSS_WORDS):
            cause = replace(cause, origin="loss")
        if cause.op is None:
            detail = f"A tensor that the code keeps held the {value}{line}."
        elif cause.origin == "loss":
            detail = f"{cause.op} made the {value}{line}."
        else:
            detail = f"A replay of the step made the same {value}{line}."
    if in_gradients_only and cause.origin not in ("backward", "loss"):
        detail += " It did not reach the loss, but it spoilt the gradients in the backward pass."
    return Verdict(cause, call, result.layers, detail)
