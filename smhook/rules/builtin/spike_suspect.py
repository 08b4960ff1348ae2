"""A jump that may be a spike, and the weighing of what is known of it."""

from dataclasses import dataclass, field
from typing import Any

from smhook.rules.builtin.spike_signs import is_steady, stands_out
from smhook.rules.context import RateJump
from smhook.rules.finding import Severity
from smhook.values.spread import Jump
from smhook.values.step import Step

#: A model that is sure and wrong can lose this many times the untrained loss on one example.
_HARD_EXAMPLE = 10.0
#: Before this step an optimizer may overshoot, and come to no harm.
_SETTLED = 50


@dataclass(kw_only=True, eq=False)
class Suspect:
    step: Step
    #: How many of the chief's steps had been seen.
    count: int
    loss: Jump
    norm: Jump | None
    untrained: float
    #: The examples in a usual batch, and this batch's share of those.
    rows: float
    share: float
    #: How far above its level the chief's loss was: a step before, or for another worker, then.
    beside: float
    is_chiefs: bool
    rate_jump: RateJump | None
    #: Whether the gradient norm dwarfs all that the attempt has had.
    is_record: bool = False
    #: What the probe has noted, and the losses that followed, with their steps.
    facts: dict[str, Any] = field(default_factory=dict)
    later: list[tuple[float, int]] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        """Whether the very next loss was about as usual."""
        usual = self.loss.level + min(0.3 * self.loss.size, 1.5 * self.loss.rise)
        return bool(self.later) and self.later[0][0] < usual

    @property
    def is_steady(self) -> bool:
        return is_steady(self.loss.level, self.loss.jitter)

    @property
    def has_odd_rows(self) -> bool:
        """Whether some rows stand far apart, and the others are as usual."""
        return bool(self.facts.get("rows", {}).get("is_clean"))

    @property
    def is_longer_sum(self) -> bool:
        """Whether the loss has grown only as much as its batch."""
        growth: float = self.facts.get("growth", 1.0)
        return growth > 1.5 and 0 < self.loss.value < 1.5 * growth * self.loss.level

    def severity(self, threshold: float, has_thawed: bool) -> Severity | None:
        # As if a short batch had been filled up with usual examples.
        loss = self.loss._replace(value=self.loss.level + self.share * self.loss.size)
        # Where the gradient has faded instead, the rules on activations can say more.
        is_shaken = self.facts.get("weights") and not (
            self.norm and self.norm.size < -self.norm.value
        )
        if is_shaken and loss.size > max(loss.rise, 0.2 * abs(loss.level)):
            return "warning"
        if self.facts.get("is_new_dataset"):
            return "info" if self._is_gross(loss, threshold, False) else None
        is_meant = has_thawed or bool(self.rate_jump and self.rate_jump.is_restart)
        # Even among texts, whose loss is steady, one is now and then a table or a list of names.
        is_tail = not self.is_steady or loss.size < threshold * loss.rise
        is_one_example = is_tail and self.facts.get("rows", {}).get("carriers") == 1
        is_gross = self._is_gross(loss, threshold, is_meant)
        # The noise's long tail: an outlier, or a surprise for a density that has grown sharp.
        if (is_one_example or loss.level < 0) and loss.size < 100 * loss.rise:
            has_hurt = self.is_chiefs and not self.has_passed
            return None if not is_gross else "warning" if has_hurt else "info"
        if is_gross and self.is_chiefs:
            return "warning"
        # Among many ranks, one always has a hard batch.
        if is_gross or (not (is_meant or is_one_example) and self._stands_out(loss, threshold)):
            if self._is_borne_out(loss, threshold):
                return "warning"
            if self.has_odd_rows:
                return "info"
        return "info" if self.is_record and self.count >= _SETTLED and not is_meant else None

    def _is_gross(self, loss: Jump, threshold: float, is_meant: bool) -> bool:
        """Whether the loss alone is proof. One hard example can multiply a small loss."""
        size, level = loss.size, loss.level
        if self.loss.size <= threshold * loss.rise or size < 0.5 * abs(level):
            return False
        if loss.rise < 0.25 * abs(level) and size > 10 * loss.jitter and not is_meant:
            return size > 0.3 * abs(self.untrained - level)
        return size > max(1.25, _HARD_EXAMPLE / self.rows) * self.untrained

    def _stands_out(self, loss: Jump, threshold: float) -> bool:
        if (self.count < _SETTLED or self.facts.get("position") == 0) and not self.has_odd_rows:
            return False  # an overshoot; or a new epoch, of data that is in order
        if self.is_steady:
            return stands_out(loss, self.untrained, threshold, self.has_odd_rows)
        least = max(0.4, _HARD_EXAMPLE / self.rows) * self.untrained
        return loss.size > max(2 * threshold * loss.rise, least)

    def _is_borne_out(self, loss: Jump, threshold: float) -> bool:
        """By the gradient norm; or by rows so far out of a steady loss that they need nothing."""
        if self.has_odd_rows and self.is_steady and loss.size > 2 * threshold * loss.rise:
            return True
        norm, growth = self.norm, 0.25 if self.has_odd_rows else 1.0
        return norm is not None and norm.size > max(growth * norm.level, 3 * norm.jitter)
