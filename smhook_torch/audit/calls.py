"""Keeps a step's first call of each model, and has it audited once its own graph is freed."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from smhook.adapter import Array, OpenStep, live_instances, users_line
from smhook.adapter.audit import Audit
from smhook_torch import _private
from smhook_torch.audit.rerun import KeptCall, as_array, rerun
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.tensors.graph import nodes_behind, operation
from smhook_torch.tensors.nested import map_tensors
from smhook_torch.tensors.shards import PLAIN

_MOST_CALLS, _NODES_NEAR_THE_LOSS = 8, 100


class AuditedCalls(Observer):
    def __init__(self, job: Job, audit: Audit) -> None:
        self._job, self._audit = job, audit
        #: By the module's id. None once it has been audited.
        self._calls: dict[int, KeptCall | None] = {}
        self._targets: list[Array] = []

    def forward_began(self, call: Call) -> None:
        step, module = self._job.recorder.step, call.module
        learning = next((x for x in module.parameters() if x.requires_grad), None)
        is_wanted = id(module) not in self._calls and len(self._calls) < _MOST_CALLS
        if not (step and is_wanted and torch.is_grad_enabled() and self._audit.is_due(step)):
            return
        if learning is not None:
            kind = learning.device.type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            inputs = map_tensors(lambda x: x.detach().clone(), (call.args, call.kwargs))
            self._calls[id(module)] = KeptCall(call.model, module, inputs, autocast, users_line())

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        if any(self._calls.values()):
            near = itertools.islice(nodes_behind(roots), _NODES_NEAR_THE_LOSS)
            self._targets = [x for x in map(_target_of, near) if x is not None]

    def backward_ended(self) -> None:
        step, calls = self._job.recorder.step, list(filter(None, self._calls.values()))
        if step is None or not calls:
            return
        self._calls, targets, self._targets = dict.fromkeys(self._calls), self._targets, []
        loaders = live_instances(_private.LoaderIterator)
        sizes = {getattr(_private.index_sampler(x), "batch_size", None) or 0 for x in loaders}
        with self._job.suspended():
            for call in calls:
                is_part = sum(each.model is call.model for each in calls) > 1
                self._audit.run(step, functools.partial(rerun, call, targets, sizes), is_part)

    def step_ending(self, step: OpenStep) -> None:
        self._calls, self._targets = {}, []


def _target_of(node: Any) -> Array | None:
    """That of a loss, or the labels that one written by hand picks."""
    target = _private.saved(node, "index" if operation(node) == "Gather" else "target")
    if type(target) not in PLAIN:
        return None
    ignored = _private.saved(node, "ignore_index")
    is_a_token = ignored is not None and 0 <= ignored < 2**62
    return as_array(target.masked_fill(target == ignored, -1) if is_a_token else target)
