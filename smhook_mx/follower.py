"""What the hook does at each moment of a training loop."""

from collections.abc import Sequence
from typing import Any

from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

from smhook.adapter import Kind, Listener, OpenStep, Recorder, Stopping
from smhook.probes import Probes
from smhook_mx import _private
from smhook_mx.arrays import leaves
from smhook_mx.clock import Clock
from smhook_mx.health import Health
from smhook_mx.models import Layer, Models
from smhook_mx.non_finite import NonFiniteSearch
from smhook_mx.passes import Passes, Viewer
from smhook_mx.signals import StepSignals
from smhook_mx.step_view import StepView
from smhook_mx.weights import Weights

_MOST_BACKWARDS = 1000


class Follower(Listener):
    """`Taps` calls these, each under the recorder's guard."""

    def __init__(self, recorder: Recorder, stopping: Stopping) -> None:
        self._recorder = recorder
        self._stopping = stopping
        self.models = models = Models(recorder)
        self.signals = StepSignals(recorder)
        self.passes = Passes(recorder, models)
        self.clock = Clock(recorder, models, self._on_begin)
        self._health = Health(Probes(recorder), models)
        self._view = StepView(recorder, models, self._health)
        self._weights = Weights(recorder, models)
        self._search = NonFiniteSearch(recorder, models, self.passes)
        #: The step of the latest forward pass; None if that pass was an aside.
        self._step: OpenStep | None = None
        self._reached: set[str] = set()
        self._has_updated = False
        self._loss_scale = 1.0
        self._unread_backwards = 0
        self._has_seen_backward = False
        recorder.listeners.add([self])

    def _on_begin(self, step: OpenStep) -> None:
        if step.plan.collections or Probes.due(step):
            self.models.scan()
        self.models.settle_order()
        self._step = step
        self._search.forget()
        self.signals.begin()
        self._health.begin()
        self._view.begin(step)
        self._weights.begin(step, self.clock.is_training)

    def show_weights(self, step: OpenStep) -> None:
        self._weights.begin(step, is_training=False)

    def register(self, block: gluon.Block, name: str | None) -> None:
        known = set(self.models.parameters.values())
        self.models.register(block, name)
        self._weights.also_wait_for(x for x in self.models.parameters.values() if x not in known)

    # Forward

    def before_model(self, layer: Layer, first_input: NDArray) -> Viewer | None:
        earlier, is_recorded = self._recorder.step, autograd.is_recording()
        self._step = self.clock.step_for_forward((layer, first_input.context), is_recorded)
        if self._recorder.step is not earlier:  # what no update has read belongs to no step
            self.signals.drop_queued()
            self._unread_backwards = 0
        return self._viewer_for(layer)

    def after_model(self, layer: Layer, arguments: Sequence[Any], result: Any) -> None:
        step = self._step
        self.models.settle_order()
        if step is None:
            return
        self._weights.capture_values(step)
        if step.plan.health and self.clock.is_training:
            self._search.saw_model(layer, arguments, result)
        if Probes.due(step):
            self._health.after_model(step, layer, arguments)
        self.clock.forward_done(was_loss=False)

    def before_loss(self, layer: Layer | None) -> Viewer | None:
        """`layer` is None for a loss block that is not registered."""
        step = self._recorder.step
        is_aside = self.clock.is_training and not autograd.is_recording()
        if step is not self._step or (is_aside and not self._recorder.manual):
            self._step = None
        return None if layer is None else self._viewer_for(layer)

    def after_loss(self, block: gluon.loss.Loss, arguments: Sequence[Any], result: Any) -> None:
        step = self._step
        if step is None:
            return
        if id(block) not in self.models.layers and Kind.LABEL in step.plan.kinds:
            for labels in leaves(arguments[1:2])[:1]:
                step.capture([self._recorder.declare("labels", Kind.LABEL)], [labels])
        if Probes.due(step):
            self._health.after_loss(step, block, arguments)
        if self.clock.is_training:
            self._search.saw_loss(arguments)
        elif self.signals.wants_loss(step):
            self.signals.add_evaluation_loss(step, result)
        self.clock.forward_done(was_loss=True)

    def _viewer_for(self, layer: Layer) -> Viewer | None:
        return self._view if self._step is not None and self._view.is_needed_for(layer) else None

    # Backward

    def before_backward(self) -> None:
        step = self._training_step()
        if step is not None and Probes.due(step):
            self._health.before_backward(step, self._has_updated)

    def after_backward(self, heads: Sequence[NDArray], head_gradients: Sequence[Any]) -> None:
        step, parameters = self._training_step(), self.models.parameters.values()
        reached = next((each for each in parameters if each.has_fresh_gradient), None)
        if reached is None or (step is None and self._recorder.manual):
            return
        self._has_seen_backward = True
        self._unread_backwards += 1
        if self._unread_backwards > _MOST_BACKWARDS:
            self._recorder.notice(
                "no update",
                f"{_MOST_BACKWARDS} backward passes ran with no Trainer.step, so they are all one "
                "step. If the loop updates by hand, put each step in `with hook.step():`.",
            )
            return
        if self.signals.wants_loss(step):
            self.signals.queue_loss(heads, head_gradients)
        is_by_hand = step is not None and not self.models.trainers()
        if is_by_hand or len(reached.gradients) == 1:
            self._queue_norm()
        if step is not None and is_by_hand:  # there will be no update to wait for
            self._read_without_update(step, None)
            self.clock.update_done(None)

    def before_reduction(self) -> None:
        """Several devices' gradients are summed for the norm once, when all have theirs."""
        has_devices = any(len(each.gradients) > 1 for each in self.models.parameters.values())
        if has_devices or not self._has_seen_backward:
            self._queue_norm()
        if not self._has_seen_backward:
            self._recorder.notice(
                "unseen backward",
                "No backward pass was seen, so there is no `loss` unless you call record_loss. "
                "Call loss.backward(), or autograd.backward(...) through its module.",
            )

    def _queue_norm(self) -> None:
        step = self._training_step()
        if step is None or step.plan.health:
            reached = [each for each in self.models.parameters.values() if each.has_fresh_gradient]
            self.signals.queue_norm(reached)
            if step is None or Probes.due(step):
                self._reached.update(each.value.name for each in reached)

    def _training_step(self) -> OpenStep | None:
        return self._recorder.step if self.clock.is_training else None

    # Update

    def before_update(self, trainer: gluon.Trainer, batch_size: float) -> OpenStep:
        if not self.clock.has_seen_training:
            self._recorder.notice(
                "unseen passes",
                "No forward pass of a registered block was seen, so no inputs or outputs are "
                "stored. Register the outermost block that is called.",
            )
        step = self.clock.step_for_update(trainer)
        scaler = _private.scaler_of(trainer)
        self._loss_scale = scaler.loss_scale if scaler else 1.0
        self._weights.capture_values(step)
        self._read_signals(step, trainer, batch_size)
        return step

    def before_optimizer(self, trainer: gluon.Trainer) -> None:
        if (step := self._recorder.step) is not None:
            self._weights.capture_gradients(step, trainer)

    def after_update(self, step: OpenStep, trainer: gluon.Trainer) -> None:
        self._has_updated = True
        if step.plan.health:
            self.signals.after_update(step, trainer, self._loss_scale)
        if Kind.UPDATE in step.plan.kinds:
            held = (x for x in self.models.parameters.values() if x.is_held_by(trainer))
            self._weights.capture_updates(step, held)
        self.clock.update_done(trainer)
        self._stopping.agree()  # here, since the next pass may be an evaluation on one rank

    def _read_signals(
        self, step: OpenStep, trainer: gluon.Trainer | None, batch_size: float | None
    ) -> None:
        scale, self._unread_backwards = self._loss_scale, 0
        loss, squares = self.signals.read()
        squares = {each: square for each, square in squares.items() if each.is_held_by(trainer)}
        self.signals.add_loss(step, None if loss is None else loss / scale, batch_size)
        self.signals.add_squares(step, squares, scale)
        if step.plan.health:
            is_scaled = bool(_private.scaler_of(trainer))
            self._search.check(step, loss or 0.0, squares, is_scaled)
        self._search.forget()

    def _read_without_update(self, step: OpenStep, trainer: gluon.Trainer | None) -> None:
        self._read_signals(step, trainer, batch_size=None)
        self._weights.capture_gradients(step, trainer)

    def step_ending(self, step: OpenStep) -> None:
        if not self.clock.is_training:
            return
        if self._unread_backwards and not self.clock.has_trainer_updated:
            for trainer in self.models.trainers():
                self._read_without_update(step, trainer)
        if Kind.UPDATE in step.plan.kinds and not self.clock.has_trainer_updated:
            self._weights.capture_updates(step, self.models.parameters.values())
        if Probes.due(step) and self._reached:
            self._health.after_step(step, self._reached)
