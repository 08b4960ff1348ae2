"""The first NaN or infinity."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smhook.rules.context import is_training
from smhook.rules.finding import Finding
from smhook.rules.rule import SelectingRule
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

#: The order in which a step computes its tensors.
_STAGES = (
    *((Kind.WEIGHT, Kind.BIAS), (Kind.BATCH, Kind.LABEL), (Kind.INPUT, Kind.OUTPUT)),
    *((Kind.PREDICTION,), (Kind.LOSS,), (Kind.GRADIENT,), (Kind.SIGNAL,), (Kind.UPDATE,)),
)
_STAGE = {kind: stage for stage, kinds in enumerate(_STAGES) for kind in kinds}
#: These may hold masks and missing values on purpose.
_MAY_MEAN_IT = frozenset(
    {Kind.BATCH, Kind.LABEL, Kind.INPUT, Kind.OUTPUT, Kind.PREDICTION, Kind.BUFFER, Kind.CUSTOM}
)
#: A scaler that still overflows below this scale is not overflowing because of its scale.
_SMALLEST_SCALE = 2**-4
_CUSTOM = Kind.CUSTOM  # looked up for every tensor of every step

ASK_ANOTHER_RANK = "Record every rank, and read that rank's finding."
_ORIGINS = {
    "forward": (
        "in the forward pass",
        "Look in that layer for a log, root, division or exponential that leaves its domain. "
        "If its input or weights are huge, lower the learning rate or clip the gradients.",
    ),
    "backward": (
        "in the backward pass",
        "Look in that layer for a root, norm, power or division at 0, whose value is finite and "
        "whose slope is not, and add an epsilon.",
    ),
    "batch": ("in the batch", "Check this batch's examples, and the preprocessing that made them."),
    "loss": (
        "in the loss function; the model's outputs were finite",
        "Check the targets, and the loss for a log of 0, a division by 0 or an empty mask. "
        "If the outputs are huge, lower the learning rate.",
    ),
    "weights": (
        "in the weights, before this step's forward pass",
        "Check the checkpoint, the optimizer's epsilon and the learning rate.",
    ),
    "update": (
        "in the optimizer's update",
        "Check the learning rate and its schedule, the optimizer's epsilon and state, and "
        "anything that changes the gradients after the backward pass.",
    ),
    "other_rank": ("on another rank", ASK_ANOTHER_RANK),
    "unknown": (
        "in this step, and could not be reproduced",
        "Lower the learning rate, clip the gradients, and check this step's batch.",
    ),
}
_ORIGIN_OF_KIND = {
    Kind.BATCH: "batch",
    Kind.LABEL: "batch",
    Kind.OUTPUT: "forward",
    Kind.UPDATE: "update",
}


@dataclass(kw_only=True, eq=False)
class ExplodingTensor(SelectingRule):
    """A NaN or an infinity has arisen."""

    only_nan: bool = False

    needs = "a loss, or any tensor or its statistics"
    all_workers = True
    explains = ("*",)

    def start(self) -> None:
        self._has_fired = False
        #: The last step that could have shown a NaN, and how many before it could not.
        self._last: Step | None = None
        self._unseen = 0
        self._in_doubt: Finding | None = None

    def observe(self, step: Step) -> Finding | None:
        if self._has_fired:
            return None
        has_loss = self.context.training_loss is not None or names.LOSS in step.scalars
        if has_loss or step.blocks or step.tensors:
            self._count_unseen(step)
        if self._in_doubt is not None and self.context.training_loss is not None:
            self._in_doubt = None  # the weights are sound, so a loss scaler skipped that update
        may_glance = self.has_data and not (self.context.is_looking or self.is_narrowed)
        if may_glance and self._seems_finite(step):
            return None
        finding = self._from_incident(step)
        if finding is None and (finding := self._from_values(step)) is not None:
            if self._may_be_skipped(step, finding):
                self._in_doubt = finding
                return None
            finding = self._in_doubt or finding
        self._has_fired = finding is not None
        return finding

    def conclude(self) -> Finding | None:
        last, trial = self._last, self.base_trial
        # Signals come from `health`, which looks at every update, or every call that makes several.
        if last is not None and not last.names(Kind.SIGNAL):
            goes_on = trial and trial._timeline.state_is_final(last.mode_step + 1, last.mode)
            if self.has_data and (self._unseen or goes_on):
                self.skip_reason = "no data: some steps saved nothing in which a NaN would show"
        return None if self._has_fired else self._in_doubt

    def _count_unseen(self, step: Step) -> None:
        last = self._last
        if last is not None and last.mode is step.mode:
            if step.mode_step > last.mode_step:
                self._last, self._unseen = step, self._unseen + step.mode_step - last.mode_step - 1
        elif last is None or is_training(step):  # other steps count only in a job with no training
            self._last, self._unseen = step, 0

    def _may_be_skipped(self, step: Step, finding: Finding) -> bool:
        """Without `health`, only the next loss tells whether a bad gradient was applied."""
        is_gradient = step.infos[finding.tensor or ""].kind is Kind.GRADIENT
        is_unmarked = not (step.names(Kind.SIGNAL) or self.is_narrowed)
        return is_gradient and is_unmarked and self.context.training_loss is not None

    def _seems_finite(self, step: Step) -> bool:
        """A quick test for the steps between those that all rules look at."""
        if not math.isfinite(sum(step.scalars.values())):
            return False
        if not (step.blocks or step.tensors):
            return True
        # What goes wrong in the model reaches the loss, and adapters note a bad gradient.
        context = self.context
        has_loss = context.training_loss is not None or context.validation_loss is not None
        watched = {
            name
            for name in step.specs
            if name not in step.scalars and (not has_loss or step.infos[name].kind is _CUSTOM)
        }
        if not watched:
            return True
        arrays = [block.values for block in step.blocks if not watched.isdisjoint(block.names)]
        arrays += [step.tensors[name] for name in watched if name in step.tensors]
        return all(x.dtype.kind in "biuUSO" or np.isfinite(x).all() for x in arrays)

    def _from_incident(self, step: Step) -> Finding | None:
        notes = [note for note in step.notes if note.kind == names.NON_FINITE]
        if not notes or self.is_narrowed or (self.only_nan and not self._from_values(step)):
            return None
        note = notes[0]
        if note.data["origin"] in ("other_rank", "unknown") and self.base_trial is not None:
            for other in self.base_trial.notes(names.NON_FINITE):
                is_same = (other.attempt, other.global_step) == (note.attempt, note.global_step)
                if is_same and other.data["origin"] not in ("other_rank", "unknown"):
                    note = other
                    break
        return replace(self._describe_incident(step, note.data), worker=note.worker or step.worker)

    def _describe_incident(self, step: Step, data: Mapping[str, Any]) -> Finding:
        where, advice = _ORIGINS[data["origin"]]
        layer, tensor = data.get("layer"), data.get("tensor")
        what = f"The first NaN or infinity arose {where}."
        if data["origin"] in ("forward", "backward"):
            maker = f"the op {data['operation']} in " if data.get("operation") else ""
            maker += layer or "the model's own code"
            maker += f" ({data['layer_type']})" if data.get("layer_type") else ""
            what = f"The first NaN or infinity was made {where}, by {maker}."
        sentences = [what, data.get("detail"), self._lead_up()]
        message = " ".join(filter(None, sentences))
        return self.finding(step, message, advice, severity="error", tensor=tensor, layer=layer)

    def _from_values(self, step: Step) -> Finding | None:
        bad = {**self._bad_numbers(step), **self._bad_tensors(step)}
        if not self.is_narrowed:
            bad = {name: what for name, what in bad.items() if not self._is_meant(step, name, what)}
        if not bad:
            return None

        def place(name: str) -> tuple[int, int, bool]:
            info = step.infos[name]
            order = -(info.order or 0) if info.kind is Kind.GRADIENT else info.order or 0
            return _STAGE.get(info.kind, len(_STAGES)), order, info.kind is not Kind.INPUT

        first, *later = sorted(bad, key=place)
        kind = step.infos[first].kind
        origin = _ORIGIN_OF_KIND.get(kind)
        sentences = [
            f"{first} holds {bad[first]}, and is the first saved value to be affected.",
            f"So are {len(bad) - 1} later ones, from {later[0]} on." if len(later) > 1 else "",
            f"So is {later[0]}." if len(later) == 1 else "",
            "It came from the batch." if origin == "batch" else "",
            self._lead_up(),
        ]
        message, advice = " ".join(filter(None, sentences)), _ORIGINS[origin or "unknown"][1]
        for_trees = "Check the labels against the objective and the metric, and a custom objective."
        advice = self.context.worded(advice, trees=for_trees)
        return self.finding(step, message, advice, severity="error", tensor=first)

    def _bad_numbers(self, step: Step) -> dict[str, str]:
        if self.is_narrowed:
            watched = [name for name in step.scalars if self.is_chosen(step.infos[name])]
        else:
            curves = (*self.context.curves.choose(step), names.GRADIENT_NORM)
            watched = [x for x in step.scalars if x in curves or step.infos[x].kind is Kind.LOSS]
        self.has_data |= bool(watched)
        values = {name: step.scalars[name] for name in watched}
        return {
            name: "NaN" if math.isnan(value) else f"{value:+}"
            for name, value in values.items()
            if math.isnan(value) or (math.isinf(value) and not self.only_nan)
        }

    def _bad_tensors(self, step: Step) -> dict[str, str]:
        if not (step.blocks or step.tensors):
            return {}
        table = self.context.table(step)
        rows = self.chosen_rows(table) if self.is_narrowed else np.arange(len(table.names))
        self.has_data |= bool((table.nans[rows] >= 0).any())
        bad = {}
        for row in rows[(table.nans[rows] > 0) | ((table.infs[rows] > 0) & (not self.only_nan))]:
            is_mask = table.max[row] < math.inf
            bad[table.names[row]] = "NaN" if table.nans[row] else "-inf" if is_mask else "+inf"
        return bad

    def _is_meant(self, step: Step, name: str, what: str) -> bool:
        kind, numbers = step.infos[name].kind, step.scalars
        if kind in (Kind.GRADIENT, Kind.SIGNAL):
            is_skipped = bool(numbers.get(names.UPDATE_SKIPPED))
            return is_skipped and numbers.get(names.LOSS_SCALE, 1.0) >= _SMALLEST_SCALE
        if kind not in _MAY_MEAN_IT:
            return False
        if what == "-inf" or kind is Kind.CUSTOM:
            return what == "-inf"
        loss = numbers.get(self.context.curves.choose(step)[0] or "", math.nan)
        is_harmless = what == "+inf" or kind in (Kind.BATCH, Kind.LABEL, Kind.BUFFER)
        has_sound_gradient = math.isfinite(numbers.get(names.GRADIENT_NORM, math.nan))
        return math.isfinite(loss) and (is_harmless or has_sound_gradient)

    def _lead_up(self) -> str:
        first, peak = self.context.first_loss, self.context.peak_loss
        if peak > 100 * abs(first):
            return f"Training was diverging: the loss had grown from {first:.3g} to {peak:.3g}."
        return ""
