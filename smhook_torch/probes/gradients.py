"""What becomes of gradients between a backward pass and its update: clearing, and clipping."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from smhook.adapter import Function, OpenStep, Patch, users_line
from smhook.probes import Probes
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.steps.optimizers import parameters_of

#: Modules that look at gradients and keep nothing of them.
_BYSTANDERS = ("smhook.", "smhook_torch.", clip_grad.__name__)
#: A script that clips to more only wants the norm.
_NO_LIMIT = 1e3


class _Watch:
    """Stands in for every tensor's `grad` until `end`, to see who clears it and who reads it.

    SAM, gradient surgery and attacks clear gradients too, but read them first.
    """

    def __init__(self) -> None:
        self.was_read = self.was_cleared = False
        self.line: str | None = None
        own: Any = Tensor.grad
        saw: Callable[..., None] = untraced(self._saw)

        def get(tensor: Tensor) -> Any:
            if not is_dynamo_compiling():
                saw(sys._getframe(1), False)
            return own.__get__(tensor)

        def put(tensor: Tensor, value: Tensor | None) -> None:
            if value is None and not is_dynamo_compiling():
                saw(sys._getframe(1), True)
            own.__set__(tensor, value)

        Tensor.grad = property(uncompiled(get), uncompiled(put), own.__delete__)  # type: ignore[assignment]

    def end(self) -> None:
        del Tensor.grad

    def _saw(self, caller: FrameType, clears: bool) -> None:
        if clears or caller.f_code.co_name == "zero_grad":
            self.line = self.line if self.was_cleared else users_line()
            self.was_cleared = True
        elif not caller.f_globals.get("__name__", "").startswith(_BYSTANDERS):
            self.was_read = True


class Discards(Observer):
    """Gradients are watched only in a loop that has been seen to clear them before an update."""

    def __init__(self, job: Job, probes: Probes) -> None:
        self._job, self._probes = job, probes
        self._passes = self._cleared = 0
        #: A parameter of each optimizer that the last pass left a gradient, with its version.
        self._witnesses: list[tuple[Tensor, int]] = []
        self._watch: _Watch | None = None
        self._line: str | None = None
        self._is_suspect = self._are_read = False
        #: The passes and those cleared, of the step's worst update.
        self._worst: tuple[int, int] | None = None

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        self._look_back(is_update=False)

    def backward_ended(self) -> None:
        job = self._job
        is_hidden = job.variables.are_sharded or any(x.hides_gradients for x in job.models)
        if is_hidden or job.probed_step() is None:
            return
        self._passes += 1
        if self._are_read:
            return
        groups = map(parameters_of, job.optimizers)
        for group in groups if job.optimizers else [[x.tensor for x in job.variables.parameters]]:
            if (first := next((x for x in group if x.grad is not None), None)) is not None:
                self._witnesses.append((first, _private.version(first.grad)))
        if self._is_suspect and self._witnesses and "grad" not in vars(Tensor):
            self._watch = _Watch()

    def before_update(self, optimizer: Optimizer) -> None:
        self._look_back(is_update=True)
        if self._passes and (self._worst is None or self._cleared > self._worst[1]):
            self._worst = (self._passes, self._cleared)
        self.after_update(None)

    def after_update(self, optimizer: Optimizer | None) -> None:
        self._end_watch()
        self._passes, self._cleared, self._witnesses = 0, 0, []

    update_skipped = after_update

    def step_ending(self, step: OpenStep) -> None:
        self.after_update(None)
        if (worst := self._worst) is not None:
            self._worst = None
            self._probes.discards(step, *worst, self._line, self._are_read)

    def detach(self) -> None:
        self._end_watch()

    def _end_watch(self) -> _Watch | None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.end()
        return watch

    def _look_back(self, is_update: bool) -> None:
        """At what the loop has done since the last pass."""
        watch, witnesses, self._witnesses = self._end_watch(), self._witnesses, []
        left = [(x.grad, version) for x, version in witnesses if x.grad is not None]
        if not witnesses or any(_private.version(x) == version for x, version in left):
            return
        if left and is_update and not (watch and watch.was_cleared and not watch.was_read):
            return  # they were clipped or unscaled
        if watch is None:
            self._is_suspect, self._are_read = True, self._has_backward_hooks()
        else:
            self._are_read, self._line = watch.was_read, watch.line or self._line
        if watch is None or watch.was_cleared:
            self._cleared = self._passes

    def _has_backward_hooks(self) -> bool:
        """K-FAC and its like take what they need of a pass as it runs."""
        modules = [layer.module for model in self._job.models for layer in model.layers.values()]
        parameters = [each.tensor for each in self._job.variables.parameters]
        return any(map(_private.backward_hooks, [*modules, *parameters]))


class Clipping(Observer):
    def __init__(self, job: Job, probes: Probes) -> None:
        self._job, self._probes = job, probes
        self._patch = Patch(clip_grad, _private.CLIP, self._wrap)
        self._hear = untraced(job.recorder.guard("following clipping", self._clipped))
        self._line: str | None = None
        self._was_called = self._is_waiting = False
        #: None until the step has had an update.
        self._is_used: bool | None = None

    def forward_began(self, call: Call | None) -> None:
        if not self._patch.is_on and _private.clip and self._job.probed_step() is not None:
            self._patch.apply()

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        self.forward_began(None)
        self._is_waiting = False

    def before_update(self, optimizer: Optimizer) -> None:
        self._is_used, self._is_waiting = self._is_used or self._is_waiting, False

    def step_ending(self, step: OpenStep) -> None:
        if self._was_called and self._is_used is not None:
            self._probes.clipping(step, self._is_used, self._line)
        self._was_called, self._is_waiting, self._is_used = False, False, None
        self.detach()

    def detach(self) -> None:
        if self._patch.is_on:
            self._patch.undo()

    def _wrap(self, original: Function, patch: Patch) -> Function:
        def clip(parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and patch.is_on:
                self._hear(parameters, max_norm)
            return original(parameters, max_norm, *args, **kwargs)

        return uncompiled(clip)

    def _clipped(self, parameters: Any, limit: Any) -> None:
        if self._job.is_suspended or not isinstance(parameters, list):
            return
        is_ours = not (
            parameters and self._job.variables.identities.isdisjoint(map(id, parameters))
        )
        self._is_waiting |= any(each.grad is not None for each in parameters)
        if is_ours and isinstance(limit, int | float) and limit < _NO_LIMIT:
            self._was_called, self._line = True, self._line or users_line()
