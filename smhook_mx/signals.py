"""The numbers of every step: loss, gradient norm, learning rate and loss scale."""

import math
from collections.abc import Sequence
from typing import Any

from mxnet import gluon
from mxnet.ndarray import NDArray

from smhook.adapter import Kind, OpenStep, Recorder, Signals
from smhook_mx import _private
from smhook_mx.arrays import classic, leaves, sum_over_devices, unrecorded
from smhook_mx.backend import fetch_together
from smhook_mx.gradient_norm import Grouping, Squares
from smhook_mx.kvstore import updates_on_servers
from smhook_mx.models import Parameter


class StepSignals:
    """Backward passes queue the work, and the update that follows reads it."""

    def __init__(self, recorder: Recorder) -> None:
        self.stored = Signals(recorder)
        self._losses: list[NDArray] = []
        self._squares: Squares | None = None
        self._trainer_numbers: dict[int, int] = {}
        self._grouping = Grouping({})
        self.begin()

    def begin(self) -> None:
        self._loss: float | None = None
        self._used_squares: dict[Parameter, float] = {}
        self._examples = 0

    def wants_loss(self, step: OpenStep | None) -> bool:
        return step is None or step.plan.health or Kind.LOSS in step.plan.kinds

    def queue_loss(self, heads: Sequence[NDArray], head_gradients: Sequence[Any]) -> None:
        with unrecorded():
            for head, weights in zip(heads, head_gradients, strict=True):
                values = classic(head).astype("float32", copy=False)
                if weights is not None:
                    values = values * classic(weights).astype("float32", copy=False)
                self._losses.append(_as_vector(values.sum()))

    def queue_norm(self, parameters: Sequence[Parameter]) -> None:
        with unrecorded():
            gradients = {each: sum_over_devices(each.gradients) for each in parameters}
            if not self._grouping.fits(gradients):
                self._grouping = Grouping(gradients)
            self._squares = Squares(gradients, self._grouping)

    def queued(self) -> list[NDArray]:
        return [*self._losses, *(self._squares.vectors if self._squares else ())]

    def read(self) -> tuple[float | None, dict[Parameter, float]]:
        """The loss since the last call, if there was any, and the latest sums of squares."""
        fetched, count = fetch_together(self.queued()), len(self._losses)
        self._losses = []
        loss = sum(float(each[0]) for each in fetched[:count]) if count else None
        return loss, self._squares.by_parameter(fetched[count:]) if self._squares else {}

    def drop_queued(self) -> None:
        self._losses, self._squares = [], None

    def add_loss(self, step: OpenStep, loss: float | None, batch_size: float | None) -> None:
        if loss is not None:
            self._loss = loss + (self._loss or 0.0)
        if self._loss is not None and step.recorded_loss is None:
            self.stored.loss(step, self._loss, "float32")
            if batch_size is not None:
                self.stored.batch_size(step, batch_size)

    def add_evaluation_loss(self, step: OpenStep, result: Any) -> None:
        """The sum of what a loss block returned, as its backward pass would take it."""
        heads = leaves(result)[:1]
        self.drop_queued()
        self.queue_loss(heads, [None] * len(heads))
        self._examples += sum(head.size for head in heads)
        self.add_loss(step, self.read()[0], self._examples)

    def add_squares(self, step: OpenStep, squares: dict[Parameter, float], scale: float) -> None:
        if squares:
            self._used_squares |= {each: square / scale**2 for each, square in squares.items()}
            self.stored.gradient_norm(step, math.sqrt(sum(self._used_squares.values())))

    def after_update(self, step: OpenStep, trainer: gluon.Trainer, scale: float) -> None:
        # Servers that apply the updates are alone in counting them.
        if not (updates_on_servers(trainer) and trainer.optimizer.lr_scheduler):
            # By its first parameter, so that a Trainer made anew for fine-tuning keeps the name.
            numbers = self._trainer_numbers
            number = numbers.setdefault(id(_private.held(trainer)[0]), len(numbers))
            self.stored.learning_rate(step, trainer.learning_rate, number)
        if scaler := _private.scaler_of(trainer):
            self.stored.scaling(step, scale, _private.next_scale(scaler) < scaler.loss_scale)


def _as_vector(number: NDArray) -> NDArray:
    return number if number.ndim else number.reshape(1)  # it has no axis under `npx.set_np`
