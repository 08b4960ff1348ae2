"""What the loop does to gradients and optimizers between a backward pass and its update."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.context import at_line, last_noted, noted, place_of
from smhook.rules.finding import Finding
from smhook.rules.persistent import PersistentRule, Streak
from smhook.rules.probe import FedProbe
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

_STALLING = ("weight_update_ratio", "unchanged_tensor", "loss_not_decreasing", "confusion")
#: Nobody clips gradients to less, or unscales by less.
_LEAST_LIMIT, _LEAST_SCALE = 5e-3, 128
#: Where an epoch's length is unknown, an optimizer that lasts longer may have served a whole phase.
_BRIEF = 200


class DiscardsProbe(FedProbe):
    """Of the backward passes before an update, how many were cleared, and by which line.

    `are_read` if the loop's own code looks at gradients between passes.
    """

    def __call__(
        self, step: OpenStep, passes: int, cleared: int, line: str | None, are_read: bool
    ) -> None:
        step.probe(names.DISCARDED, 0 if are_read else cleared)
        if cleared or are_read:
            state = {"are_read": True} if are_read else {"passes": passes, "line": line}
            self.note_change(step, names.DISCARDS, **state)


class ClippingProbe(FedProbe):
    """A step clipped by norm. `is_used` if an update followed, with no backward pass between."""

    def __call__(self, step: OpenStep, is_used: bool, line: str | None) -> None:
        step.probe(names.CLIPPING_USED, is_used)
        self.note_change(step, names.CLIPPING, line=line)


class OptimizerProbe(FedProbe):
    """An optimizer's first update in this attempt, of the `parameters` that can learn.

    It `is_blank` if it keeps state and had none. It `is_plain` if it is known to add each update
    straight to the weights. `line` made it, and `epoch` is how many batches the data holds.
    """

    def __init__(self, earlier: Sequence[Mapping[str, Any]]) -> None:
        super().__init__()
        #: The first of each kind in the attempt that this one resumes.
        self._earlier = {x["key"]: x.get("earlier") or x for x in reversed(earlier)}

    def __call__(
        self,
        step: OpenStep,
        kind: str,
        parameters: Iterable[str],
        *,
        rate: float,
        loss: float | None,
        is_blank: bool,
        is_plain: bool,
        line: str | None = None,
        epoch: int | None = None,
    ) -> None:
        key = zlib.crc32(" ".join([kind, *sorted(parameters)]).encode())
        facts: dict[str, Any] = {"key": key, "type": kind, "rate": float(f"{rate:.5g}")}
        facts |= {"loss": loss if loss is not None and math.isfinite(loss) else None}
        facts |= {"is_blank": is_blank, "is_plain": is_plain, "line": line, "epoch": epoch}
        if self.is_turn():
            step.note(names.OPTIMIZER, **facts, earlier=self._earlier.pop(key, None))


@dataclass(kw_only=True, eq=False)
class DiscardedGradients(PersistentRule):
    """Gradients are cleared before anything has used them."""

    needs = "`health` on three updates by a PyTorch optimizer"
    explains = ("parameter_not_updated", "all_zero", "vanishing_gradient", *_STALLING)
    looks = 3

    def start(self) -> None:
        super().start()
        self._facts: Mapping[str, Any] = {}
        #: Before the first update, each pass that is cleared counts as a step that moves nothing.
        self._idle_since: Step | None = None
        self._sound_looks = 0

    def suspects(self, step: Step) -> dict[str, float] | None:
        self._facts = last_noted(step, names.DISCARDS) or self._facts
        if self._facts.get("are_read"):
            self.skip_reason = "the loop reads gradients between backward passes, as SAM does"
        cleared = step.scalars.get(names.DISCARDED)
        if cleared is None and not step.mode_step and self.context.pace == 0:
            self._idle_since = place_of(step)
        self._sound_looks += cleared == 0
        return None if cleared is None else {names.DISCARDED: cleared} if cleared else {}

    def is_plain(self, streak: Streak) -> bool:
        return True

    def describe(self, streak: Streak) -> Finding:
        cleared, passes = int(streak.value), self._facts["passes"]
        lost, left = f"{cleared} of the {passes} backward passes before each update are", "the rest"
        if cleared >= passes:
            lost, left = "each backward pass are", "nothing"
        return self.finding(
            self._idle_since if self._idle_since and self._sound_looks <= 1 else streak.began,
            f"The gradients of {lost} cleared unused{at_line(self._facts)}. "
            f"The optimizer gets {'only ' * (cleared < passes)}{left}.",
            "Call zero_grad() once for each update, right after optimizer.step().",
        )


@dataclass(kw_only=True, eq=False)
class ScaledClipping(PersistentRule):
    """Gradients are clipped while they carry the loss scale, and then divided by it.

    What the optimizer gets is then minute, and times the scale it is the same round number.
    """

    needs = "`health` on three updates under a loss scaler"
    explains = ("half_precision_range", "vanishing_gradient", "all_zero", *_STALLING)
    looks = 3

    def start(self) -> None:
        super().start()
        self._clipping: Mapping[str, Any] = {}
        self._limit = self._scale = math.nan

    def suspects(self, step: Step) -> dict[str, float] | None:
        self._clipping = last_noted(step, names.CLIPPING) or self._clipping
        scale = step.scalars.get(names.LOSS_SCALE, 0.0)
        if scale < _LEAST_SCALE or step.scalars.get(names.UPDATE_SKIPPED):
            return None
        table = self.context.table(step)
        if not len(rows := table.layout.of(Kind.GRADIENT)):
            return None
        norms = table.l2[rows]
        models = np.unique([str(table.layout.infos[row].model) for row in rows], False, True)[1]
        whole, of_models = np.linalg.norm(norms), np.sqrt(np.bincount(models, norms**2))
        # A model that has converged on one batch has small and steady gradients of its own.
        if self.context.has_learnt and not step.scalars.get(names.GRADIENT_NORM, 0) > 2 * whole:
            return {}
        for size in (whole, *of_models, norms.max(), table.abs_max[rows].max()):
            limit = float(f"{size * scale:.2g}")
            is_pinned = 0 < size < _LEAST_LIMIT and abs(size * scale / limit - 1) < 1e-3
            if is_pinned and (limit == self._limit or not self.streaks):
                self._limit, self._scale = limit, scale
                return {names.LOSS_SCALE: float(size)}
        return {}

    def is_plain(self, streak: Streak) -> bool:
        return True

    def describe(self, streak: Streak) -> Finding:
        return self.finding(
            streak.began,
            f"Gradients are clipped to {self._limit:g}{at_line(self._clipping)} while they still "
            f"carry the loss scale of {self._scale:g}. Unscaling then leaves {streak.value:.2g}.",
            self.context.worded(
                "Unscale the gradients before clipping them.",
                torch="Call scaler.unscale_(optimizer) before clipping.",
                tensorflow="Leave clipping to the inner optimizer, with global_clipnorm.",
            ),
        )


@dataclass(kw_only=True, eq=False)
class UnusedClipping(PersistentRule):
    """The loop clips, but not the gradients that the optimizer gets."""

    needs = "`health` on three steps that call PyTorch's clip_grad_norm_"
    explains = ("loss_spike", "weight_update_ratio")
    looks = 3

    def start(self) -> None:
        super().start()
        self._clipping: Mapping[str, Any] = {}

    def suspects(self, step: Step) -> dict[str, float] | None:
        self._clipping = last_noted(step, names.CLIPPING) or self._clipping
        is_used = step.scalars.get(names.CLIPPING_USED)
        return None if is_used is None else {} if is_used else {names.CLIPPING_USED: 0.0}

    def is_plain(self, streak: Streak) -> bool:
        return True

    def describe(self, streak: Streak) -> Finding:
        return self.finding(
            streak.began,
            f"Clipping{at_line(self._clipping)} has no effect: it comes before the backward pass "
            "or after the update, or is given no gradients.",
            "Clip between the last backward() and optimizer.step(). Pass it model.parameters() "
            "anew each time.",
        )


@dataclass(kw_only=True, eq=False)
class OptimizerStateLost(NetworkRule):
    """An optimizer is made anew again and again, or is not restored with the weights."""

    needs = "`health`, and an optimizer of PyTorch's or Keras's"
    explains = ("loss_spike", "weight_update_ratio", "loss_not_decreasing", "overtraining")

    def start(self) -> None:
        #: For each kind of optimizer and its parameters: the first, and when each began.
        self._known: dict[int, tuple[Mapping[str, Any], list[Step]]] = {}

    def observe(self, step: Step) -> Iterator[Finding]:
        loads = [each for each in noted(step, names.OVERWRITTEN) if "is_same" in each]
        for now in noted(step, names.OPTIMIZER):
            self.has_data = True
            first, starts = self._known.setdefault(now["key"], (now["earlier"] or now, []))
            starts.append(place_of(step))
            if first is now or not now["is_blank"]:
                continue
            if now["earlier"] or (loads and loads[0]["is_same"] and len(starts) == 2):
                yield from self._not_restored(step, first, now)
            elif loads:  # a federated client, an inner loop or a return to the best weights
                del starts[:-1]
            elif len(starts) in ((3, 11) if now["rate"] == first["rate"] else (5, 11)):
                yield self._made_anew(starts, now)

    def _not_restored(
        self, step: Step, first: Mapping[str, Any], now: Mapping[str, Any]
    ) -> Iterator[Finding]:
        """Another rate marks a new phase. So may a loss that is high again."""
        goes_on = None not in (first["loss"], now["loss"]) and now["loss"] < 0.6 * first["loss"]
        if now["rate"] == first["rate"]:
            yield self.finding(
                step,
                f"Training resumes from saved weights, but the {now['type']}{at_line(now)} "
                "starts with no state: its running averages and its count of steps are lost.",
                self.context.worded(
                    "Save and restore the optimizer with the weights.",
                    torch="Keep optimizer.state_dict() in the checkpoint, and load it too.",
                    tensorflow="Load the whole model, and do not compile it again.",
                ),
                severity="warning" if goes_on else "info",
            )

    def _made_anew(self, starts: list[Step], now: Mapping[str, Any]) -> Finding:
        life = starts[-1].mode_step - starts[-2].mode_step
        is_brief = life <= (now["epoch"] or _BRIEF) or len(starts) > 10
        return self.finding(
            starts[1],
            f"A new {now['type']} takes over{at_line(now)}, every {life} step{'s' * (life > 1)}: "
            f"{len(starts) - 1} times by step {starts[-1].mode_step}. Each time its running "
            "averages are lost, and the next updates are erratic.",
            self.context.worded(
                "Make the optimizer once, outside the loop. Change its rate with a schedule.",
                tensorflow="Compile the model once, outside the loop. Change the rate with a "
                "schedule.",
            ),
            severity="warning" if is_brief else "info",
        )
