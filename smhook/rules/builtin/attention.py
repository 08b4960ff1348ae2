"""Attention whose logits run away, until each query sees one key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.context import is_training, place_of
from smhook.rules.course import Course
from smhook.rules.finding import Finding, Severity
from smhook.rules.parameters import Amount, Share
from smhook.rules.probe import on_host
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.statistics import Array
from smhook.values.step import Step

#: The effects of any runaway inside a network.
INSTABILITY = (
    *("attention_collapse", "activation_growth", "half_precision_range", "loss_spike"),
    *("weight_update_ratio", "vanishing_gradient", "dead_relu", "saturated_activation"),
    *("all_zero", "loss_not_decreasing", "overtraining", "confusion"),
)
#: Shares of `threshold_logit`: worth more looks; worth a word; too much however slowly it came.
_WATCHED, _HIGH, _HOPELESS = 0.1, 5, 50
_MANY_TIMES = 10
_ONE_HOT = 0.05  # nats
_FEWEST_LOOKS = 3


def show_attention(
    step: OpenStep, calls: Sequence[tuple[str, Mapping[str, Any]]], rows: list[Any]
) -> None:
    """`calls` has a name and a place, as in TensorInfo, for each call of an attention layer.

    `rows` are tensors whose first axes together run through the calls. For some queries of each,
    they have the largest logit, the second largest and the entropy.
    """

    def measure(*arrays: Array) -> None:
        worst: dict[str, tuple[float, float]] = {}
        measured = (each for array in arrays for each in _summarize(array))
        for (name, _), numbers in zip(calls, measured, strict=True):
            if numbers[1] >= 0:
                worst[name] = max(numbers, worst.get(name, numbers))
        places = dict(calls)
        for name, (logit, entropy) in worst.items():
            step.probe(names.ATTENTION_LOGIT + name, logit, **places[name])
            step.probe(names.ATTENTION_ENTROPY + name, entropy, **places[name])

    on_host(step, rows, measure)


def _summarize(rows: Array) -> Iterator[tuple[float, float]]:
    """Each call's largest logit and mean entropy. A row with every key masked has a NaN."""
    first, second, entropy = rows.transpose(2, 0, 1)
    with np.errstate(all="ignore"):
        largest = np.fmax.reduce(first, axis=1)
        # Code that subtracts each row's maximum leaves only the lead over the next key to see.
        for call in np.flatnonzero(largest == 0):
            largest[call] = np.sort(np.nan_to_num(-second[call]))[first.shape[1] // 4]
        is_known = entropy >= 0
        mean = np.where(is_known, entropy, 0).sum(axis=1) / is_known.sum(axis=1)
    return zip(largest.tolist(), mean.tolist(), strict=True)


class _Sight(NamedTuple):
    step: Step
    logit: float
    entropy: float


@dataclass
class _Layer:
    #: The look with the largest logit among the first; the last on which all was well; the latest.
    first: _Sight
    calm: _Sight
    latest: _Sight
    most_entropy: float = 0.0
    #: The look since which its logits have been high, or rising fast.
    began: Step | None = None


@dataclass(kw_only=True, eq=False)
class AttentionCollapse(NetworkRule):
    """An attention layer's logits run away, and its entropy falls towards 0.

    Sound attention can be as sharp, but its logits level off once it is.
    """

    threshold_logit: Amount = 200.0
    threshold_entropy: Share = 0.25

    needs = "`health` on three training steps of a PyTorch model with attention, not compiled"
    explains = INSTABILITY

    def start(self) -> None:
        self._course = Course(self.context)
        self._layers: dict[str, _Layer] = {}
        self._looks = 0
        self._has_warned = False

    def observe(self, step: Step) -> Iterator[Finding]:
        logits = {x: y for x, y in step.scalars.items() if x.startswith(names.ATTENTION_LOGIT)}
        if not logits or not is_training(step):
            return
        self._looks += 1
        self.has_data = self._looks >= _FEWEST_LOOKS
        self._course.add(step, logits)
        place = place_of(step)
        for name in sorted(logits, key=logits.__getitem__, reverse=True):
            entropy = step.scalars[name.replace(names.ATTENTION_LOGIT, names.ATTENTION_ENTROPY, 1)]
            if self._has_collapsed(name, _Sight(place, logits[name], entropy)):
                self._has_warned = True
                yield self._describe(name, "warning")

    def conclude(self) -> Iterator[Finding]:
        if self._has_warned or self._course.is_solved:
            return
        for name, layer in self._layers.items():
            where = layer.first.step.infos[name].layer
            is_rising = self._course.outgrows_the_run(name, layer.latest.logit)
            if layer.first.logit >= self.threshold_logit and layer.most_entropy < _ONE_HOT:
                self.skip_reason = f"the attention of {where} was one-hot from the first step"
            elif self._is_sharp(layer, _HIGH):
                yield self._describe(name, "info")
            elif self._is_sharp(layer, 1) and is_rising:
                self.skip_reason = f"no data: the logits of {where} rise fast as the run ends"

    def _has_collapsed(self, name: str, sight: _Sight) -> bool:
        layer = self._layers.setdefault(name, _Layer(sight, sight, sight))
        limit = self.threshold_logit
        layer.latest, layer.most_entropy = sight, max(layer.most_entropy, sight.entropy)
        if self._looks <= _FEWEST_LOOKS and sight.logit > layer.first.logit:
            layer.first = sight
        course, is_high = self._course, sight.logit >= max(_WATCHED * limit, 2 * layer.first.logit)
        is_rising = course.outgrows_the_run(name, sight.logit)
        is_hopeless = self._is_sharp(layer, _HOPELESS)
        if is_high and not (self._has_warned or course.is_solved):
            course.keep_watch(sight.step, is_rising or is_hopeless)
        if not (is_high and (is_rising or sight.logit >= limit)):
            layer.calm, layer.began = sight, None
            return False
        is_second_look, layer.began = layer.began is not None, layer.began or sight.step
        if course.is_solved:
            return False
        runs_away = course.runs_away(name, sight.logit) and course.is_steady
        return is_second_look and (is_hopeless or (runs_away and self._is_sharp(layer, 1)))

    def _is_sharp(self, layer: _Layer, times: float) -> bool:
        """A pretrained layer may begin with huge logits, so they must also have grown."""
        least = max(times * self.threshold_logit, _MANY_TIMES * layer.first.logit)
        has_narrowed = layer.latest.entropy <= self.threshold_entropy * layer.most_entropy
        return layer.latest.logit >= least and has_narrowed

    def _describe(self, name: str, severity: Severity) -> Finding:
        layer = self._layers[name]
        calm, latest = layer.calm, layer.latest
        return self.finding(
            layer.began or latest.step,
            f"Its largest attention logit grew from {calm.logit:.3g} at step {calm.step.mode_step} "
            f"to {latest.logit:.0f} at step {latest.step.mode_step}, and its entropy fell from "
            f"{calm.entropy:.2f} to {latest.entropy:.2f}. Queries that see one key each pass "
            "almost no gradient through the softmax.",
            "Lower the learning rate, or normalise the queries and keys (QK norm). Weight decay "
            "and a cap on the logits help too.",
            severity=severity,
            tensor=name,
        )
