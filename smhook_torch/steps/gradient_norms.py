"""Each parameter's gradient norm: once for an update, and before the loop clips."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from smhook.adapter import Floats, OpenStep
from smhook_torch.models.model import Model, Variable
from smhook_torch.tensors import shards
from smhook_torch.tensors.backend import Later
from smhook_torch.tensors.devices import Number, current_stream
from smhook_torch.tensors.norms import Norms

_gradient = operator.attrgetter("grad")
_PLANS_KEPT = 2


@dataclass(slots=True, eq=False)
class Measured:
    """The norms of the gradients that this process holds."""

    #: The same list from step to step, while the same parameters have gradients.
    variables: Sequence[Variable]
    #: The ids of their tensors, and of those whose gradients another rank counts.
    identities: frozenset[int]
    replicas: Collection[int]
    #: The first norms, unscaled; the rest are in vectors on accelerators.
    at_hand: Floats
    remote: list[Tensor]
    loss_scale: float | None
    #: The norm of all, if all are at hand.
    total: float | None
    _later: Later | None = None

    def then(self, step: OpenStep, use: Callable[[Floats], None]) -> None:
        """Call `use` with the unscaled norms: now, or when the step's values have arrived."""
        if not self.remote:
            use(self.at_hand)
            return
        if self._later is None:
            streams = {current_stream(each.device) for each in self.remote}
            join = functools.partial(_joined, self.at_hand, self.loss_scale)
            self._later = Later(self.remote, join, streams)
        step.expect(self._later, use)

    def wait(self) -> Floats:
        return _joined(self.at_hand, self.loss_scale, [x.cpu().numpy() for x in self.remote])


def _joined(at_hand: Floats, loss_scale: float | None, arrived: list[Floats]) -> Floats:
    unscaled = [each / loss_scale for each in arrived] if loss_scale else arrived
    return np.concatenate([at_hand, *unscaled])


class _Plan:
    """How to measure these parameters while just the same ones have gradients."""

    def __init__(self, given: Sequence[Variable]) -> None:
        self.given = given
        self._without = [each.tensor for each in given if each.tensor.grad is None]
        found = {x: grad for x in given if (grad := x.tensor.grad) is not None}
        self._norms, listed = Norms(list(found.values())), list(found)
        self._variables = [listed[index] for index in self._norms.order]
        self._tensors = [each.tensor for each in self._variables]
        self._identities = frozenset(map(id, self._tensors))
        pairs = found.items() if any(x.layer.model.is_sharded for x in found) else ()
        self._replicas = {id(x.tensor) for x, grad in pairs if not shards.is_first_replica(grad)}

    def measure(self, scale: float | None) -> Measured | None:
        for each in self._without:
            if each.grad is not None:
                raise ValueError("another parameter has a gradient")
        if not self._tensors:
            return None
        at_hand, total, remote = self._norms.measure(list(map(_gradient, self._tensors)))
        if scale:
            at_hand, total = at_hand / scale, total / scale
        norms = at_hand, remote, scale, None if remote else total
        return Measured(self._variables, self._identities, self._replicas, *norms)


class GradientNorms:
    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        #: After how many backward passes an update has come before, and the passes since the last.
        self._counts: set[int] = set()
        self.passes = 0
        #: By the first parameter asked for, since each may have an optimizer of its own. Optimizers
        #: that take turns need a plan each, for the parameters that then have gradients.
        self._plans: dict[str, list[_Plan]] = {}

    def pass_may_be_last(self) -> bool:
        """Counts a backward pass. Only the last one of an accumulated update need be measured."""
        self.passes += 1
        return self.passes in self._counts or self.passes > max(self._counts, default=0)

    def update_came(self) -> None:
        if self.passes:
            self._counts.add(self.passes)
        self.passes = 0

    def measure(self, variables: Sequence[Variable], loss_scale: Number | None) -> Measured | None:
        scale = None if loss_scale is None else float(loss_scale)
        for model in self._models:
            if model.hides_gradients or model.is_sharded:
                variables = [each for each in variables if _is_whole(each)]
                break
        plans = self._plans.setdefault(variables[0].name if variables else "", [])
        for plan in plans:
            if plan.given is variables or plan.given == variables:
                try:
                    return plan.measure(scale)
                except Exception:  # missing, moved or resized; any other cause comes again
                    continue
        plans[:] = _Plan(variables), *plans[:_PLANS_KEPT]
        return plans[0].measure(scale)


def _is_whole(variable: Variable) -> bool:
    """A gradient that is still a partial sum belongs to an unfinished accumulation."""
    if variable.layer.model.hides_gradients:
        return False
    return variable.tensor.grad is not None and not shards.is_partial(variable.tensor.grad)
