"""Following backward passes and updates."""

import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from smhook.adapter import Kind, OpenStep
from smhook_torch.hand_updates import Fingerprint
from smhook_torch.observer import Job
from smhook_torch.optimizers import Known, Optimizers
from smhook_torch.patches import Arguments
from smhook_torch.signals import Signals, Source, as_number
from smhook_torch.steps import Steps
from smhook_torch.taps import is_capturing_a_graph, is_not_a_real_pass
from smhook_torch.variables import Variables

_Accumulator: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


class Training:
    """The follower of `patches`."""

    def __init__(
        self, job: Job, steps: Steps, variables: Variables, optimizers: Optimizers, signals: Signals
    ) -> None:
        self._job = job
        self._recorder = recorder = job.recorder
        self._steps = steps
        self._variables = variables
        self._optimizers = optimizers
        self._signals = signals
        self.scaled: tuple[GradScaler, Any, Any] | None = None
        #: The scaler's records for the iteration under way, and the optimizers dealt with.
        self._scaler_states: Mapping[int, Any] | None = None
        self._dealt_with: set[int] = set()
        #: The parameters as they were, kept only while no optimizer has been seen.
        self._fingerprint: tuple[OpenStep, Fingerprint] | None = None
        self._is_updated_by_hand = False
        #: The optimizer whose `step` is running, how deep, and whether its update has begun.
        self._stepping: tuple[Optimizer, Known] | None = None
        self._depth = 0
        self._has_begun = False
        guard = recorder.guard
        self._follow_backward = guard("following a backward pass", self._before_backward)
        self.after_backward = guard("following a backward pass", self._after_backward)
        self._follow_step = guard("following an update", self._before_step)
        self.after_step = guard("following an update", self._after_step)
        self._after_closure = guard("following an update", self._begin_update)

    # Backward passes

    def before_backward(self, tensors: Any, gradients: Any) -> bool | None:
        progress = self._steps.progress
        if progress.is_idle and self.scaled is None and not progress.updated:
            progress.backwards += 1
            progress.awaits_backward = False
            return False
        progress.is_idle = False
        return self._follow_backward(tensors, gradients)

    def _before_backward(self, tensors: Any, gradients: Any) -> bool:
        job = self._job
        if job.is_suspended or is_not_a_real_pass():
            return False
        roots = [tensors] if isinstance(tensors, Tensor) else _tensors_among(tensors)
        scaled, self.scaled = self.scaled, None
        if not self._is_ours(roots):
            return False
        step = self._steps.backward_begins()
        wants_loss = (
            step.plan.health or Kind.LOSS in step.plan.kinds or self._steps.progress.is_resumed
        )
        if scaled is not None or job.scaler is not None:
            self._follow_scaler(scaled)
        observed = job.calls["backward_began"]
        if wants_loss or observed:
            loss = self._loss(roots, gradients, scaled)
            if loss is not None and wants_loss:
                self._signals.add_loss(Source.BACKWARD, loss)
            if observed:
                job.tell("backward_began", None if loss is None else loss.detach(), roots)
        return bool(step.plan.health or not job.optimizers or job.calls["backward_ended"])

    def _is_ours(self, roots: Sequence[Tensor]) -> bool:
        """Whether the graph leads to a registered parameter: other models train here too."""
        identities = self._variables.identities
        pending = deque(root.grad_fn for root in roots if root.grad_fn is not None)
        seen = set(pending)
        is_opaque = self._variables.are_sharded
        if is_opaque and self._steps.progress.is_training:
            return True  # the graph holds gathered stand-ins for the parameters
        while pending:
            node = pending.popleft()
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    if type(child) is _Accumulator and id(child.variable) in identities:
                        return True
                    seen.add(child)
                    pending.append(child)
        progress = self._steps.progress
        if self._recorder.step is None or not progress.called or progress.updated:
            return False
        # Reentrant checkpointing hides its parameters inside a node.
        is_opaque |= any(isinstance(node, BackwardCFunction) for node in seen)
        self._variables.refresh()
        return is_opaque or (self._variables.identities != identities and self._is_ours(roots))

    def _follow_scaler(self, scaled: tuple[GradScaler, Any, Any] | None) -> None:
        job = self._job
        if scaled is not None:
            job.scaler = scaled[0]
            job.loss_scale = as_number(scaled[0]._scale)
        if job.scaler is not None and job.scaler._per_optimizer_states is not self._scaler_states:
            self._scaler_states, self._dealt_with = job.scaler._per_optimizer_states, set()

    def _loss(
        self, roots: Sequence[Tensor], gradients: Any, scaled: tuple[GradScaler, Any, Any] | None
    ) -> Tensor | None:
        scale = self._job.loss_scale
        if len(roots) == 1 and gradients is None and roots[0].dim() == 0:
            if scale is None:
                return roots[0]
            if scaled is not None and roots[0] is scaled[2]:
                return scaled[1]  # type: ignore[no-any-return]
        if not roots or any(root.numel() != 1 or root.is_complex() for root in roots):
            return None
        weights = list(gradients) if isinstance(gradients, Sequence) else [gradients] * len(roots)
        terms = [
            root.detach().reshape(()) * (1 if weight is None else weight.detach().reshape(()))
            for root, weight in zip(roots, weights, strict=False)
        ]
        total = functools.reduce(lambda x, y: x + y.to(x.device), terms)
        return total if scale is None else total / scale

    def _after_backward(self) -> None:
        job, step = self._job, self._recorder.step
        if step is None:
            return
        variables = self._variables
        if step.plan.health:
            self._signals.measure_gradients(variables.parameters, job.loss_scale)
        if not self._job.optimizers and job.scaler is None:
            # No optimizer may ever come, and the loop may clear the gradients unseen.
            self._fingerprint = step, Fingerprint(variables.parameters, after_backward=True)
            if Kind.GRADIENT in step.plan.kinds:
                reached = [x for x in variables.parameters if x.tensor.grad is not None]
                variables.take_gradients(step, reached)
            if Kind.UPDATE in step.plan.kinds and (
                self._is_updated_by_hand or all(x.tensor.is_cpu for x in variables.parameters)
            ):
                variables.remember(step, variables.parameters)
        if job.calls["backward_ended"]:
            job.tell("backward_ended")

    # Updates by an optimizer

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        progress, known = self._steps.progress, self._optimizers.sole
        if (
            progress.is_idle
            and known is not None
            and known.optimizer() is optimizer
            and not (progress.updated or kwargs or len(args) > 1)
        ):
            progress.updated.append(known)
            self._stepping, self._depth, self._has_begun = (optimizer, known), 0, True
            return None
        progress.is_idle = False
        return self._follow_step(optimizer, args, kwargs)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._stepping is not None:
            self._depth += 1  # a call of super().step(), or of an optimizer inside this one
            return None
        if self._job.is_suspended or is_capturing_a_graph():
            return None
        known = self._optimizers.know(optimizer)
        if known is None and self._steps.progress.backwards and not self._is_updated_by_hand:
            known = self._optimizers.adopt(optimizer)
        if known is None:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._stepping, self._depth, self._has_begun = (optimizer, known), 0, False
        if not callable(closure):
            self._begin_update()
            return None
        wrapped = self._wrap(closure)
        if len(args) > 1:
            return (args[0], wrapped, *args[2:]), kwargs
        return args, kwargs | {"closure": wrapped}

    def _wrap(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The step is the closure's first call. A line search's further calls are left out."""
        stepping = self._stepping

        @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._has_begun:
                with self._job.suspended():
                    return closure(*args, **kwargs)
            self._stepping = None  # as if `step` had not been called yet, in case this raises
            loss = closure(*args, **kwargs)
            self._stepping, self._has_begun = stepping, False
            torch.compiler.disable(self._after_closure)()
            return loss

        return wrapped  # type: ignore[no-any-return]

    def _begin_update(self) -> None:
        stepping, self._stepping = self._stepping, None  # stays None if StopTraining is raised
        if stepping is None:
            return
        optimizer, known = stepping
        job, variables = self._job, self._variables
        self._fingerprint = None
        self._dealt_with.add(id(optimizer))
        step = self._steps.update_begins(known)
        kinds = step.plan.kinds
        # A fused optimizer is given the scaler's verdict and scale, and applies them itself.
        overflow, scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
        is_skipped = overflow is not None and bool(overflow)
        if step.plan.health and not self._signals.has_measured():
            unscale = None if scale is None else as_number(scale)
            self._signals.measure_gradients(variables.parameters, unscale)
        self._note_update(step, optimizer, known, is_skipped)
        if is_skipped:
            self._finish()
            return
        if Kind.GRADIENT in kinds:
            owned = self._optimizers.variables_of(known) + self._optimizers.strays_beside(known)
            variables.take_gradients(step, owned, scale)
        if job.calls["before_update"]:
            job.tell("before_update", optimizer)
        if self._recorder.stop_reason is not None:
            self._steps.stop_if_agreed()
        if Kind.UPDATE in kinds:
            variables.remember(step, self._optimizers.variables_of(known))
        self._stepping, self._has_begun = stepping, True

    def _after_step(self, optimizer: Optimizer) -> None:
        if self._depth and self._stepping is not None:
            self._depth -= 1
            return
        if self._stepping is not None and not self._has_begun:
            self._begin_update()  # the optimizer ignored its closure
        stepping, self._stepping, step = self._stepping, None, self._recorder.step
        if stepping is None or step is None:
            return
        if Kind.UPDATE in step.plan.kinds:
            self._variables.take_updates(step)
        if Kind.OPTIMIZER in step.plan.kinds:
            owned = self._optimizers.variables_of(stepping[1])
            self._variables.take_state(step, owned, optimizer.state)
        if self._job.calls["after_update"]:
            self._job.tell("after_update", optimizer)
        self._finish()

    def _note_update(
        self, step: OpenStep, optimizer: Optimizer | None, known: Known | None, is_skipped: bool
    ) -> None:
        progress, signals = self._steps.progress, self._signals
        progress.updated.append(known)
        progress.was_skipped |= is_skipped
        if known is not None:
            self._optimizers.used(known)
        signals.store_loss(step)
        if Kind.SIGNAL in step.plan.kinds:
            signals.count_gradients(step, known and known.identities)
            signals.store_scaling(step, progress.was_skipped)
            if optimizer is not None and known is not None:
                signals.store_learning_rates(step, optimizer.param_groups, known.first_rate or 0)
        if is_skipped:
            if Kind.GRADIENT in step.plan.kinds:
                message = "A step whose update the GradScaler skips has no gradients or updates."
                self._recorder.notice("skipped update", message, quiet=True)
            self._job.tell("update_skipped", optimizer)

    def _finish(self) -> None:
        if not self._recorder.manual:
            self._recorder.finish_step()

    # Updates that cannot be seen as they happen

    def catch_up(self, step: OpenStep) -> None:
        self._stepping = None  # in case the last `step` raised
        if self._scaler_states is not None:
            self._find_skipped_updates()
        elif not self._job.optimizers:
            self._find_hand_update(step)

    def _find_skipped_updates(self) -> None:
        scaler, states = self._job.scaler, self._scaler_states or {}
        is_over = scaler is None or scaler._per_optimizer_states is not states
        if is_over:
            self._scaler_states = None
        for identity, state in list(states.items()):
            if identity in self._dealt_with or not (is_over or state["stage"] is OptState.STEPPED):
                continue
            self._dealt_with.add(identity)
            optimizer = self._optimizers.by_identity(identity)
            known = optimizer and self._optimizers.know(optimizer)
            if optimizer is None or known is not None:
                self._note_update(self._steps.update_begins(known), optimizer, known, True)
                self._finish()

    def _find_hand_update(self, step: OpenStep) -> None:
        if self._fingerprint is None or self._fingerprint[0] is not step:
            return
        fingerprint = self._fingerprint[1]
        is_updated = fingerprint.weights_changed()
        progress = self._steps.progress
        if is_updated or fingerprint.gradients_were_cleared():
            self._fingerprint = None
            if not is_updated and not progress.is_training and progress.called:
                progress.backwards = 0  # it was a batch of evaluation after all
                return
            self._is_updated_by_hand = True
            self._note_update(self._steps.update_begins(None), None, None, False)
            self._variables.take_updates(step)
            self._job.tell("after_update", None)
            self._finish()

    def watch_for_hand_update(self) -> None:
        """After a forward pass, which is all that a loop with torch.autograd.grad shows."""
        step = self._recorder.step
        if self._fingerprint is not None and self._fingerprint[0] is step:
            self._fingerprint[1].accept_weights()  # a pass may write them, as max_norm does
        elif step is not None and torch.is_grad_enabled():
            self._fingerprint = step, Fingerprint(self._variables.parameters, after_backward=False)


def _tensors_among(values: Any) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)] if isinstance(values, Sequence) else []
