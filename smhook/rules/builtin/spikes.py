"""A loss that jumps."""

from collections import deque
from dataclasses import dataclass

from smhook.rules.context import RateJump, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count
from smhook.rules.rule import Rule
from smhook.values import names
from smhook.values.step import Step


@dataclass(kw_only=True, eq=False)
class LossSpike(Rule):
    """The loss jumps far beyond its usual noise, and undoes much of the training."""

    threshold: Amount = 3.0
    min_steps: Count = 16

    needs = "a training loss over 16 steps"
    explains = (
        *("weight_update_ratio", "dead_relu", "saturated_activation", "vanishing_gradient"),
        *("all_zero", "loss_not_decreasing", "overtraining", "confusion"),
    )

    #: A spike can take some steps to build, so the latest are kept out of what is usual. It is
    #: reported as many steps later, once it is clear that it did not end in a NaN.
    _LAG = 6
    _FORGET = 0.995
    #: A model that is sure and wrong can lose this many times the untrained loss on one example.
    _HARD_EXAMPLE = 10.0

    def start(self) -> None:
        self._recent: deque[float] = deque()
        self._count = 0
        self._level = self._rise = self._jitter = self._left = self._norm = 0.0
        self._spike: tuple[Step, str] | None = None
        self._peak = (0.0, 0)
        self._report_at = 0
        self._is_in_doubt = False

    def observe(self, step: Step) -> Finding | None:
        loss = self.context.training_loss
        if loss is None or self.context.loss_moves:
            return None
        self._count += 1
        self._recent.append(loss)
        if self._count == 1:
            self._level = self._left = loss
        elif self._count > self._LAG:
            before, self._left = self._left, self._recent.popleft()
            rise = self._left - self._level
            self._level += 0.25 * rise
            self._jitter += 0.1 * (abs(self._left - before) - self._jitter)
            self._rise = max(rise, self._rise * self._FORGET, self._jitter)
        if self._spike is not None:
            if loss > self._peak[0]:
                self._peak = (loss, step.mode_step)
            # The jump may be a teacher's first refresh, which only the next look will show.
            self._is_in_doubt &= not self.context.is_looking
            is_due = self._count >= self._report_at and not self._is_in_doubt
            return self.conclude() if is_due else None
        if self._count >= self.min_steps:
            self.has_data = True
            if loss - self._level > self.threshold * self._rise and self._is_large(step, loss):
                self._spike = (place_of(step), self._describe(step, loss))
                self._peak, self._report_at = (loss, step.mode_step), self._count + self._LAG
                self._is_in_doubt = self.context.loss_may_move
        self._norm = step.scalars.get(names.GRADIENT_NORM, 0.0)
        return None

    def _rate_jump(self, step: Step) -> RateJump | None:
        jump = self.context.rate_jump
        return jump if jump and step.mode_step - jump.step <= 4 * self._LAG else None

    def _describe(self, step: Step, loss: float) -> str:
        text = f"{self.context.training_name} jumped from about {self._level:.3g} to {loss:.3g}; "
        text += f"before, it rose by at most {self._rise:.2g}."
        if (norm := step.scalars.get(names.GRADIENT_NORM)) is not None:
            text += f" The gradient norm went from {self._norm:.3g} to {norm:.3g}."
        if jump := self._rate_jump(step):
            text += f" At step {jump.step} the learning rate had jumped from {jump.before:.2g} to "
            text += f"{jump.after:.2g}."
        return text

    def _is_large(self, step: Step, loss: float) -> bool:
        """One hard example can multiply a small loss, so measure against the untrained one."""
        context, level = self.context, self._level
        # A loss that goes below 0 can fall by more than it began with.
        untrained, jump = max(context.untrained_loss, context.first_loss - level), loss - level
        jump *= context.share_of_a_batch(step)  # had the batch been filled up with usual examples
        if jump < 0.5 * abs(level):
            return False
        is_smooth = self._rise < 0.25 * abs(level) and jump > 10 * self._jitter
        rate_jump = self._rate_jump(step)
        if is_smooth and not (rate_jump and rate_jump.is_restart):
            return jump > 0.3 * abs(untrained - level)
        return jump > max(1.25, self._HARD_EXAMPLE / context.batch_rows) * untrained

    def conclude(self) -> Finding | None:
        self.skip_reason = self.context.loss_moves
        if self._spike is None or self.skip_reason:
            return None
        (step, message), (peak, at), self._spike = self._spike, self._peak, None
        return self.finding(
            step,
            message + (f" It reached {peak:.3g} at step {at}." if at != step.mode_step else ""),
            self.context.worded(
                "Look at this step's batch and learning rate. Clip the gradients, or resume from "
                "before it with a lower rate.",
                trees="Lower the learning rate, or set max_delta_step. In a custom objective, "
                "check the gradient and the Hessian.",
            ),
            tensor=self.context.training_name,
        )
