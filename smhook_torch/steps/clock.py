"""Where steps begin and end, and their modes. docs/pytorch.md gives the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from smhook.adapter import Kind, Listener, Mode, OpenStep
from smhook.exceptions import StopTraining
from smhook_torch.models.model import Layer
from smhook_torch.steps.activations import Activations
from smhook_torch.steps.job import Job
from smhook_torch.steps.optimizers import KnownOptimizer

#: What was called, whether with gradients, and whether in training mode.
_Opening = tuple[Layer, bool, bool]

_LOSS = frozenset({Kind.LOSS})
_NUMBERS = frozenset({Kind.LOSS, Kind.METRIC, Kind.SIGNAL})
_NOT_TRAINING = (Mode.EVAL, Mode.PREDICT)
_SUSPICIOUSLY_MANY_PASSES = 5000


@dataclass(slots=True)
class Progress:
    """What has happened in the open step."""

    opening: _Opening | None = None
    called: set[Layer] = field(default_factory=set)
    forwards: int = 0
    backwards: int = 0
    #: Whether a forward pass with gradients has come since the last backward pass.
    awaits_backward: bool = False
    #: Whether a forward pass has built a graph to train on.
    is_training: bool = False
    #: Who has updated, or was skipped by a scaler; None stands for the loop's own code.
    updated: list[KnownOptimizer | None] = field(default_factory=list)
    #: The number of the backward pass inside which the last update came, if it did.
    updated_during: int | None = None
    #: Whether passes have followed an update, for an optimizer that is expected to come.
    is_resumed: bool = False
    is_manual: bool = False
    #: An ordinary training step of which no tensor is wanted. Most are, so they take short cuts.
    is_light: bool = False


class Steps(Listener):
    def __init__(self, job: Job, activations: Activations) -> None:
        self._job, self._recorder, self._signals = job, job.recorder, job.signals
        self._variables, self._optimizers = job.variables, job.known_optimizers
        self._activations = activations
        #: Others read it, and change it only through the methods here.
        self.progress = Progress()
        #: Looks for an update that could not be seen as it happened.
        self.catch_up: Callable[[OpenStep], None] = lambda step: None
        #: Works out the loss of a step that had no backward pass.
        self.settle_loss: Callable[[], None] = lambda: None
        self.on_ending: Callable[[OpenStep, set[Layer]], None] = lambda step, called: None
        #: Whether a trainer says that these passes are for an update.
        self.is_in_training_step = False
        #: Whether the last step that opened in each way went on to train.
        self._led_to_training: dict[_Opening | None, bool] = {}
        #: What the last step called, if it was a batch of evaluation without `eval()`.
        self._evaluated: set[Layer] = set()
        self._was_last_updated = True
        self._updates_in_backward = False
        self._has_raised_stop = False
        self._is_ending = False

    @property
    def is_under_way(self) -> bool:
        step = self._recorder.step
        return step is not None and step.finished_at is None

    @property
    def has_trained_unseen(self) -> bool:
        return not self.progress.called and bool(self.progress.backwards or self.progress.updated)

    def begin(self, mode: Mode, is_manual: bool = False) -> OpenStep:
        recorder = self._recorder
        if recorder.step is not None:
            recorder.end_step()
        if recorder.stop_reason is not None and (mode is Mode.TRAIN or not self._has_raised_stop):
            self.stop_if_asked()
        step = recorder.begin_step(mode)
        self.progress.is_manual = is_manual
        if step.plan.health_due or not step.plan.kinds <= _NUMBERS:
            self._variables.take_weights(step)
        return step

    def bring_up_to_date(self) -> None:
        """Make the open step ready to be committed, if it is over."""
        if self._recorder.step is not None and not self._job.is_suspended:
            self.catch_up(self._recorder.step)
        step = self._recorder.step
        if step is not None and step.finished_at is not None:
            self.settle_loss()
            self._signals.store_loss(step)

    def stop_if_asked(self) -> None:
        if (reason := self._recorder.stop_reason) is not None:
            self._has_raised_stop = True
            raise StopTraining(reason)

    # Forward passes

    def forward_begins(self, layer: Layer, may_be_light: bool) -> OpenStep:
        step = self._recorder.step
        has_grad, training = torch.is_grad_enabled(), layer.module.training
        opening = (layer, has_grad, training)
        progress = self.progress
        is_over = progress.is_light and progress.updated and step and step.finished_at
        if is_over and step and may_be_light and opening == progress.opening:
            plan, step = step.plan, self.begin(Mode.TRAIN)
            if step.plan is plan and self._optimizers.sole:  # so all would be decided as before
                progress = self.progress
                progress.opening, progress.called, progress.forwards = opening, {layer}, 1
                progress.awaits_backward = progress.is_training = progress.is_light = True
                return step
            return self._add_forward(step, opening, may_be_light)
        if step is not None and not is_over:
            self.catch_up(step)
            step = self._recorder.step
        if is_over or step is None or not (self._recorder.manual or self._continues(step, opening)):
            self._recorder.end_step()  # how it ended bears on the guess
            step = self.begin(Mode.TRAIN if self._expects_training(opening) else Mode.EVAL)
        return self._add_forward(step, opening, may_be_light)

    def _add_forward(self, step: OpenStep, opening: _Opening, may_be_light: bool) -> OpenStep:
        progress, (layer, has_grad, training) = self.progress, opening
        if progress.opening is None and not progress.backwards:
            progress.opening = opening
        progress.called.add(layer)
        progress.forwards += 1
        progress.awaits_backward = has_grad or progress.awaits_backward
        step.finished_at = None
        if has_grad and (training or self._led_to_training.get(opening)):
            progress.is_training = True
            if step.mode is Mode.EVAL:
                self._file_as_training(step)
            elif progress.forwards == 1 and may_be_light:
                self._decide_if_light(step, opening)
        if progress.forwards == _SUSPICIOUSLY_MANY_PASSES and not self._recorder.manual:
            self._recorder.notice(
                "endless step",
                f"Step {step.global_step} has had {progress.forwards} forward passes and no "
                "update.",
                with_hook="If the loop's steps are not detected, use `with hook.step():`.",
            )
        return step

    def _decide_if_light(self, step: OpenStep, opening: _Opening) -> None:
        progress, plan = self.progress, step.plan
        if plan.health:
            is_usual = self._was_last_updated and self._led_to_training.get(opening)
            is_quiet = plan.kinds <= _NUMBERS and not plan.health_due
            if not (is_usual and is_quiet and self._signals.sees_backward):
                return
        elif not plan.kinds <= _LOSS:
            return
        is_ordinary = self._optimizers.sole is not None and not progress.backwards
        is_followed = self._recorder.settings.may_stop or self._updates_in_backward
        progress.is_light = is_ordinary and not is_followed

    def forward_ends(self) -> None:
        recorder, step = self._recorder, self._recorder.step
        if step is None:
            return
        self._variables.take_late_weights(step)
        if step.mode is not Mode.TRAIN and not self.progress.is_training and not recorder.manual:
            recorder.finish_step()

    def _continues(self, step: OpenStep, opening: _Opening) -> bool:
        progress, fixed = self.progress, self._recorder.fixed_mode
        layer, has_grad, training = opening
        if fixed is not None and fixed is not step.mode:
            return False
        if progress.updated and not progress.is_resumed:
            is_evaluation = not has_grad and not training and not self._others_train(layer)
            return not is_evaluation and self._resume(step)
        if fixed in _NOT_TRAINING:
            return not self._is_another_batch(layer)
        if progress.is_training or fixed is Mode.TRAIN:
            return True
        if self.is_in_training_step:
            return step.mode is Mode.TRAIN
        if progress.backwards:
            # Gradients were taken in evaluation mode: for a saliency map, or to accumulate.
            return not (training and progress.opening == (layer, True, False))
        if self._is_another_batch(layer) or not progress.called:
            return False
        if step.mode is Mode.TRAIN or not self._expects_training(opening):
            return True
        return self._follows_frozen_parts(layer)

    def _follows_frozen_parts(self, layer: Layer) -> bool:
        """Whether a model's earlier parts ran without gradients only to feed this one."""
        progress = self.progress
        if progress.opening is None or not layer.path or layer in progress.called:
            return False
        first, _, training = progress.opening
        return bool(first.path) and (training or self._was_last_updated)

    def _is_another_batch(self, layer: Layer) -> bool:
        """A model runs once for a batch, but a part of it that is not the first may repeat."""
        progress = self.progress
        first = progress.opening[0] if progress.opening else layer
        is_later_part = layer.path and layer is not first and layer.model is first.model
        return layer in progress.called and not is_later_part

    def _resume(self, step: OpenStep) -> bool:
        """After an update: keep the step open if another optimizer's turn may be coming."""
        if not self._optimizers.awaits_more_than(self.progress.updated):
            return False
        self.progress.is_resumed = True
        step.finished_at = None
        self._signals.set_aside()
        self._activations.hold(step)
        return True

    def _expects_training(self, opening: _Opening) -> bool:
        layer, has_grad, training = opening
        if (has_grad and training) or self.is_in_training_step:
            return True
        if not has_grad and len(self._job.models) > 1:
            # A teacher or a generator that runs ahead of the model that is being trained.
            return self._others_train(layer) and layer not in self._evaluated
        return self._led_to_training.get(opening, False)

    def _others_train(self, layer: Layer) -> bool:
        return any(
            model is not layer.model and model.module.training and model.parameters
            for model in self._job.models
        )

    # Backward passes and updates

    def was_updated_by(self, known: KnownOptimizer | None) -> None:
        self.progress.updated.append(known)
        if known is not None:
            self._optimizers.used(known)

    def was_no_update(self, is_training: bool) -> None:
        """The weights were only perturbed; or else the passes were a batch of evaluation."""
        if is_training:
            self.progress.is_training = bool(self.progress.backwards)
        else:
            self.progress.backwards = 0

    def backward_begins(self) -> OpenStep:
        step, is_light = self._recorder.step, self.progress.is_light
        if step is not None and not is_light:
            self.catch_up(step)
            step = self._recorder.step
        if step is None or not (is_light or self._recorder.manual or self._takes_gradients(step)):
            earlier = self.progress
            step = self.begin(Mode.TRAIN)
            if earlier.awaits_backward:  # it came before the last step was known to be over
                self.progress.called = earlier.called
        elif step.mode is Mode.EVAL:
            self._file_as_training(step)
        self.progress.backwards += 1
        self.progress.awaits_backward = False
        step.finished_at = None
        return step

    def _takes_gradients(self, step: OpenStep) -> bool:
        progress = self.progress
        if self._recorder.fixed_mode not in (None, step.mode):
            return False
        if progress.updated and not progress.is_resumed:
            return self._resume(step)
        # After a batch without gradients, these must come from a forward pass that went unseen.
        if progress.is_training or progress.opening is None:
            return True
        _, has_grad, training = progress.opening
        # Unless that batch was reentrant checkpointing's first pass.
        return has_grad or (training and None not in self._led_to_training)

    def update_begins(self, known: KnownOptimizer | None, during: int | None = None) -> OpenStep:
        """`during` is the number of the backward pass that is running, if one is."""
        step, progress = self._recorder.step, self.progress
        self._updates_in_backward |= during is not None
        if step is None:
            return self.begin(Mode.TRAIN)
        if progress.is_manual or (progress.is_light and not progress.updated):
            return step
        held = self._activations.take_held()
        is_same_pass = during is not None and during == progress.updated_during
        is_again = known in progress.updated or (
            progress.is_resumed and self._optimizers.begins_a_round(known)
        )
        if is_again and not (is_same_pass or self._is_ending):
            # Nobody else's turn came, so what followed the last update was a new step.
            signals = self._signals.take_unsettled() if progress.is_resumed else None
            called = progress.called if progress.is_resumed else set()
            progress.is_resumed = False
            step = self.begin(Mode.TRAIN)
            self.progress.called, self.progress.is_training = called, True
            if signals is not None:
                self._signals.restore(signals)
        elif step.mode is Mode.EVAL:
            self._file_as_training(step)
        self._activations.store_held(step, held)
        self._variables.take_late_weights(step)
        self.progress.is_resumed, self.progress.updated_during = False, during
        return step

    def _file_as_training(self, step: OpenStep) -> None:
        if not self.progress.is_manual:
            self._recorder.correct_mode(Mode.TRAIN)
            self._variables.take_weights(step)

    # Whoever begins or ends a step, these follow.

    def step_began(self, step: OpenStep) -> None:
        self._signals.reset()
        self._activations.reset()
        self._variables.step_began()
        self.progress = Progress()

    def step_ending(self, step: OpenStep) -> None:
        progress = self.progress
        if progress.is_light and progress.updated and not progress.is_manual:
            progress.is_light = False
            self._optimizers.step_ended()
            if step.plan.kinds and not self._signals.has_stored_loss:
                self._signals.store_loss(step)
                self._signals.explain_missing_loss(step, was_updated=True)
            if self._job.observers.calls["step_ending"]:
                self._job.observers.tell("step_ending", step)
            return
        progress.is_light, self._is_ending = False, True
        try:
            self.catch_up(step)
        finally:
            self._is_ending = False
        if progress.is_resumed:
            self._activations.store_held(step, self._activations.take_held())
        was_updated = bool(progress.updated)
        is_new_way = not self._led_to_training.get(progress.opening)
        if was_updated and is_new_way and self._led_to_training:
            self._recorder.look_closely(1)  # as when `train()` is forgotten after an evaluation
        self._led_to_training[progress.opening] = self._was_last_updated = was_updated
        self._optimizers.note_turns(progress.updated)
        was_in_training_mode = progress.opening is not None and progress.opening[2]
        self._evaluated = progress.called if was_in_training_mode and not was_updated else set()
        if was_updated:
            self._optimizers.step_ended()
        elif progress.opening and not progress.is_training and not progress.is_manual:
            self._recorder.correct_mode(Mode.EVAL)
        self.settle_loss()
        self._signals.store_loss(step)
        self._signals.explain_missing_loss(step, was_updated)
        self.on_ending(step, progress.called)
        self._job.observers.tell("passes_over", step)
        self._job.observers.tell("step_ending", step)
