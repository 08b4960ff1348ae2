"""Following backward passes: whose they are, their loss, and the gradients they leave."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction

from smhook.adapter import Kind
from smhook_torch import _private
from smhook_torch.models.compiler import untraced
from smhook_torch.models.taps import is_not_a_real_pass
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.criteria import Criteria
from smhook_torch.steps.job import Job
from smhook_torch.steps.signals import LossOrigin, as_number
from smhook_torch.steps.unseen import UnseenUpdates
from smhook_torch.tensors import devices, shards

#: A scaler, a loss, and what the scaler made of it.
Scaled = tuple[GradScaler, Any, Any]

_node = operator.attrgetter("grad_fn")


class Backward:
    def __init__(self, job: Job, steps: Steps, criteria: Criteria, unseen: UnseenUpdates) -> None:
        self._job, self._recorder, self._steps = job, job.recorder, steps
        self._variables, self._signals = job.variables, job.signals
        self._criteria = criteria
        self._unseen = unseen
        self.scaled: Scaled | None = None
        #: The running pass's loss and its scale, on their way from an accelerator.
        self._coming: list[devices.Transfer] = []
        self._is_unmeasured = False
        self.before_change = untraced(job.recorder.guard("measuring gradients", self._measure))
        self.before_rescale = untraced(job.recorder.guard("following a scaler", self._find_skip))
        self.before = job.recorder.guard("following a backward pass", self._before)
        self._follow_end = job.recorder.guard("following a backward pass", self._after)

    def _before(self, tensors: Any, gradients: Any) -> Callable[[], object] | None:
        """Returns what to call after the pass, if anything."""
        job, progress, step = self._job, self._steps.progress, self._recorder.step
        if progress.updated or self.scaled is not None:
            progress.is_light = False
        is_number = type(tensors) is Tensor and gradients is None and not tensors.ndim
        if not (step and progress.is_light and is_number):
            return self._follow(tensors, gradients)
        # The short way, for a step of which no tensor is wanted.
        if (has_health := step.plan.health) or step.plan.kinds:
            if job.is_suspended or is_not_a_real_pass() or not self._is_ours([tensors]):
                return None
            if devices.is_on_host(tensors):
                self._signals.add_backpropagated(tensors.item(), tensors.dtype)
            elif has_health:
                self._coming = [devices.Transfer(tensors)]
            else:
                self._signals.add_loss(LossOrigin.BACKWARD, tensors)
            job.observers.tell("backward_began", [tensors])
        progress.backwards, progress.awaits_backward = progress.backwards + 1, False
        end_mark = job.marks.backward_begins() if job.marks.on else None
        return self._follow_end if has_health else end_mark

    def _follow(self, tensors: Any, gradients: Any) -> Callable[[], object] | None:
        job = self._job
        if job.is_suspended or is_not_a_real_pass():
            return None
        roots = [tensors] if isinstance(tensors, Tensor) else _tensors_among(tensors)
        scaled, self.scaled, self._coming = self.scaled, None, []
        if not self._is_ours(roots):
            return None
        plan = self._steps.backward_begins().plan
        if scaled is not None:
            self._signals.scaled_by(as_number(_private.scale(scaled[0])), scaled[0])
            self._unseen.watch_scaler(scaled[0])
        # A resumed step's pass may turn out to be the next step's.
        wants_loss = plan.health or Kind.LOSS in plan.kinds or self._steps.progress.is_resumed
        needs_loss = wants_loss or self._criteria.is_learning
        if needs_loss and (loss := self._loss(roots, gradients, scaled)) is not None:
            if not (plan.health and self._steps.progress.is_light):
                self._criteria.backward_begins(loss)
            if plan.health and not devices.is_on_host(loss):
                numbers = (shards.local(loss), self._signals.loss_scale)
                self._coming = [devices.Transfer(x) for x in numbers if isinstance(x, Tensor)]
            elif wants_loss:
                self._signals.add_loss(LossOrigin.BACKWARD, loss)
        job.observers.tell("backward_began", roots)
        end_mark = job.marks.backward_begins()
        is_followed = plan.health or not job.optimizers or job.observers.calls["backward_ended"]
        return self._follow_end if is_followed else end_mark

    def _after(self) -> None:
        job, step = self._job, self._recorder.step
        coming, self._coming = self._coming, []
        if job.marks.on:
            job.marks.backward_ends()
        if step is None:
            return
        signals = self._signals
        if coming:
            # This waits for the forward pass alone, while the device has the backward pass to do.
            numbers: list[Any] = [each.wait().tolist() for each in coming]
            signals.add_backpropagated(numbers[0], coming[0].host.dtype)
            signals.loss_scale = numbers[1] if numbers[1:] else signals.loss_scale
        if step.plan.health:
            signals.norms = None
            self._is_unmeasured = bool(job.optimizers) and not signals.meter.pass_may_be_last()
            if not self._is_unmeasured and self._steps.progress.backwards:
                signals.measure_gradients(self._variables.parameters, signals.loss_scale)
        if not job.optimizers and self._signals.scaler is None:
            self._unseen.backward_ended(step)
        job.observers.tell("backward_ended")
        signals.targets.clear()

    def _measure(self) -> None:
        """Called as the loop unscales or clips, for an update that comes unusually early."""
        progress = self._steps.progress
        if self._is_unmeasured and progress.backwards and self._signals.norms is None:
            self._signals.measure_gradients(self._variables.parameters, self._signals.loss_scale)
        self._is_unmeasured = False

    def _find_skip(self) -> None:
        """Now, while the loop has changed nothing that a replay of the step needs."""
        if self._recorder.step is not None and not self._job.is_suspended:
            self._unseen.catch_up(self._recorder.step)

    def _is_ours(self, roots: Sequence[Tensor]) -> bool:
        """Whether the graph leads to a registered parameter: other models train here too."""
        identities = self._variables.identities
        is_opaque = self._variables.are_sharded
        if is_opaque and self._steps.progress.is_training:
            return True  # the graph holds gathered stand-ins for the parameters
        nodes: list[Any] = list(filter(None, map(_node, roots)))
        seen = set(nodes)
        for node in nodes:
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    if hasattr(type(child), "variable") and id(child.variable) in identities:
                        return True
                    seen.add(child)
                    nodes.append(child)
        progress = self._steps.progress
        if self._recorder.step is None or not progress.called or progress.updated:
            return False
        # Reentrant checkpointing hides its parameters inside a node.
        is_opaque |= any(isinstance(node, BackwardCFunction) for node in seen)
        # A gradient cache gives a detached loss, whose hook makes the real pass.
        leaves = [*roots, *(node.variable for node in seen if hasattr(node, "variable"))]
        is_opaque |= any(x.is_leaf and not x.dim() and _private.backward_hooks(x) for x in leaves)
        self._variables.refresh()
        return is_opaque or (self._variables.identities != identities and self._is_ours(roots))

    def _loss(
        self, roots: Sequence[Tensor], gradients: Any, scaled: Scaled | None
    ) -> Tensor | None:
        scale = self._signals.loss_scale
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


def _tensors_among(values: Any) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)] if isinstance(values, Sequence) else []
