"""Weights and statistics that change, though no gradient asks them to."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.context import at_line, last_noted, noted
from smhook.rules.finding import Finding
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.probe import FedProbe, on_host
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.statistics import Array
from smhook.values.step import Step

#: Cosines between a matrix's values at two times.
_UNRELATED, _STEADY = 0.4, 0.7
_MOST_NAMED = 20

_Samples = Mapping[str, Array]


class DriftProbe(FedProbe):
    """Norm layers in training mode whose weights, and those of the layer before, seem fixed.

    Each is shown with its running mean and variance, and a sample of those weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, tuple[Array, Array]] = {}
        self._last: dict[str, Array] = {}
        #: Those whose weights have moved after all, as a momentum encoder's do.
        self.moved: set[str] = set()

    def __call__(
        self, step: OpenStep, layers: Mapping[str, list[Any]], count: int, line: str | None
    ) -> None:
        self.note_change(step, names.FROZEN_NORMS, layers=count, line=line)
        for layer, tensors in layers.items():
            on_host(step, tensors, lambda *arrays, of=layer: self._compare(step, of, *arrays))

    def _compare(self, step: OpenStep, layer: str, mean: Array, var: Array, *fixed: Array) -> None:
        mean, weights = mean.astype(float), np.concatenate([x.astype(float).ravel() for x in fixed])
        first_mean, first_weights = self._first.setdefault(layer, (mean, weights))
        last, self._last[layer] = self._last.get(layer), mean
        if not np.array_equal(weights, first_weights) or mean.shape != first_mean.shape:
            self.moved.add(layer)
        elif last is None or not np.array_equal(mean, last):
            drift = np.linalg.norm(mean - first_mean) / (np.sqrt(var.astype(float).sum()) or 1)
            step.probe(names.DRIFT + layer, drift, layer=layer)


class OverwriteProbe(FedProbe):
    """`sample_matrix` of some trainable matrices, by stored name, as a training step uses them."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, Array] = {}
        self._last: _Samples = {}
        self._before_last: _Samples = {}

    def __call__(self, step: OpenStep, samples: Mapping[str, Any]) -> None:
        """On a look. Learning may have gone on since the last, so only a sudden change counts."""

        def compare(*arrays: Array) -> None:
            now = _flat(samples, arrays)
            last, earlier = self._last, self._before_last
            self._first, self._last, self._before_last = now | self._first, now, last
            found = {
                name: cosine
                for name, cosine in self._overwritten(last, now).items()
                # An update that blows up leaves unrelated weights too, but larger ones.
                if now[name] @ now[name] < 2 * last[name] @ last[name]
                if _cosine(earlier.get(name), last[name]) > _STEADY
            }
            if (found and self.is_turn("found")) or not last:
                self._note(step, found, now)

        if samples:
            on_host(step, list(samples.values()), compare)

    def loaded(
        self, step: OpenStep, before: Mapping[str, Any], after: Mapping[str, Any], line: str | None
    ) -> None:
        """On the first training step after the script has loaded weights, look or not."""

        def compare(*arrays: Array) -> None:
            old, now = _flat(before, arrays[: len(before)]), _flat(after, arrays[len(before) :])
            is_same = all(np.array_equal(x, old.get(name, ())) for name, x in now.items())
            self._note(step, self._overwritten(old, now), now, line=line, is_same=is_same)

        if after and self.is_turn():
            on_host(step, [*before.values(), *after.values()], compare)

    def forget(self) -> None:
        """A new phase begins, for which layers may have been reset on purpose."""
        self._last = self._before_last = {}

    def _overwritten(self, old: _Samples, now: _Samples) -> dict[str, float]:
        """With 1 for a matrix that is back at its first values."""
        found = {}
        for name, values in now.items():
            if (cosine := _cosine(old.get(name), values)) < _UNRELATED:
                found[name] = cosine
            elif cosine < 1 - 1e-6 and np.array_equal(values, self._first.get(name, ())):
                found[name] = 1.0
        return found

    @staticmethod
    def _note(step: OpenStep, found: Mapping[str, float], now: _Samples, **more: Any) -> None:
        matrices = []
        for name, cosine in list(found.items())[:_MOST_NAMED]:
            twins = (x for x in now if x not in found and np.array_equal(now[x], now[name]))
            matrices.append({"name": name, "cosine": cosine, "copy_of": next(twins, None)})
        step.note(names.OVERWRITTEN, matrices=matrices, **more)


def _flat(named: Mapping[str, Any], arrays: tuple[Array, ...]) -> dict[str, Array]:
    return {name: x.astype(np.float64).ravel() for name, x in zip(named, arrays, strict=True)}


def _cosine(old: Array | None, new: Array) -> float:
    """NaN if there is nothing to compare with; 0 if the new values are all zeros."""
    if old is None or old.shape != new.shape or not 0 < (size := old @ old) < math.inf:
        return math.nan
    return float(old @ new / (math.sqrt(size * (new @ new)) or 1))


@dataclass(kw_only=True, eq=False)
class FrozenLayerDrifts(PersistentRule):
    """A frozen layer changes: its running statistics do, or the optimizer still moves it."""

    needs = "`health` on three training steps of a PyTorch model with frozen layers"
    explains = ("all_zero", "vanishing_gradient", "overfit", "overtraining")
    looks = 9

    def start(self) -> None:
        super().start()
        self._norms: Mapping[str, Any] = {}
        self._frozen: set[str] = set()

    def suspects(self, step: Step) -> dict[str, float] | None:
        self._norms = last_noted(step, names.FROZEN_NORMS) or self._norms
        for state in noted(step, names.PARAMETERS):
            self._frozen = set(state["frozen"])
        if not self._norms or not (self._frozen or self._norms["layers"]):
            return None
        if not len((table := self.context.table(step)).layout.of(Kind.GRADIENT)):
            return None
        rows = table.layout.matrices
        idle = table.where(rows, table.l2[table.layout.gradient_of[rows]] == 0, table.l2[rows])
        moved = filter(self.context.may_have_changed, filter(self._frozen.__contains__, idle))
        drifts = {name: x for name, x in step.scalars.items() if name.startswith(names.DRIFT)}
        return drifts | dict.fromkeys(moved, math.nan)

    def describe(self, streak: Streak) -> Finding:
        if not streak.name.startswith(names.DRIFT):
            return self.finding_on(
                streak,
                f"{streak.name} is frozen, yet it changes. It still has a gradient of zeros, so "
                "the optimizer applies momentum and weight decay to it.",
                "Set its grad to None as you freeze it, or clear with zero_grad(set_to_none=True).",
            )
        others = self._norms["layers"] - 1
        return self.finding_on(
            streak,
            f"{streak.name.removeprefix(names.DRIFT)} is frozen, yet its running statistics "
            f"change: it is called in training mode{at_line(self._norms)}. By step "
            f"{streak.began.mode_step + streak.steps} its mean has moved by {streak.value:.2g} "
            f"deviations.{f' {others} more such layers are in that mode.' * (others > 0)}",
            "Call eval() on the frozen part after each model.train().",
            # A target network rests for long between its refreshes.
            severity="info" if self.context.loss_moves else "warning",
        )


@dataclass(kw_only=True, eq=False)
class WeightsChangedOutside(NetworkRule):
    """Something other than the optimizer replaces trained weights, and the loss jumps."""

    needs = "`health` on a PyTorch or Keras network"
    explains = (
        *("loss_spike", "weight_update_ratio", "dead_relu", "saturated_activation", "all_zero"),
        *("vanishing_gradient", "loss_not_decreasing", "overtraining", "confusion"),
    )

    def observe(self, step: Step) -> Iterator[Finding]:
        # What a load shows is exact, so it goes first.
        for data in sorted(noted(step, names.OVERWRITTEN), key=lambda x: "is_same" not in x):
            self.has_data = True
            context, loss = self.context, self.context.training_loss
            calm = min(context.levels, default=math.nan)
            rise = 0.3 * max(context.first_loss - calm, abs(calm))
            if loss is not None and loss > calm + rise and not context.loss_moves:
                for matrix in data["matrices"]:
                    yield self._describe(step, data, calm, **matrix)

    def conclude(self) -> None:
        self.skip_reason = self.context.loss_moves

    def _describe(
        self,
        step: Step,
        data: Mapping[str, Any],
        calm: float,
        name: str,
        cosine: float,
        copy_of: str,
    ) -> Finding:
        how = f"by load_state_dict{at_line(data)}" if "is_same" in data else "outside the optimizer"
        evidence = f"Its values are unrelated to the trained ones (cosine {cosine:.2f})."
        advice = (
            "Initialise and load weights once, before training. Check each name in a checkpoint."
        )
        if copy_of:
            evidence = f"It is now a copy of {copy_of}, though the two are not tied."
            advice = "If they should be one tensor, tie them again after to_empty, resizing or "
            advice += "copying, and before making the optimizer. If not, save and load both."
        elif cosine == 1:
            evidence = "It is back at the values that it began with."
        return self.finding(
            step,
            f"{name} was overwritten {how}. {evidence} The loss went from about {calm:.3g} to "
            f"{self.context.training_loss:.3g}.",
            advice,
            tensor=name,
        )
