"""A loss that jumps, or climbs."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from smhook.rules.builtin import spike_words as words
from smhook.rules.builtin.spike_signs import SURGE, Climb, is_steady, stands_out
from smhook.rules.context import RateJump, noted, place_of
from smhook.rules.finding import Finding, Severity
from smhook.rules.parameters import Amount, Count
from smhook.rules.rule import Rule
from smhook.values import names
from smhook.values.spread import LAG, Jump, Spread
from smhook.values.step import Step

_MOST_OPEN = 16
#: A model that is sure and wrong can lose this many times the untrained loss on one example.
_HARD_EXAMPLE = 10.0
#: A young optimizer may overshoot, and come to no harm.
_SETTLED = 50
_ADVICE = {
    "data": "Look at these examples and what made them, and mend or skip them.",
    "weights": "Resume from before it with a lower learning rate, or clip the gradients.",
    "rescaled": "Find what changed these weights: a load, a reset, or code that writes to them.",
    None: "Look at this step's batch and learning rate. Clip the gradients, or resume from "
    "before it with a lower rate.",
}
_FOR_TREES = (
    "Lower the learning rate, or set max_delta_step. In a custom objective, check the gradient "
    "and the Hessian."
)


class _Cause(NamedTuple):
    kind: Literal["data", "weights", "rescaled"] | None
    sentence: str = ""


@dataclass(eq=False)
class _Spike:
    """One that is suspected. It is judged some steps later, when more is known."""

    step: Step
    loss: Jump
    norm: Jump | None
    untrained: float
    rate_jump: RateJump | None
    #: The steps seen until then, the examples in a usual batch, and this batch's share of those.
    count: int
    rows: float
    share: float
    #: How far above its level the chief's loss was: a step before, or for another worker, then.
    beside: float
    is_chiefs: bool = True
    #: Whether the gradient norm dwarfs all that the attempt has had.
    is_record: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    later: list[tuple[float, int]] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        """Whether the very next loss was about as usual."""
        usual = self.loss.level + min(0.3 * self.loss.size, 1.5 * self.loss.rise)
        return bool(self.later) and self.later[0][0] < usual

    def of_rows(self, key: str) -> Any:
        return self.facts.get("rows", {}).get(key)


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
        self._open: list[_Spike] = []
        #: What the probe has noted of the latest climb.
        self._of_climb: words.Facts = {}
        self._latest = (-1, 0.0)
        #: The largest norm so far, and the largest rate before the loss began to climb.
        self._peak_norm = self._peak_rate = 0.0
        self._thawed_at = -math.inf
        self._is_in_doubt = False

    def observe(self, step: Step) -> Finding | None:
        context = self.context
        if context.loss_moves:
            return None
        if not context.is_chiefs:
            return self._observe_other(step) if step.notes else None
        if (loss := context.training_loss) is None:
            return None
        for spike in self._open:
            spike.later += [(loss, step.mode_step)] * spike.is_chiefs
        norm = step.scalars.get(names.GRADIENT_NORM, math.nan)
        before = max(self._latest[1], self._loss.rise)
        self._suspect(step, loss, norm)
        if step.notes:
            self._read_notes(step)
        climb = self._climb
        is_full = climb.add(loss, norm, place_of(step) if climb.wants_place else None)
        finding = self._judge_climb() if is_full else None
        if not self._open:
            return finding
        # The jump may be a teacher's first refresh, which only the next look will show.
        self._is_in_doubt &= not step.blocks
        if self._is_in_doubt:
            return None
        # A loss that still explodes may end in a NaN, which should lead. Otherwise a spike that is
        # sure must not wait, or its symptoms would.
        explodes = self._latest[1] > 2 * before
        sure = (x for x in self._open if x.facts.get("weights") or not explodes)
        ready = [x.count for x in sure if x.count < self._loss.count or x.facts.get("weights")]
        return self._judge(self._loss.count - LAG, max(ready, default=0))

    def conclude(self) -> Finding | None:
        self.skip_reason = self.context.loss_moves
        return None if self.skip_reason else self._judge(self._loss.count)

    # Suspicion

    def _suspect(self, step: Step, loss: float, norm: float) -> None:
        spread, norms, context = self._loss, self._norm, self.context
        before, self._latest = self._latest[1], (step.global_step, size := spread.add(loss))
        surges = is_record = False
        if has_norm := math.isfinite(norm):
            norms.add(norm)
            surges = norm > SURGE * (norms.level + norms.rise) and norms.count >= self.min_steps
            is_record, self._peak_norm = norm > SURGE * self._peak_norm, max(norm, self._peak_norm)
        if spread.count < self.min_steps:
            return
        self.has_data = True
        if surges or size > self.threshold / 1.5 * spread.rise:
            jumps = spread.latest, norms.latest if has_norm else None
            batch = context.batch_rows, context.share_of_a_batch(step)
            self._add(step, *jumps, self._untrained(spread.level), *batch, before, True, is_record)

    def _observe_other(self, step: Step) -> Finding | None:
        """Another worker stores no loss, only notes. Inside its job it knows nothing else."""
        facts = {key: x for data in noted(step, names.SPIKE) for key, x in data.items()}
        is_alone = not self._loss.count
        # Only the chief knows if a loss need not be smooth, which that of labels always must.
        if "loss" in facts and (not is_alone or facts.get("is_of_labels")):
            loss, norm = Jump(*facts["loss"]), Jump(*facts["norm"]) if "norm" in facts else None
            untrained = abs(facts["first_loss"]) if is_alone else self._untrained(loss.level)
            rows, share = facts.get("rows", {}).get("count", 1), facts.get("share", 1.0)
            beside = self._latest[1] if self._latest[0] == step.global_step else math.nan
            self._add(step, loss, norm, untrained, rows / share, share, beside, False)
        self._read_notes(step)
        if is_alone:
            self._open = [each for each in self._open if each.of_rows("is_clean")]
        return self._judge(0) if is_alone else None

    def _untrained(self, level: float) -> float:
        """A loss that goes below 0 can fall by more than it began with."""
        return max(self.context.untrained_loss, self.context.first_loss - level)

    def _add(self, step: Step, loss: Jump, norm: Jump | None, untrained: float, *more: Any) -> None:
        if len(self._open) < _MOST_OPEN:
            self._is_in_doubt = self._is_in_doubt if self._open else self.context.loss_may_move
            jump = self.context.rate_jump
            jump = jump if jump and step.mode_step - jump.step <= 4 * LAG else None
            place, count = place_of(step), self._loss.count
            self._open.append(_Spike(place, loss, norm, untrained, jump, count, *more))

    def _read_notes(self, step: Step) -> None:
        for data in noted(step, names.SPIKE):
            for spike in self._open:
                if (spike.step.global_step, spike.step.worker) == (data["of"], step.worker):
                    spike.facts.update(data)
            if data.get("thawed"):
                self._thawed_at = step.global_step
            if data["of"] < step.global_step and "layers" in data:
                self._of_climb = data

    # Judgement

    def _judge(self, up_to: int, if_sure: int = 0) -> Finding | None:
        """Settle the spikes that came in the first `up_to` steps, and a warning up to `if_sure`."""
        verdicts = [(x, severity) for x in self._open if (severity := self._severity(x))]
        self._open = [each for each in self._open if each.count > up_to]
        verdicts.sort(key=lambda each: each[1] == "info")
        if not verdicts or verdicts[0][0].count > max(up_to, if_sure * (verdicts[0][1] != "info")):
            return None
        spike, severity = verdicts[0]
        if severity != "info":
            self._open, self._climb = [], Climb()
        at = spike.step.global_step
        others = [x.step.worker for x, _ in verdicts[1:] if x.step.global_step == at]
        return self._describe(spike, severity, others)

    def _severity(self, spike: _Spike) -> Severity | None:
        loss, norm, rate_jump = spike.loss, spike.norm, spike.rate_jump
        # As if a short batch had been filled up with usual examples.
        loss = loss._replace(value=loss.level + spike.share * loss.size)
        if spike.facts.get("weights") and loss.size > max(loss.rise, 0.2 * abs(loss.level)):
            return "warning"
        is_meant = bool(rate_jump and rate_jump.is_restart)
        is_meant |= spike.step.global_step - self._thawed_at <= 4 * LAG
        is_clean, is_smooth = spike.of_rows("is_clean"), is_steady(loss.level, loss.jitter)
        is_felt = norm is not None and norm.size > max(
            (0.25 if is_clean else 1.0) * norm.level, 3 * norm.jitter
        )
        # Rows that stand so far out of a steady loss are proof, whatever the gradient does.
        is_felt |= bool(is_clean and is_smooth and loss.size > 2 * self.threshold * loss.rise)
        if self._is_gross(spike, loss, is_meant):
            is_tail = not is_smooth and loss.size < 100 * loss.rise
            is_one_example = is_tail and spike.of_rows("carriers") == 1
            if spike.is_chiefs:
                return "info" if is_one_example and spike.has_passed else "warning"
            return "warning" if is_felt and not is_one_example else "info" if is_clean else None
        if not is_meant and self._is_plain(spike, loss):
            if is_felt:
                return "warning"
            if is_clean:
                return "info"
        return "info" if spike.is_record and spike.count >= _SETTLED and not is_meant else None

    def _is_gross(self, spike: _Spike, loss: Jump, is_meant: bool) -> bool:
        """Whether the loss alone is proof. One hard example can multiply a small loss."""
        size, level = loss.size, loss.level
        if spike.loss.size <= self.threshold * loss.rise or size < 0.5 * abs(level):
            return False
        if loss.rise < 0.25 * abs(level) and size > 10 * loss.jitter and not is_meant:
            return size > 0.3 * abs(spike.untrained - level)
        return size > max(1.25, _HARD_EXAMPLE / spike.rows) * spike.untrained

    def _is_plain(self, spike: _Spike, loss: Jump) -> bool:
        """Whether a smaller jump is a spike, if the gradient norm bears it out."""
        may_be_usual = spike.count < _SETTLED or spike.facts.get("position") == 0
        if may_be_usual and not spike.of_rows("is_clean"):
            return False  # an overshoot; or a new epoch, of data that is in order
        if is_steady(loss.level, loss.jitter):
            return stands_out(loss, spike.untrained, self.threshold)
        least = max(0.4, _HARD_EXAMPLE / spike.rows) * spike.untrained
        is_many = spike.of_rows("carriers") != 1
        return is_many and loss.size > max(2 * self.threshold * loss.rise, least)

    def _judge_climb(self) -> Finding | None:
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
        if not (now.norm > 2.5 * best.norm or now.loss - best.loss > 0.75 * learnt):
            return None
        if any(self._severity(each) == "warning" for each in self._open):
            return None
        self._climb = Climb()
        text = f"{context.training_name} climbed from about {best.loss:.3g} to {now.loss:.3g} in "
        text += f"the {self._latest[0] - began.global_step + 1} steps from this one."
        if math.isfinite(best.norm + now.norm):
            text += f" The gradient norm went from about {best.norm:.3g} to {now.norm:.3g}."
        if now.rate > 1.5 * best.rate:
            text += f" The learning rate rose from {best.rate:.2g} to {now.rate:.2g}."
        facts = self._of_climb if self._of_climb.get("of") == began.global_step else {}
        return self.finding(
            began,
            " ".join([text, *words.of_layers(facts, None)]),
            context.worded(_ADVICE["weights"], trees=_FOR_TREES),
            tensor=context.training_name,
        )

    # Words

    def _describe(self, spike: _Spike, severity: Severity, others: list[str]) -> Finding:
        loss, norm, facts, at = spike.loss, spike.norm, spike.facts, spike.step.mode_step
        name = self.context.training_name if spike.is_chiefs else names.LOSS
        has_jumped = loss.size > loss.rise
        said = [
            f"{name} jumped from about {loss.level:.3g} to {loss.value:.3g}; before, it rose by "
            f"at most {loss.rise:.2g}."
            if has_jumped
            else f"{name} was as usual."
        ]
        if others:
            said.append(f"It jumped on {words.listed(others[:3], len(others))} too.")
        if norm is not None:
            said.append(f"The gradient norm went from {norm.level:.3g} to {norm.value:.3g}.")
        if jump := spike.rate_jump:
            said.append(
                f"At step {jump.step} the learning rate had jumped from {jump.before:.2g} to "
                f"{jump.after:.2g}."
            )
        peak, peak_at = max(spike.later, default=(loss.value, at))
        if peak > loss.value and has_jumped:
            said.append(f"The loss reached {peak:.3g} at step {peak_at}.")
        cause = _cause_of(spike) if has_jumped else _Cause(None)
        said += [*words.of_rows(facts)] if cause.kind != "rescaled" else []
        said += [*words.of_layers(facts, at), cause.sentence]
        return self.finding(
            spike.step,
            " ".join(filter(None, said)),
            self.context.worded(_ADVICE[cause.kind], trees=_FOR_TREES),
            severity=severity,
            tensor=name,
            layer=facts["weights"][0]["layer"] if cause.kind == "rescaled" else None,
        )


def _cause_of(spike: _Spike) -> _Cause:
    facts = spike.facts
    is_high_beside = spike.beside > 0.25 * spike.loss.size
    began_before = any(x["since"] < spike.step.mode_step for x in facts.get("layers", ()))
    began_before |= is_high_beside and spike.is_chiefs
    data, weights = "This points to the data: ", "This points to the weights: "
    if facts.get("weights") and not (spike.rate_jump or began_before):
        return _Cause("rescaled", "This points to the weights, and not to the data.")
    if spike.has_passed and (spike.of_rows("is_clean") or not began_before):
        return _Cause("data", f"{data}the next batch's loss was {spike.later[0][0]:.3g}.")
    if spike.beside < 0.25 * spike.loss.size and not spike.is_chiefs:
        return _Cause("data", f"{data}the same weights gave the chief its usual loss.")
    if spike.rate_jump:
        return _Cause("weights", f"{weights}it followed larger updates.")
    if began_before:
        return _Cause("weights", f"{weights}it had begun to build before this batch.")
    if spike.of_rows("is_clean"):
        return _Cause("data", f"{data}the same weights gave the other rows their usual loss.")
    if spike.later and spike.facts:
        after = f"The next batch's loss was {spike.later[0][0]:.3g}"
        return _Cause(None, f"{after}, so the weights were hurt, or the data is still like this.")
    return _Cause(None)
