"""Each parameter's gradient norm: once for an update, and before the loop clips."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from smhook.adapter import Floats, OpenStep
from smhook_torch.models.model import Model, Variable
from smhook_torch.tensors import shards
from smhook_torch.tensors.norms import Norms


class Measured(NamedTuple):
    """The norms of the gradients that this process holds."""

    #: The same list from step to step, while the same parameters have gradients.
    variables: Sequence[Variable]
    #: The ids of their tensors, and of those whose gradients another rank counts.
    identities: frozenset[int]
    replicas: Collection[int]
    #: The first norms; the rest are in vectors on accelerators.
    at_hand: Floats
    remote: list[Tensor]
    loss_scale: float | None

    def then(self, step: OpenStep, use: Callable[[Floats], None]) -> None:
        """Call `use` with the unscaled norms: now, or when the step's values have arrived."""
        if self.remote:
            step.on_host(self.remote, lambda *arrived: use(self._joined(arrived)))
        else:
            use(self._joined(()))

    def wait(self) -> Floats:
        return self._joined([each.cpu().numpy() for each in self.remote])

    def _joined(self, arrived: Sequence[Floats]) -> Floats:
        norms = np.concatenate([self.at_hand, *arrived]) if arrived else self.at_hand
        return norms if self.loss_scale is None else norms / self.loss_scale


class _Plan:
    def __init__(self, variables: Sequence[Variable], gradients: list[Tensor]) -> None:
        self.norms = Norms(gradients)
        self.variables = [variables[index] for index in self.norms.order]
        self.identities = frozenset(id(each.tensor) for each in variables)
        is_sharded = any(each.layer.model.is_sharded for each in variables)
        pairs = zip(variables, gradients, strict=True) if is_sharded else ()
        self.replicas = {id(x.tensor) for x, grad in pairs if not shards.is_first_replica(grad)}

    def measure(self, gradients: list[Tensor], scale: float | None) -> Measured:
        norms = self.norms.measure([gradients[index] for index in self.norms.order])
        return Measured(self.variables, self.identities, self.replicas, *norms, scale)


class GradientNorms:
    def __init__(self, models: Sequence[Model]) -> None:
        self._models = models
        #: After how many backward passes an update has come before, and the passes since the last.
        self._counts: set[int] = set()
        self._passes = 0
        #: By the parameters that had gradients. Optimizers that take turns each need one.
        self._plans: list[tuple[Sequence[Variable], _Plan]] = []

    def pass_may_be_last(self) -> bool:
        """Counts a backward pass. Only the last one of an accumulated update need be measured."""
        self._passes += 1
        return self._passes in self._counts or self._passes > max(self._counts, default=0)

    def passes_ended(self, in_update: bool) -> None:
        if in_update and self._passes:
            self._counts.add(self._passes)
        self._passes = 0

    def measure(self, variables: Sequence[Variable], scale: float | None) -> Measured | None:
        if any(model.hides_gradients or model.is_sharded for model in self._models):
            variables = [each for each in variables if _is_whole(each)]
        found = [each.tensor.grad for each in variables]
        gradients = [each for each in found if each is not None]
        if not gradients:
            return None
        if len(gradients) < len(found):
            variables = list(itertools.compress(variables, [each is not None for each in found]))
        for known, plan in self._plans:
            if known == variables:
                try:
                    return plan.measure(gradients, scale)
                except Exception:  # moved, resized or made sparse; any other cause comes again
                    break
        plan = _Plan(variables, gradients)
        self._plans = [(variables, plan), *self._plans[:3]]
        return plan.measure(gradients, scale)


def _is_whole(variable: Variable) -> bool:
    """A gradient that is still a partial sum belongs to an unfinished accumulation."""
    if variable.layer.model.hides_gradients:
        return False
    return variable.tensor.grad is not None and not shards.is_partial(variable.tensor.grad)
