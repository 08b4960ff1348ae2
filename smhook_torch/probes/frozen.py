"""Norm layers that go on gathering statistics in a part of a model that does not learn."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from smhook.adapter import OpenStep, users_line
from smhook.probes import Probes, sample_matrix
from smhook_torch import _private
from smhook_torch.probes.passes import matrix_of
from smhook_torch.probes.survey import Survey
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.steps.optimizers import held_by, optimizers_holding
from smhook_torch.tensors.shards import PLAIN

_MOST_SHOWN = 3


class _Norm(NamedTuple):
    name: str
    module: Any
    #: Its own, and those of the layer before it: some freeze only a norm's scale and shift.
    weights: list[Tensor]


class FrozenNorms(Observer):
    def __init__(self, job: Job, probes: Probes, survey: Survey) -> None:
        self._job, self._probes, self._survey = job, probes, survey
        self._norms: tuple[object, list[_Norm]] = (None, [])
        self._line: str | None = None
        self._shown: OpenStep | None = None
        #: By a weight's id, whether some optimizer holds it.
        self._is_held: dict[int, bool] = {}

    def forward_began(self, call: Call) -> None:
        if self._line is None and self._job.probed_step() is not None:
            self._line = users_line() or ""

    def before_update(self, optimizer: Optimizer) -> None:
        job, step = self._job, self._job.probed_step()
        if step is None or step is self._shown or job.variables.are_sharded:
            return
        if self._norms[0] is not job.variables.parameters:
            self._norms = (job.variables.parameters, self._registered())
        self._shown, outside = step, self._survey.other_norms
        # A backbone or a teacher that is wholly frozen need not be registered.
        others = [
            _Norm(f"{type(module).__name__} #{number}", module, [module.weight])
            for number, module in enumerate(outside, start=1)
            if _gathers(module)
        ]
        awake = [x for x in self._norms[1] + others if x.module.training]
        fixed = self._fixed([x for x in awake if x.name not in self._probes.drift.moved])
        shown = {
            x.name: [x.module.running_mean, x.module.running_var, *_samples(x.weights)]
            for x in fixed[:_MOST_SHOWN]
        }
        line = outside.get(fixed[0].module, self._line) if fixed else None
        self._probes.drift(step, shown, len(fixed), line)

    def _registered(self) -> list[_Norm]:
        norms = []
        for model in self._job.models:
            matrices = [matrix_of(layer.module) for layer in model.layers.values()]
            before = [x for x in matrices if x is not None][:1]
            for layer, matrix in zip(model.layers.values(), matrices, strict=True):
                before = before if matrix is None else [matrix]
                module: Any = layer.module
                if _gathers(module):
                    norms.append(_Norm(layer.name, module, [module.weight, *before]))
        return norms

    def _fixed(self, norms: list[_Norm]) -> list[_Norm]:
        """Frozen, or left out of both the graph and the optimizers."""
        idle = [x for x in norms if all(w.grad is None or not w.requires_grad for w in x.weights)]
        loose = {id(weight) for x in idle for weight in x.weights if weight.requires_grad}
        if new := loose - self._is_held.keys():
            held = set().union(*map(held_by, optimizers_holding(new)))
            self._is_held |= {each: each in held for each in new}
        return [
            x for x in idle if not any(id(w) in loose and self._is_held[id(w)] for w in x.weights)
        ]


def _gathers(module: nn.Module) -> bool:
    if not isinstance(module, _private.Norm) or not module.track_running_stats:
        return False
    return type(module.weight) in PLAIN and module.running_mean is not None and module.momentum != 0


def _samples(weights: list[Tensor]) -> list[Tensor]:
    return [sample_matrix(each.detach()) for each in weights if type(each) in PLAIN]
