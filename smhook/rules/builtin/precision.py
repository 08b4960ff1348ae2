"""The narrow range of float16."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from smhook.capture.looks import WATCHFUL
from smhook.rules.builtin.gradients import gradients_of_matrices
from smhook.rules.context import is_training
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Share
from smhook.rules.rule import Rule
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

_LARGEST = 65504.0
_SMALLEST = 6e-8
_WINDOW = 40
_UNDERFLOW_LOOKS = 4
_LOW_SCALE = 4.0


@dataclass(kw_only=True, eq=False)
class HalfPrecisionRange(Rule):
    """Values underflow float16 or near its limit, or the loss scaler keeps skipping updates."""

    threshold_overflow: Share = 0.25
    threshold_underflow: Amount = 1e-6
    threshold_skipped: Share = 0.25
    patience: Count = 10

    needs = "float16 tensors on four saved steps, or a loss scaler on `patience` steps"
    of_networks = True
    explains = (
        *("vanishing_gradient", "all_zero", "unchanged_tensor", "weight_update_ratio"),
        "loss_not_decreasing",
    )

    def start(self) -> None:
        #: From the first update that was not skipped on.
        self._skips: deque[bool] = deque(maxlen=_WINDOW)
        self._in_a_row = self._underflows = self._looks = 0
        self._scale_at_first_skip = 0.0

    def observe(self, step: Step) -> list[Finding] | None:
        has_scaler, has_tensors = names.UPDATE_SKIPPED in step.scalars, self.context.is_looking
        if not (has_scaler or has_tensors):
            return None
        found = list(self._watch_scaler(step)) if has_scaler else []
        if has_tensors and (table := self.context.table(step)).layout.is_half.any():
            self._looks += 1
            found += [*self._near_overflow(step, table), *self._underflow(step, table)]
        return found

    def conclude(self) -> None:
        has_updates = len(self._skips) >= self.patience
        self.has_data = self._looks >= _UNDERFLOW_LOOKS or has_updates
        if self._in_a_row and not self._skips:
            self.skip_reason = "the loss scaler was still looking for its range"
        elif self._underflows:
            self.skip_reason = "no data: gradients underflow on too few saved steps to be sure"

    def _watch_scaler(self, step: Step) -> Iterator[Finding]:
        is_skipped = bool(step.scalars[names.UPDATE_SKIPPED])
        scale = step.scalars.get(names.LOSS_SCALE, 0.0)
        if self._skips or not is_skipped:
            self._skips.append(is_skipped)
        if not is_skipped:
            self._in_a_row = 0
            return
        if not self._in_a_row:
            self._scale_at_first_skip = scale
        self._in_a_row += 1
        # A scaler starts high on purpose, and skips until it has found its range.
        is_searching = not self._skips and _LOW_SCALE < scale < self._scale_at_first_skip
        if self._in_a_row >= self.patience and not is_searching:
            count = f"{self._in_a_row} updates in a row"
        elif sum(self._skips) > max(self.threshold_skipped * _WINDOW, 1):
            count = f"{sum(self._skips)} of the last {len(self._skips)} updates"
        else:
            return
        yield self.finding(
            step,
            f"The loss scaler skipped {count}; its scale is now {scale:g}.",
            "Use bfloat16, keep the layer that overflows in float32, or let the scale grow "
            "more slowly.",
            tensor=names.LOSS_SCALE,
        )

    def _near_overflow(self, step: Step, table: Table) -> Iterator[Finding]:
        rows = np.flatnonzero(table.layout.is_half)
        # Masks are filled with the lowest number, or with a round one such as -1e4 or -5e4.
        is_mask = (table.min[rows] < -0.99 * _LARGEST) | (table.min[rows] < -50 * table.max[rows])
        sizes = np.where(is_mask, table.max[rows], table.abs_max[rows])
        is_near = (sizes > self.threshold_overflow * _LARGEST) & (sizes <= _LARGEST)
        for name, size in table.where(rows, is_near, sizes).items():
            yield self.finding(
                step,
                f"{name} reaches {size:.0f}, and float16 ends at {_LARGEST:.0f}.",
                "Use bfloat16, keep this layer in float32, or normalise its input.",
                tensor=name,
            )

    def _underflow(self, step: Step, table: Table) -> Iterator[Finding]:
        rows, every = gradients_of_matrices(table), table.layout.of(Kind.GRADIENT)
        if not len(rows) or not is_training(step) or step.scalars.get(names.UPDATE_SKIPPED):
            return
        scale = step.scalars.get(names.LOSS_SCALE, 1.0)
        sizes = table.typical[rows] * scale
        # A dead layer also stops the gradient, but leaves that of the layers after it.
        are_all_small = table.typical[every].max() * scale < 100 * self.threshold_underflow
        is_lost = np.median(sizes) < self.threshold_underflow and (are_all_small or sizes.all())
        is_converged = self.context.has_learnt and not self._underflows
        self._underflows = self._underflows + 1 if is_lost and not is_converged else 0
        if 0 < self._underflows < _UNDERFLOW_LOOKS:
            self.context.look_again(step, WATCHFUL)
        elif self._underflows == _UNDERFLOW_LOOKS:
            row = rows[0]
            yield self.finding(
                step,
                f"Gradients underflow: {table.zeros[row] / table.size[row]:.0%} of "
                f"{table.names[row]} is 0, and a typical gradient is {np.median(sizes):.1g} where "
                f"float16 ends at {_SMALLEST:g}.",
                "Use a loss scaler or a larger scale, or use bfloat16.",
                tensor=table.names[row],
            )
