"""The passes that a training makes beside those that it backpropagates through, and what for.

A layer that runs on most steps, on new inputs, and gets no gradient from it, makes targets or
choices. An evaluation does not pass for that: it is rare, or has the same or larger inputs, or
repeats the step's own batch, or ends in a loss.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from smhook.probes import Motion, sample_batch
from smhook_torch import _private
from smhook_torch.tensors.shards import is_ordinary

_CALLS_KEPT = 16  # of a layer, in a step
_REGULARLY = 3  # steps
_EPISODE = 3  # calls
_COPY = 0.1  # of the weights' size; two initialisations differ by 1.4


class _Call(NamedTuple):
    step: int
    #: The number of the autograd node that made its output.
    node: int | None
    size: int
    checksum: Tensor
    training: bool
    #: Whether its input is data, and not another layer's output with a graph.
    is_first: bool


@dataclass(eq=False)
class _Layer:
    module: nn.Module
    shape: torch.Size
    first_weights: Tensor
    calls: list[_Call] = field(default_factory=list)

    @property
    def has_changed(self) -> bool:
        now = _sample(matrix_of(self.module))
        if now is None or now.shape != self.first_weights.shape:
            return False
        return not torch.equal(now.to(self.first_weights.device), self.first_weights)

    def began_as(self, other: "_Layer") -> bool:
        if self.shape != other.shape:
            return False
        ours, theirs = self.first_weights.cpu(), other.first_weights.cpu()
        return bool((ours - theirs).norm() < _COPY * theirs.norm())


class Passes:
    def __init__(self) -> None:
        self.step = 0
        #: Whether a backward pass has gone through many calls of a layer, each on data.
        self.has_episodes = False
        #: The ids of weights outside the optimizers that began as copies of some inside.
        self.copies: set[int] = set()
        #: Layers of another network that runs on every step, and has stood still so far.
        self.teachers: list[_Layer] = []
        self._layers: dict[int, _Layer] = {}
        self._recent: list[tuple[_Layer, _Call]] = []
        self._counts: Counter[_Layer] = Counter()
        self._trained: set[int | None] = set()

    def add(self, module: nn.Module, matrix: Tensor, given: Tensor, result: Tensor) -> None:
        layer = self._layers.get(id(module))
        if layer is None and (weights := _sample(matrix)) is not None:
            layer = self._layers[id(module)] = _Layer(module, matrix.shape, weights)
        has_graph = result.grad_fn is not None
        if layer is None or self._counts[layer] >= _CALLS_KEPT * (1 + has_graph):
            return
        if (values := _sample(given)) is not None:
            self._counts[layer] += 1
            checksum = (values * torch.arange(len(values), device=values.device).sqrt()).sum()
            # A view's own node is replaced if a later layer works in place.
            node = (result if _private.viewed(result) is None else _private.viewed(result)).grad_fn
            number = None if node is None else _private.node_number(node)
            is_first = not given.requires_grad
            call = _Call(self.step, number, given.numel(), checksum, module.training, is_first)
            self._recent.append((layer, call))

    def backpropagated(self, nodes: set[Any]) -> None:
        numbers = {_private.node_number(node) for node in nodes}
        calls = [(x, call) for x in self._layers.values() for call in x.calls] + self._recent
        reached = [(layer, call) for layer, call in calls if call.node in numbers]
        self._trained.update(call.node for _, call in reached)
        on_data = Counter(layer for layer, call in reached if call.is_first)
        self.has_episodes |= max(on_data.values(), default=0) >= _EPISODE

    def settle(self, were_validation: bool, ends_training_step: bool) -> None:
        """The calls since this was last called are over."""
        for layer, call in self._recent:
            if were_validation:
                self._counts[layer] -= 1
            else:
                layer.calls.append(call)
        self._recent = []
        if ends_training_step:
            self.step += 1
            self._counts.clear()

    def conclude(self, may_have_targets: bool, optimized: set[int]) -> Motion | None:
        """Only a network's first layer tells whether the inputs are new."""
        layers, self._layers = list(self._layers.values()), {}
        trained = {x: [call for call in x.calls if call.node in self._trained] for x in layers}
        learners = [x for x in layers if trained[x] and x.has_changed]
        originals = [x for x in learners if id(matrix_of(x.module)) in optimized]
        for layer in layers:
            is_outside = trained[layer] and id(matrix_of(layer.module)) not in optimized
            if is_outside and any(map(layer.began_as, originals)):
                self.copies.add(id(matrix_of(layer.module)))
                self._trained.difference_update(call.node for call in trained[layer])
                trained[layer] = []
        learners = [x for x in learners if trained[x]]
        regular = [x for x in layers if _count_steps(self._aside(x)) >= _REGULARLY]
        for layer in [x for x in regular if x in learners][:1]:
            if motion := self._judge_own(layer, trained[layer], may_have_targets):
                return motion
        others = [x for x in regular if not trained[x]] if may_have_targets else []
        for layer in others:
            original = next(filter(layer.began_as, learners), None)
            if not (original or layer.has_changed):
                continue
            calls = self._aside(layer)
            sizes = {call.size for each in learners for call in trained[each]}
            if not (_vary(calls) or calls[-1].size in sizes):
                return None
            # A target network may rest for long. A frozen reference sees the learner's batch.
            if original is None or layer.has_changed or _unlike(calls, trained[original]):
                return "targets"
            break
        self.teachers = [x for x in others if _vary(self._aside(x))]
        self.teachers = self.teachers[:1] + self.teachers[1:][-1:]
        return None

    def _aside(self, layer: _Layer) -> list[_Call]:
        return [call for call in layer.calls if call.node not in self._trained]

    def _judge_own(
        self, layer: _Layer, trained: Sequence[_Call], may_have_targets: bool
    ) -> Motion | None:
        """The learner's own passes without a gradient."""
        calls, batch = self._aside(layer), max(call.size for call in trained)
        largest = max(call.size for call in calls)
        if largest < batch and len(calls) >= 2 * _count_steps(calls) and _vary(calls):
            return "choices"
        calls = _unlike([x for x in calls if x.training == trained[0].training], trained)
        is_regular = _count_steps(calls) >= _REGULARLY and _vary(calls)
        return "targets" if may_have_targets and is_regular and largest <= batch else None


def matrix_of(module: nn.Module) -> Tensor | None:
    """The module's own weights, if it connects units."""
    parameters = _private.parameters(module).values()
    return next((x for x in parameters if not (x is None or is_lazy(x)) and x.dim() > 1), None)


def _sample(tensor: Tensor | None) -> Tensor | None:
    if not is_ordinary(tensor):
        return None
    if tensor.is_nested or tensor.is_meta or tensor.is_complex() or tensor.is_quantized:
        return None
    if not tensor.untyped_storage().nbytes():  # sharding frees it between passes
        return None
    sample: Tensor = sample_batch(tensor.detach())
    return sample.to(torch.float32, copy=True).flatten()


def _count_steps(calls: Sequence[_Call]) -> int:
    return len({call.step for call in calls})


def _vary(calls: Sequence[_Call]) -> bool:
    """Whether the steps had different inputs. The first may have been seen only in part."""
    inputs: dict[int, set[float]] = {}
    for call in calls:
        inputs.setdefault(call.step, set()).add(float(call.checksum))
    later = list(inputs.values())[1:]
    return any(each != later[0] for each in later)


def _unlike(calls: Sequence[_Call], trained: Sequence[_Call]) -> list[_Call]:
    """Those whose input was not trained on in their step, nor in one next to it."""
    known = {(x.step + shift, float(x.checksum)) for x in trained for shift in (-1, 0, 1)}
    fresh = [x for x in calls if (x.step, float(x.checksum)) not in known]
    return fresh if _count_steps(fresh) >= _REGULARLY else []
