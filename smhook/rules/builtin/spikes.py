"""A loss that jumps, or climbs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from smhook.rules.builtin import spike_words as words
from smhook.rules.builtin.spike_signs import STRETCH, SURGE, Climb
from smhook.rules.builtin.spike_suspect import Suspect
from smhook.rules.context import noted, place_of, turns_to_another_task
from smhook.rules.finding import Finding, Severity
from smhook.rules.parameters import Amount, Count
from smhook.rules.rule import Rule
from smhook.values import names
from smhook.values.spread import LAG, Jump, Spread
from smhook.values.step import Step

_MOST_OPEN = 16
#: For so many steps a spike, a jump of the rate or a thaw goes on having its effect.
_AFTERMATH = 4 * LAG


@dataclass(kw_only=True, eq=False)
class LossSpike(Rule):
    """The loss jumps or climbs far beyond its usual noise, and undoes much of the training."""

    threshold: Amount = 3.0
    min_steps: Count = 16

    needs = "a training loss over 16 steps"
    all_workers = True
    explains = (
        *("weight_update_ratio", "dead_relu", "saturated_activation", "vanishing_gradient"),
        *("all_zero", "loss_not_decreasing", "overtraining", "confusion"),
    )

    def start(self) -> None:
        self._loss, self._norm = Spread(), Spread()
        self._climb: Climb[Step] = Climb()
        self._open: list[Suspect] = []
        #: What the probe has noted of the latest climb.
        self._of_climb: words.Facts = {}
        #: The chief's latest step, and how far its loss was above the level.
        self._latest = (-1, 0.0)
        #: The largest norm so far, and the largest rate before the loss began to climb.
        self._peak_norm = self._peak_rate = 0.0
        #: When frozen layers last began to learn, and until when a reported spike goes on.
        self._thawed_at = self._aftermath = -math.inf
        self._is_in_doubt = False
        #: The highest loss that another task has had.
        self._other_peak = -math.inf

    def observe(self, step: Step) -> Finding | None:
        context = self.context
        if context.loss_moves or context.steady_rise:
            return None
        if not context.is_chiefs:
            return self._observe_other(step) if step.notes else None
        if (loss := context.training_loss) is None:
            return None
        for spike in self._open:
            spike.later += [(loss, step.mode_step)] * spike.is_chiefs
        norm, before = step.scalars.get(names.GRADIENT_NORM, math.nan), self._latest[1]
        self._latest = (step.global_step, self._loss.add(loss))
        self._suspect(step, norm, before)
        if step.notes:
            self._read_notes(step)
        if self._open and _is_searching(context.rates):
            self._start_over(step)
        is_full = self._climb.add(loss, norm, place_of(step) if self._climb.wants_place else None)
        if is_full and (finding := self._judge_climb(step)):
            return finding
        # The jump may be a teacher's first refresh, which only the next look will show.
        self._is_in_doubt &= not step.blocks
        if not self._open or self._is_in_doubt:
            return None
        # A loss that still explodes may end in a NaN, which should lead. Otherwise a spike that is
        # sure must not wait, or its symptoms would.
        now, explodes = self._loss.count, self._latest[1] > 2 * max(before, self._loss.rise)
        ready = (
            x for x in self._open if x.facts.get("weights") or (x.count < now and not explodes)
        )
        return self._judge(now - LAG, max((each.count for each in ready), default=0))

    def conclude(self) -> Finding | None:
        self.skip_reason = self.context.loss_moves
        return None if self.skip_reason else self._judge(self._loss.count)

    # Suspicion

    def _suspect(self, step: Step, norm: float, before: float) -> None:
        losses, norms, context = self._loss, self._norm, self.context
        surges = is_record = False
        if has_norm := math.isfinite(norm):
            norms.add(norm)
            surges = norm > SURGE * (norms.level + norms.rise) and norms.count >= self.min_steps
            is_record, self._peak_norm = norm > SURGE * self._peak_norm, max(norm, self._peak_norm)
        if losses.count < self.min_steps:
            return
        self.has_data = True
        if surges or self._latest[1] > self.threshold / 1.5 * losses.rise:
            self._add(
                step,
                loss=losses.latest,
                norm=norms.latest if has_norm else None,
                untrained=self._untrained(losses.level),
                rows=context.batch_rows,
                share=context.share_of_a_batch(step),
                beside=before,
                is_record=is_record,
            )

    def _observe_other(self, step: Step) -> Finding | None:
        """Another worker stores no loss, only notes. Inside its job it knows nothing else."""
        facts = {key: x for data in noted(step, names.SPIKE) for key, x in data.items()}
        is_alone = not self._loss.count
        # Only the chief knows if a loss need not be smooth, which that of labels always must.
        if "loss" in facts and (not is_alone or facts.get("is_of_labels")):
            loss, share = Jump(*facts["loss"]), facts.get("share", 1.0)
            self._add(
                step,
                loss=loss,
                norm=Jump(*facts["norm"]) if "norm" in facts else None,
                untrained=abs(facts["first_loss"]) if is_alone else self._untrained(loss.level),
                rows=facts.get("rows", {}).get("count", 1) / share,
                share=share,
                beside=self._latest[1] if self._latest[0] == step.global_step else math.nan,
            )
        self._read_notes(step)
        if not is_alone:
            return None
        self._open = [each for each in self._open if each.has_odd_rows and each.is_steady]
        return self._judge(0)

    def _untrained(self, level: float) -> float:
        """A loss that goes below 0 can fall by more than it began with."""
        return max(self.context.untrained_loss, self.context.first_loss - level)

    def _add(self, step: Step, **known: Any) -> None:
        context, jump = self.context, self.context.rate_jump
        if len(self._open) < _MOST_OPEN and step.global_step > self._aftermath:
            self._is_in_doubt = self._is_in_doubt if self._open else context.loss_may_move
            known["rate_jump"] = jump if jump and step.mode_step - jump.step <= _AFTERMATH else None
            known |= {"count": self._loss.count, "is_chiefs": context.is_chiefs}
            self._open.append(Suspect(step=place_of(step), **known))

    def _read_notes(self, step: Step) -> None:
        for data in noted(step, names.SPIKE):
            for spike in self._open:
                if (spike.step.global_step, spike.step.worker) == (data["of"], step.worker):
                    spike.facts.update(data)
            if data.get("thawed"):
                self._thawed_at = data["of"]
            if data.get("is_climb"):
                self._of_climb = data
        own = [x for x in self._open if x.step.global_step == step.global_step]
        if turns_to_another_task(step) or any(each.is_longer_sum for each in own):
            self._other_peak = max([self._other_peak, *(each.loss.value for each in own)])
            self._start_over(step)
            self._open = [each for each in own if each.facts.get("is_new_dataset")]

    def _start_over(self, step: Step) -> None:
        """What follows is not held against the losses from before this step."""
        self._open, self._climb, self._aftermath = [], Climb(), step.global_step + _AFTERMATH

    # Judgement

    def _judge(self, up_to: int, if_sure: int = 0) -> Finding | None:
        """Settle the spikes that came in the first `up_to` steps, and a warning up to `if_sure`."""
        verdicts = [(x, severity) for x in self._open if (severity := self._severity(x))]
        self._open = [each for each in self._open if each.count > up_to]
        verdicts.sort(key=lambda each: each[1] == "info")
        if not verdicts or verdicts[0][0].count > max(up_to, if_sure * (verdicts[0][1] != "info")):
            return None
        spike, severity = verdicts[0]
        at = spike.step.global_step
        if severity != "info":
            self._start_over(spike.step)
        others = [x.step.worker for x, _ in verdicts[1:] if x.step.global_step == at]
        name = self.context.training_name if spike.is_chiefs else names.LOSS
        cause = words.cause_of(spike)
        return self.finding(
            spike.step,
            " ".join(words.of_jump(spike, name, cause, others)),
            self.context.worded(words.ADVICE[cause.kind], trees=words.FOR_TREES),
            severity=severity,
            tensor=name,
            layer=spike.facts["weights"][0]["layer"] if cause.kind == "rescaled" else None,
        )

    def _severity(self, spike: Suspect) -> Severity | None:
        if not spike.facts and spike.loss.value < 1.5 * self._other_peak:
            return None  # so many have come that the probe no longer notes each
        has_thawed = spike.step.global_step - self._thawed_at <= _AFTERMATH
        return spike.severity(self.threshold, has_thawed)

    def _judge_climb(self, step: Step) -> Finding | None:
        climb, context = self._climb, self.context
        untrained = self._untrained(min(climb.best.loss, self._loss.level))
        has_climbed = climb.has_climbed(untrained, self._loss.jitter, context.learning_rate)
        best, now, began = climb.best, climb.now, climb.began
        # The loss is expected to follow a rate that comes back to what it has been.
        is_cycle = 2 * best.rate < now.rate <= 1.01 * self._peak_rate
        if began is None:
            self._peak_rate = context.peak_rate
        learnt = untrained - best.loss
        if not has_climbed or began is None or is_cycle or learnt < 0.1 * abs(untrained):
            return None
        is_undone = now.loss - best.loss > 0.75 * learnt and not now.norm < 0.5 * best.norm
        if not (now.norm > 2.5 * best.norm or is_undone):
            return None
        if any(self._severity(each) == "warning" for each in self._open):
            return None
        self._climb = Climb()
        name, steps = context.training_name, step.mode_step - began.mode_step + 1
        facts = self._of_climb if self._of_climb.get("of") == began.global_step else {}
        message = " ".join(words.of_climb(name, best, now, steps, facts))
        advice = context.worded(words.ADVICE["weights"], trees=words.FOR_TREES)
        return self.finding(began, message, advice, tensor=name)


def _is_searching(rates: Sequence[tuple[int, float]]) -> bool:
    """A range test multiplies the rate until the loss explodes. A warm-up adds to it."""
    if len(rates) < STRETCH:
        return False
    first, middle, last = (rates[place][1] for place in (0, len(rates) // 2, -1))
    return 30 * first < middle < last / 30
