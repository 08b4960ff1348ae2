"""Following the optimizers' updates."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import Kind, OpenStep, Stopping
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced
from smhook_torch.models.model import Variable
from smhook_torch.models.taps import is_capturing_a_graph
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.job import Job
from smhook_torch.steps.optimizers import KnownOptimizer
from smhook_torch.steps.signals import as_number
from smhook_torch.tensors import devices

_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_Arguments = tuple[_Args, _Kwargs]


class Updates:
    def __init__(self, job: Job, steps: Steps, stopping: Stopping) -> None:
        self._job, self._steps, self._signals = job, steps, job.signals
        self._variables, self._optimizers = job.variables, job.known_optimizers
        self._recorder = recorder = job.recorder
        self._agree_to_stop = recorder.guard("agreeing to stop", stopping.agree)
        #: The ids of the optimizers whose `step` was called since this was last cleared.
        self.stepped: set[int] = set()
        #: The optimizer whose `step` is running, how deep, and whether its update has begun.
        self._stepping: tuple[Optimizer, KnownOptimizer] | None = None
        self._depth = 0
        self._has_begun = False
        self.before = recorder.guard("following an update", self._before)
        self.after: Callable[[Optimizer], None] = recorder.guard("following an update", self._after)
        self._after_closure = untraced(recorder.guard("following an update", self._begin_update))

    def _before(self, optimizer: Optimizer, args: _Args, kwargs: _Kwargs) -> _Arguments | None:
        """Returns new arguments for `step`, if any."""
        if self._stepping is not None:
            self._depth += 1  # a call of super().step(), or of an optimizer inside this one
            return None
        if self._job.is_suspended or is_capturing_a_graph():
            return None
        if self._steps.progress.is_light and self._begin_lightly(optimizer, kwargs or args[1:]):
            return None
        known = self._optimizers.know(optimizer)
        if known is None and self._steps.progress.backwards:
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

    def _begin_lightly(self, optimizer: Optimizer, arguments: object) -> bool:
        """The short way, for the only update of a step of which no tensor is wanted."""
        job, progress, step = self._job, self._steps.progress, self._recorder.step
        known = self._optimizers.sole
        if not (step and known and known.optimizer() is optimizer) or arguments or progress.updated:
            progress.is_light = False
            return False
        if known.number or self._recorder.stop_reason is not None:
            return False
        if step.plan.health:
            if not self._signals.store_usual(step, known.identities, optimizer.param_groups):
                return False
            job.observers.tell("before_update", optimizer)
        progress.updated.append(known)
        self._stepping, self._depth, self._has_begun = (optimizer, known), 0, True
        if job.marks.on:
            job.marks.update_begins()
        return True

    def _wrap(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The step is the closure's first call. A line search's further calls are left out."""
        stepping = self._stepping

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._has_begun:
                with self._job.suspended():
                    return closure(*args, **kwargs)
            self._stepping = None  # as if `step` had not been called yet, in case this raises
            loss = closure(*args, **kwargs)
            self._stepping, self._has_begun = stepping, False
            self._after_closure()
            return loss

        return uncompiled(wrapped)

    def _begin_update(self) -> None:
        stepping, self._stepping = self._stepping, None  # stays None if StopTraining is raised
        if stepping is None:
            return
        optimizer, known = stepping
        job, variables = self._job, self._variables
        self.stepped.add(id(optimizer))
        backward_pass = _private.backward_pass()
        in_backward = backward_pass != -1
        step = self._steps.update_begins(known, backward_pass if in_backward else None)
        kinds = step.plan.kinds
        owned: list[Variable] = []
        if in_backward:  # the other gradients are still to come, or cleared already
            owned = [x for x in self._optimizers.variables_of(known) if x.tensor.grad is not None]
        elif Kind.GRADIENT in kinds or Kind.UPDATE in kinds:
            owned = self._optimizers.variables_of(known)
        # A fused optimizer is given the scaler's verdict and scale, and applies them itself.
        overflow, scale = vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")
        # An accelerator's verdict is stored unread, unless this step's tensors depend on it.
        is_unread = isinstance(overflow, Tensor) and not devices.is_on_host(overflow)
        is_unread = is_unread and not owned and known is self._optimizers.sole
        is_skipped = overflow is not None and not is_unread and bool(overflow)
        signals = self._signals
        if step.plan.health and (in_backward or signals.norms is None):
            unscale = scale if scale is None or signals.loss_scale is None else signals.loss_scale
            signals.measure_gradients(owned if in_backward else variables.parameters, unscale)
        signals.meter.update_came()
        self._note(step, known, is_skipped, overflow if is_unread else None)
        if is_skipped:
            self._finish()
            return
        if Kind.GRADIENT in kinds:
            strays = [] if in_backward else self._optimizers.strays_beside(known)
            variables.take_gradients(step, owned + strays, scale)
        job.observers.tell("before_update", optimizer)
        self._stop_if_asked()
        if Kind.UPDATE in kinds:
            variables.remember(step, owned)
        self._stepping, self._has_begun = stepping, True
        job.marks.update_begins()

    def _after(self, optimizer: Optimizer) -> None:
        if self._depth and self._stepping is not None:
            self._depth -= 1
            return
        if self._stepping is not None and not self._has_begun:
            self._begin_update()  # the optimizer ignored its closure
        stepping, self._stepping, step = self._stepping, None, self._recorder.step
        if stepping is None:
            return
        if step is not None:  # an incident can end it early
            kinds = step.plan.kinds
            if kinds and not step.plan.health:  # the short way has left it
                self._signals.store_loss(step)
            if Kind.UPDATE in kinds:
                self._variables.take_updates(step)
            if Kind.OPTIMIZER in kinds:
                owned = self._optimizers.variables_of(stepping[1])
                self._variables.take_state(step, owned, optimizer.state)
            self._job.observers.tell("after_update", optimizer)
        if self._job.marks.on:
            self._job.marks.phase_ends()
        if not self._recorder.manual:
            self._recorder.finish_step()

    def note_unseen(self, known: KnownOptimizer | None, is_skipped: bool) -> None:
        """An update, or a skipped one, that is already over."""
        step = self._steps.update_begins(known)
        self._signals.meter.passes = 0
        self._note(step, known, is_skipped)
        if not is_skipped:
            self._variables.take_updates(step)
            self._job.observers.tell("after_update", None)
        self._finish()

    def begin_hidden(self, known: KnownOptimizer, shows_updates: bool) -> None:
        """An engine is about to update the model from gradients that only it can see."""
        self._steps.progress.is_light = False
        step = self._steps.update_begins(known)
        self._note(step, known, is_skipped=False)
        self._stop_if_asked()
        if shows_updates and Kind.UPDATE in step.plan.kinds:
            self._variables.remember(step, self._optimizers.variables_of(known))
        self._job.marks.update_begins()

    def end_hidden(self, optimizer: Optimizer, gradient_norm: Any, is_skipped: bool) -> None:
        self._job.marks.phase_ends()
        if (step := self._recorder.step) is not None:
            self._signals.store_scaling(step, is_skipped)
            if gradient_norm is not None:
                self._signals.add_gradient_norm(step, as_number(gradient_norm))
            if not is_skipped:
                self._variables.take_updates(step)
            self._job.observers.tell("update_skipped" if is_skipped else "after_update", optimizer)
        self._finish()

    def forget_call(self) -> None:
        """The loop has moved on, so a `step` that has not returned must have raised."""
        self._stepping = None

    def _note(
        self, step: OpenStep, known: KnownOptimizer | None, is_skipped: bool, unread: Any = None
    ) -> None:
        signals, optimizer = self._signals, known.optimizer() if known else None
        self._steps.was_updated_by(known)
        signals.store_loss(step)
        signals.count_gradients(step, known.identities if known else None)
        if Kind.SIGNAL in step.plan.kinds:
            signals.store_scaling(step, is_skipped if unread is None else unread)
            if optimizer is not None and known is not None:
                signals.store_learning_rates(step, optimizer.param_groups, known.number or 0)
        if is_skipped:
            if Kind.GRADIENT in step.plan.kinds:
                message = "A step whose update the GradScaler skips has no gradients or updates."
                self._recorder.notice("skipped update", message, quiet=True)
            self._job.observers.tell("update_skipped", optimizer)

    def _stop_if_asked(self) -> None:
        if self._recorder.settings.may_stop:
            self._agree_to_stop()  # here, since every rank has its gradients, and intact weights
        self._steps.stop_if_asked()

    def _finish(self) -> None:
        if not self._recorder.manual:
            self._recorder.finish_step()
