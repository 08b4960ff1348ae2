"""The validation loss against the training loss."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from smhook.model.mode import Mode
from smhook.rules.context import place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Pattern
from smhook.rules.rule import Rule
from smhook.values.step import Step

_OFF_SCALE = "the validation loss is not on the scale of the training loss"


class _ValidationRule(Rule, ABC):
    """Takes each unbroken run of evaluation steps as one validation, with their mean loss."""

    def start(self) -> None:
        self.best = math.inf
        self.best_step = self.trained_steps = 0
        self.validations = 0
        self._training_sum = self._validation_sum = 0.0
        self._training_count = self._validation_count = 0
        self._last: Step | None = None

    @abstractmethod
    def judge(self, step: Step, training: float, validation: float) -> Finding | None:
        """One validation; `best` is still that of the earlier ones. `training` may be NaN."""

    def losses(self, step: Step) -> tuple[float | None, float | None]:
        return self.context.training_loss, self.context.validation_loss

    def observe(self, step: Step) -> Finding | None:
        training, validation = self.losses(step)
        is_evaluating = step.mode is Mode.EVAL
        finding = self.conclude() if self._last is not None and not is_evaluating else None
        if training is not None:
            self._training_sum += training
            self._training_count += 1
        if not is_evaluating:
            self.trained_steps = step.mode_step
        if validation is not None:
            self._validation_sum += validation
            self._validation_count += 1
            self._last = place_of(step) if is_evaluating else step  # which is let go at once
            if not is_evaluating:
                return self.conclude() or finding
        return finding

    def conclude(self) -> Finding | None:
        step, self._last = self._last, None
        self.skip_reason = self.context.loss_moves or self.skip_reason
        if step is None or self.context.loss_moves:
            return None
        validation = self._validation_sum / self._validation_count
        training = self._training_sum / self._training_count if self._training_count else math.nan
        self._training_sum = self._validation_sum = 0.0
        self._training_count = self._validation_count = 0
        self.validations += 1
        finding = self.judge(step, training, validation)
        if validation < self.best:
            self.best, self.best_step = validation, self.trained_steps
        return finding


@dataclass(kw_only=True, eq=False)
class Overfit(_ValidationRule):
    """The model fits its training data far better than other data, and gains nothing more."""

    tensor_regex: Pattern | None = None
    start_step: int = 0
    patience: Count = 3
    ratio_threshold: Amount | None = None

    needs = "a training loss, and more validations than patience"
    explains = ("overtraining", "confusion")

    def start(self) -> None:
        super().start()
        self._in_a_row = self._compared = 0

    def losses(self, step: Step) -> tuple[float | None, float | None]:
        if self.tensor_regex is None:
            return self.context.training_loss, self.context.validation_loss
        chosen = (x for name, x in step.scalars.items() if re.search(self.tensor_regex, name))
        value = next(filter(math.isfinite, chosen), None)
        return (None, value) if step.mode is Mode.EVAL else (value, None)

    def judge(self, step: Step, training: float, validation: float) -> Finding | None:
        if math.isnan(training) or self.trained_steps < self.start_step:
            return None
        # The first validation has no best to be worse than.
        self._compared += self.validations > 1 or self.ratio_threshold is not None
        self.has_data = self._compared >= self.patience
        gap = validation - training
        if self.ratio_threshold is None:
            is_off_scale = min(self.best, validation) > 3 * self.context.untrained_loss
            self.skip_reason = _OFF_SCALE if is_off_scale else None
            is_overfit = gap > abs(training) and self._is_harmful(gap, validation)
        else:
            is_overfit = gap > self.ratio_threshold * abs(training)
        self._in_a_row = self._in_a_row + 1 if is_overfit else 0
        if self._in_a_row != self.patience:
            return None
        return self.finding(
            step,
            f"At training step {self.trained_steps} the validation loss is {validation:.3g} and "
            f"the training loss {training:.3g}. Its best was {min(self.best, validation):.3g}.",
            self.context.worded(
                "Use more data, dropout, weight decay or a smaller model, and stop early.",
                trees="Use more data or shallower trees, raise min_child_weight, subsample rows "
                "and columns, and stop early.",
            ),
            tensor=self.context.validation_name,
        )

    def _is_harmful(self, gap: float, validation: float) -> bool:
        """Any model can memorise a small data set. It matters if validation pays for it."""
        untrained, rise = self.context.untrained_loss, validation - self.best
        if self.best > 3 * untrained:
            return False
        if self.context.curves.are_metrics:  # boosted trees always fit their training data
            return gap > untrained / 3 and rise > 0.1 * untrained
        has_risen = rise > 0.05 * abs(self.best)
        return gap > untrained / 3 if has_risen else gap > 0.5 * untrained and rise >= 0


@dataclass(kw_only=True, eq=False)
class Overtraining(_ValidationRule):
    """The validation loss is well past its best, and training goes on."""

    patience_train: Count | None = None
    patience_validation: Count = 5
    delta: Amount | None = None

    needs = "more validations than patience_validation"
    explains = ("overfit",)

    def start(self) -> None:
        super().start()
        self._worse = self._stale = 0
        self._first = self._best_training = self._training_at_best = math.inf

    def judge(self, step: Step, training: float, validation: float) -> Finding | None:
        self.has_data = self.validations > self.patience_validation
        if self.validations == 1:
            self._first = abs(validation)
        if validation < self.best:
            self._training_at_best = training
        self._stale = 0 if training < self._best_training - (self.delta or 0) else self._stale + 1
        self._best_training = min(self._best_training, training)
        untrained = self.context.untrained_loss
        scale = untrained if untrained > self._first / 3 else self._first
        margin = max(0.15 * scale, 0.1 * abs(self.best)) if self.delta is None else self.delta
        # If the training loss rose too, training has gone wrong in some other way.
        is_worse = validation > self.best + margin and not training > self._training_at_best
        self._worse = self._worse + 1 if is_worse and not self.context.steady_rise else 0
        if self._worse == self.patience_validation:
            message = (
                f"The validation loss was best at training step {self.best_step}, with "
                f"{self.best:.3g}, and has risen to {validation:.3g}."
            )
        elif self._stale == self.patience_train and not math.isnan(training):
            message = (
                f"The training loss has not improved on {self._best_training:.3g} over the last "
                f"{self._stale} validations."
            )
        else:
            return None
        advice = f"Stop early, and keep the model from step {self.best_step}."
        return self.finding(step, message, advice, tensor=self.context.validation_name)
