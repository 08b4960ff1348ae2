"""Follows all modules through a training's first steps, for what no single pass shows."""

import random
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from smhook.adapter import Function, Mode, OpenStep, Patch, users_line
from smhook.probes import Motion
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced
from smhook_torch.models.taps import is_not_a_real_pass
from smhook_torch.probes.objective import Objective
from smhook_torch.probes.passes import Passes, matrix_of
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.steps.optimizers import parameters_of
from smhook_torch.tensors.graph import leaves_behind, nodes_behind
from smhook_torch.tensors.nested import tensors_in

_STEPS = 8
_MOST_CALLS = 300_000  # a job may turn to inference for good


class Survey(Observer):
    """It disconnects itself when it is done. Compiled models are left alone."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.passes = Passes()
        #: Why the loss need not fall, if the passes show a reason.
        self.motion: Motion | None = None
        #: The ids of parameters that only make a result which the script takes no interest in.
        self.spare: set[int] = set()
        #: The ids of the modules that ran.
        self.called: set[int] = set()
        #: Norm layers of no registered model that ran in training mode with no graph, and where.
        self.other_norms: dict[Any, str | None] = {}
        #: Whether random numbers were always drawn between the last layer and the backward pass.
        self.draws_from_outputs = False
        #: Each is told of every call of a layer with weights: its first input and output.
        self.listeners: list[Callable[[nn.Module, Tensor, Tensor], None]] = []
        # A global forward hook would do, but it makes each compiled model warn the user.
        self._patch = Patch(nn.Module, _private.PLAIN_CALL, self._wrap_call)
        self._watcher = untraced(job.recorder.guard("following a module's call", self._saw))
        self._calls = self._backwards = self._draws = 0
        self._may_have_targets = self._is_over = False
        self._generators: tuple[torch.device, object] | None = None
        #: The nodes of the latest results of each module that returns several.
        self._results: dict[int, list[Any]] = {}
        #: Each layer's parent, by id; and the child that ran last, of each that has not returned.
        self._parents: dict[int, nn.Module] = {}
        self._last_children: dict[int, nn.Module] = {}

    def forward_began(self, call: Call) -> None:
        if call.compiled:
            self.detach()
        elif torch.is_grad_enabled() and not self._is_over:
            self._patch.apply()
            if id(call.model.module) not in self._parents:
                modules = list(call.model.module.modules())
                self._parents |= {id(x): parent for parent in modules for x in parent.children()}
                self._parents[id(modules[0])] = modules[0]

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        if not self._calls:
            return
        reached = set(nodes_behind(roots))
        self.passes.backpropagated(reached)
        self._may_have_targets |= not Objective(roots).is_of_labels_alone
        self._backwards += 1
        if self._generators is not None:
            self._draws += self._generators[1] != _random_state(self._generators[0])
        self.draws_from_outputs = self._draws == self._backwards
        for nodes in self._results.values():
            if not reached.isdisjoint(nodes):
                self.spare.update(map(id, leaves_behind(nodes, up_to=reached)))
        self._results.clear()

    def backward_ended(self) -> None:
        """The results of a module whose `forward` was called directly are out of sight.

        What its last layer made is taken to be one of them.
        """
        for last in self._last_children.values():
            if not _has_gradients(last) and _has_gradients(self._parents[id(last)]):
                self.spare.update(map(id, last.parameters()))
        self._last_children.clear()

    def step_ending(self, step: OpenStep) -> None:
        is_training = step.mode is Mode.TRAIN
        self.passes.settle(not is_training and self._job.signals.loss is not None, is_training)
        self._results.clear()
        if self.passes.step >= _STEPS or self._is_over:
            self._is_over = True
            self.detach()
            optimized = {id(x) for each in self._job.optimizers for x in parameters_of(each)}
            self.motion = self.passes.conclude(self._may_have_targets, optimized)

    def detach(self) -> None:
        self._patch.undo()
        self._job.observers.remove([self])
        for each in (self._results, self._parents, self._last_children):
            each.clear()

    def _wrap_call(self, original: Function, patch: Patch) -> Function:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            result = original(module, *args, **kwargs)
            if not is_dynamo_compiling() and patch.is_on:
                self._watcher(module, (*args, *kwargs.values()), result)
            return result

        return uncompiled(call)

    def _saw(self, module: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
        job = self._job
        if job.thread != get_ident() or job.is_suspended or is_not_a_real_pass():
            return
        self._calls += 1
        if self._calls >= _MOST_CALLS:
            self._is_over = True
            self._patch.undo()
        if (parent := self._parents.get(id(module))) is not None:
            self.called.add(id(module))
            self._last_children[id(parent)] = module
            self._last_children.pop(id(module), None)
        # Inside an autograd.Function, as under a reentrant checkpoint, the graph comes later.
        if not (_private.is_outside_functions() or torch.is_inference_mode_enabled()):
            return
        results = list(tensors_in(result).values())
        nodes = [each.grad_fn for each in results if each.grad_fn is not None]
        is_other = parent is None and isinstance(module, _private.Norm) and not nodes
        if is_other and module.training and module not in self.other_norms:
            self.other_norms[module] = users_line()
        if len(nodes) > 1:
            self._results[id(module)] = nodes
        if results and (matrix := matrix_of(module)) is not None:
            device = results[0].device
            self._generators = (device, _random_state(device)) if nodes else None
            for given in list(tensors_in(arguments).values())[:1]:
                self.passes.add(module, matrix, given, results[0])
                for listener in self.listeners:
                    listener(module, given, results[0])


def _has_gradients(module: nn.Module) -> bool:
    return any(each.grad is not None for each in module.parameters())


def _random_state(device: torch.device) -> object:
    states = [torch.default_generator.get_state()]
    if device.type not in ("cpu", "meta"):
        states.append(torch.get_device_module(device).get_rng_state(device))
    of_numpy: Any = np.random.get_state(legacy=False)
    position = of_numpy["state"].get("pos")
    return [each.numpy().tobytes() for each in states], position, random.getstate()[1][-1]
