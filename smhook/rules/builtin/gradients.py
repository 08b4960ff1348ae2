"""Gradients that are too small to learn from."""

from dataclasses import dataclass

import numpy as np

from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Share
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.statistics import Array
from smhook.values.step import Step

_RECOVERY = 5.0


def gradients_of_matrices(table: Table) -> Array:
    """Their rows, in execution order. A bias before a norm layer rightly has no gradient."""
    layout = table.layout
    rows: Array = layout.gradient_of[layout.matrices]
    rows = rows[rows >= 0]
    if len(rows):
        return rows
    rows = layout.of(Kind.GRADIENT)
    dense = [x for x in rows if len(layout.spec(x).shape) != 1 and "bias" not in layout.names[x]]
    return np.array(dense, int) if dense else rows


@dataclass(kw_only=True, eq=False)
class VanishingGradient(PersistentRule):
    """The gradient fades before it reaches the first layers."""

    threshold: Amount = 1e-7
    threshold_ratio: Share = 2e-4

    needs = "gradients or their statistics on three training steps"
    explains = ("weight_update_ratio", "unchanged_tensor", "all_zero", "loss_not_decreasing")
    looks = 10

    def start(self) -> None:
        super().start()
        #: For each suspect, the largest gradient on the step at which it became one.
        self._beside: dict[str, tuple[str, float]] = {}

    def suspects(self, step: Step) -> dict[str, float] | None:
        table = self.context.table(step)
        rows = gradients_of_matrices(table)
        rows = rows[table.typical[rows] >= 0]
        if not len(rows) or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        sizes = table.typical[rows]
        faint = (sizes < self.threshold) | (sizes < self.threshold_ratio * sizes.max())
        # One faint layer among strong ones is a gated or zero-initialised branch, and small
        # gradients after a large fall of the loss are convergence.
        fades = faint[0] and (len(rows) < 3 or faint[1] or sizes[1] < 1e-2 * sizes.max())
        is_converged = self.context.has_learnt and not self.streaks
        if not fades or not sizes[0] or is_converged:
            return {}
        found = table.where(rows, faint & (sizes > 0), sizes)
        for name, size in found.items():
            if name in self.streaks and size > _RECOVERY * self.streaks[name].first_value:
                del self.streaks[name]
            if name not in self.streaks:
                self._beside[name] = (table.names[rows[sizes.argmax()]], float(sizes.max()))
        return found

    def describe(self, streak: Streak) -> Finding:
        (name, largest), size = self._beside[streak.name], streak.first_value
        beside = f", against {largest:.2g} in {name}" if largest > 10 * size else ""
        return self.finding_on(
            streak,
            f"The mean magnitude of {streak.name} is {size:.2g}{beside}.",
            "Use ReLU in place of sigmoid or tanh, add residual connections or normalisation, "
            "or initialise with Kaiming's or Xavier's scale.",
        )
