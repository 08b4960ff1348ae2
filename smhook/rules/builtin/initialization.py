"""Weights that start too large, too small or all alike."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smhook.rules.builtin.gradients import gradients_of_matrices
from smhook.rules.context import is_training, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Pattern
from smhook.rules.rule import NetworkRule
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

_CONNECTS = re.compile("linear|dense|conv", re.IGNORECASE)
_KAIMING = math.sqrt(2)
_OUTLYING = 1.5  # deviations beyond the largest weight that a normal draw would give
_FAINT, _SILENT = 0.02, 1e-3
_SPREAD = 3.3  # deviations between the 5th and the 95th percentile
_ADVICE = "Use the framework's default, or Kaiming's or Xavier's initialisation."


class _Layer(NamedTuple):
    weight: str
    std: float
    mean: float
    #: By how much the layer multiplies the size of its input.
    gain: float


@dataclass(kw_only=True, eq=False)
class PoorWeightInitialization(NetworkRule):
    """The first weights amplify or smother the signal, or leave a layer's units identical."""

    activation_inputs_regex: Pattern | None = None
    threshold: Amount = 10.0
    distribution_range: Amount | None = None
    patience: Count = 5
    steps: Count = 10

    needs = "weights or their statistics at step 0"
    explains = (
        *("dead_relu", "saturated_activation", "vanishing_gradient", "weight_update_ratio"),
        *("all_zero", "unchanged_tensor", "half_precision_range", "loss_spike"),
        *("loss_not_decreasing", "confusion"),
    )

    def start(self) -> None:
        self._first: Step | None = None
        self._waiting: list[Finding] = []
        self._zeroed: list[str] = []
        self._updates = self._narrow = 0
        self._due = 0

    def observe(self, step: Step) -> Iterator[Finding]:
        if not is_training(step) or (self._first is None and step.mode_step):
            return
        table = self.context.table(step)
        if self._first is None:
            self._first = place_of(step)
            self._waiting = list(self._judge(step, table))
            # A saturated activation is the more exact name for it, so that rule goes first.
            has_flat_tails = any(name.startswith(names.SATURATED) for name in step.scalars)
            self._due = min(self.steps - 1, 10 if has_flat_tails else 1)
        if step.mode_step < self.steps:
            yield from self._uneven_inputs(step, table)
            yield from self._narrow_gradients(step, table)
        if self._zeroed:
            yield from self._stuck_at_zero(step, table)
        if step.mode_step >= self._due:
            yield from self._waiting
            self._waiting = []

    def conclude(self) -> list[Finding]:
        if self._zeroed:
            self.skip_reason = (
                f"no data: too few updates to tell whether {self._zeroed[0]} leaves 0"
            )
        return self._waiting

    def _judge(self, step: Step, table: Table) -> Iterator[Finding]:
        layers = list(_trained_layers(table))
        if not layers:
            return
        new = _new_weights(table)
        drawn = [layer for layer in layers if layer.weight in new]
        self.has_data = bool(drawn)
        if not drawn and not self.activation_inputs_regex and self.distribution_range is None:
            self.skip_reason = "the first weights look pretrained"
        constant = [layer for layer in drawn if layer.std <= 1e-6 * abs(layer.mean)]
        if len(constant) == len(layers) > 1 or any(x.mean for x in constant if x != layers[-1]):
            for layer in constant:
                yield self._at(
                    step, layer, f"is {layer.mean:.3g} throughout, so its units are alike"
                )
            return
        self._zeroed = [layer.weight for layer in constant if layer != layers[-1]]
        random = [layer for layer in drawn if layer not in constant]
        loud = [layer for layer in random if layer.gain > 2 * _KAIMING]
        faint = [layer for layer in random if layer.gain < _FAINT]
        if math.prod(min(layer.gain / _KAIMING, 1e3) for layer in loud[:16]) <= self.threshold:
            loud = []
        if len(faint) < max(2, len(layers) / 2):
            faint = [layer for layer in faint if layer.gain < _SILENT and layer != layers[-1]]
        for layer in [*loud, *faint]:
            scale = f"so that it multiplies its input by about {layer.gain:.2g}, where 1 is usual"
            mean = f"a mean of {layer.mean:.2g} and " if abs(layer.mean) > layer.std else ""
            start = f"starts with {mean}a deviation of {layer.std:.2g}"
            yield self._at(step, layer, f"{start}, {scale}")

    def _at(self, step: Step, layer: _Layer, what: str) -> Finding:
        return self.finding(step, f"{layer.weight} {what}.", _ADVICE, tensor=layer.weight)

    def _stuck_at_zero(self, step: Step, table: Table) -> Iterator[Finding]:
        """Starting a layer at 0 is sound only if the gradient then reaches it."""
        row = table.layout.row
        self._zeroed = [name for name in self._zeroed if not table.l2[row.get(name, -1)] > 0]
        is_idle = step.scalars.get(names.UPDATE_SKIPPED) or self.context.learning_rate == 0
        self._updates += not is_idle and any(name in row for name in self._zeroed)
        if self._updates >= self.patience and self._first is not None:
            stuck, self._zeroed = self._zeroed, []
            for name in stuck:
                message = f"{name} starts at 0, and is still 0 at step {step.mode_step}."
                yield self.finding(self._first, message, _ADVICE, tensor=name)

    def _uneven_inputs(self, step: Step, table: Table) -> Iterator[Finding]:
        rows = table.layout.chosen((), self.activation_inputs_regex)
        self.has_data |= len(rows) > 1
        for before, after in itertools.pairwise(rows):
            ratio = (table.std[after] / table.std[before]) ** 2
            if ratio > self.threshold or ratio * self.threshold < 1:
                name, other = table.names[after], table.names[before]
                message = f"The variance of {name} is {ratio:.2g} times that of {other}."
                yield self.finding(step, message, _ADVICE, tensor=name)

    def _narrow_gradients(self, step: Step, table: Table) -> Iterator[Finding]:
        rows = gradients_of_matrices(table)
        if self.distribution_range is None or not len(rows):
            return
        spreads = _SPREAD * table.std[rows]
        narrow = table.where(rows, spreads < self.distribution_range, spreads)
        self._narrow = self._narrow + 1 if narrow else 0
        for name, spread in narrow.items() if self._narrow >= self.patience else ():
            message = f"Nine in ten values of {name} lie within {spread:.2g} of each other."
            yield self.finding(step, message, _ADVICE, tensor=name)


def _new_weights(table: Table) -> set[str]:
    """Those that were initialised, not loaded. Training leaves outliers, which no draw does.

    Not in every layer, though: where many have them, only what follows the last is new.
    """
    rows = table.layout.matrices
    usual = np.sqrt(2 * np.log(table.size[rows])) + _OUTLYING
    is_loaded = table.abs_max[rows] > usual * table.rms[rows]
    if is_loaded.sum() >= max(2, len(rows) / 4):
        is_loaded[: np.flatnonzero(is_loaded)[-1]] = True
    return {table.names[row] for row in rows[~is_loaded]}


def _trained_layers(table: Table) -> Iterator[_Layer]:
    layout = table.layout
    has_gradients = bool(len(layout.of(Kind.GRADIENT)))
    for row in layout.matrices:
        info, shape, std = layout.infos[row], layout.spec(row).shape, float(table.std[row])
        kind = info.layer_type or ("" if "emb" in info.name.lower() else "linear")
        is_frozen = has_gradients and layout.gradient_of[row] < 0
        if not _CONNECTS.search(kind) or is_frozen or not np.isfinite(std) or table.size[row] < 4:
            continue
        # Attention heads, or layers stacked for a scan: the shape does not tell the inputs.
        if len(shape) > 2 and "conv" not in kind.lower() and info.layer_type:
            continue
        # Keras, and transformers' Conv1D, put the inputs first.
        is_transposed = "kernel" in info.name or (kind == "Conv1D" and len(shape) == 2)
        inputs = math.prod(shape) / shape[-1 if is_transposed else 0]
        if info.shard is not None:
            inputs = math.prod(info.shard.whole_shape[1:]) or inputs
        mean, gain = float(table.mean[row]), std * math.sqrt(inputs)
        # Weights of one sign, as `rand` gives, add their inputs up instead of averaging them out.
        is_one_sided = abs(mean) > std and table.size[row] >= 16
        yield _Layer(info.name, std, mean, max(gain, abs(mean) * inputs * is_one_sided))
