"""Mixtures of experts, and which experts their routers choose."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from smhook_torch import _private
from smhook_torch.models.model import Layer, Model

_MOST_CHOICES = 1 << 14
_CALLS_PER_LAYER = 8
_LEVELS = 3  # from the layer that chooses up to the mixture


class Choices:
    """Every choice of a few among many that a pass makes. Most are not a router's."""

    def __init__(self) -> None:
        #: By layer and the number of alternatives.
        self._top: dict[tuple[Layer, int], Tensor] = {}
        self._best: dict[tuple[Layer, int], list[Tensor]] = {}

    def of_topk(
        self, layer: Layer, result: Any, input: Tensor, k: int, dim: int = -1, *_: Any, **__: Any
    ) -> None:
        """A layer's last counts: an earlier one may choose among groups of experts."""
        if input.dim() >= 2 and input.shape[dim] > k > 0:
            self._top[layer, input.shape[dim]] = _sample(result[1].movedim(dim, -1).reshape(-1, k))

    def of_best(
        self, layer: Layer, result: Any, input: Tensor, dim: Any = None, *_: Any, **others: Any
    ) -> None:
        """An ear for `max` and `argmax`. A router may call them once for each of its choices."""
        dim = others.get("axis", dim)
        if isinstance(dim, int) and input.dim() >= 2 and input.is_floating_point():
            calls = self._best.setdefault((layer, input.shape[dim]), [])
            if len(calls) < _CALLS_PER_LAYER:
                chosen = result if isinstance(result, Tensor) else result[1]
                calls.append(_sample(chosen.reshape(-1, 1)))

    def take(self) -> dict[tuple[Layer, int], list[Tensor]]:
        taken = self._best | {key: [chosen] for key, chosen in self._top.items()}
        self._top, self._best = {}, {}
        return taken


def mixture_around(layer: Layer, count: int) -> Layer | None:
    """The mixture that this layer routes for, if its choice among `count` is one of experts."""
    for _ in range(_LEVELS):
        if _is_mixture(layer, count):
            return layer
        layer = _parent(layer)
    return None


def _is_mixture(layer: Layer, count: int) -> bool:
    """Whether it holds so many experts, and apart from them a gate that runs before they do.

    A classifier with as many blocks as classes is none, since its head runs after them.
    """
    parts = _children(layer)
    for holder in (layer, *parts) if count > 1 else ():
        experts = _stacked(holder, count) if holder is layer else _held_by(holder, count)
        if not experts:
            continue
        others = (x for part in parts if part is not holder for x in _within(part))
        gates = [x for x in (layer, *others) if _is_gate(x.module, count, x is layer)]
        if any(x is layer or _order(x) < min(map(_order, experts)) for x in gates):
            return True
    return False


class ListedExperts:
    """The experts of a model that are modules. It goes by structure, so compiled ones count."""

    def __init__(self, model: Model) -> None:
        self._model = model
        #: The layers that list them.
        self.holders = [
            layer
            for layer in model.layers.values()
            if layer.path and (experts := _listed(layer))
            if _is_mixture(_parent(layer), len(experts))
        ]
        #: For each layer of an expert: its mixture's name, and the expert's number.
        self._places = {
            layer: (name_of(_parent(holder)), number)
            for holder in self.holders
            for number, expert in enumerate(_listed(holder))
            for layer in _within(expert)
        }

    def passed_over(self, reached: set[str], chosen: Mapping[str, set[int]]) -> list[str]:
        """The parameters of those that were never chosen and lack a gradient, unless all do."""
        parameters = self._model.parameters if self._places else []
        places = {x.name: self._places[x.layer] for x in parameters if x.layer in self._places}
        busy = {place for name, place in places.items() if name in reached}
        learning = {mixture for mixture, _ in busy}
        busy.update((mixture, number) for mixture in chosen for number in chosen[mixture])
        return [name for name, at in places.items() if at[0] in learning and at not in busy]


def name_of(layer: Layer) -> str:
    """What a layer's probes are stored under, as its parameters are."""
    return f"{layer.model.name}_{layer.path}" if layer.path else layer.model.name


def _held_by(holder: Layer, count: int) -> list[Layer]:
    """The layers that are the experts, or that have them as slices of a parameter."""
    if len(listed := _listed(holder)) == count:
        return listed
    return [x for each in _within(holder) for x in _stacked(each, count)]


def _listed(holder: Layer) -> list[Layer]:
    children = [] if isinstance(holder.module, nn.Sequential) else _children(holder)
    return children if len(children) > 1 and len({x.type for x in children}) == 1 else []


def _stacked(layer: Layer, count: int) -> list[Layer]:
    shapes = _shapes(layer.module) if not isinstance(layer.module, _private.Convolution) else []
    return [layer] if any(len(x) == 3 and x[0] == count and min(x) > 1 for x in shapes) else []


def _is_gate(module: nn.Module, count: int, is_either_way: bool) -> bool:
    is_stock = type(module).__module__.startswith("torch.nn") and not is_either_way
    axes = slice(1 if is_stock else 2)
    is_table = isinstance(module, nn.Embedding)
    return not is_table and any(len(x) in (2, 4) and count in x[axes] for x in _shapes(module))


def _shapes(module: nn.Module) -> list[torch.Size]:
    parameters = (x for x in _private.parameters(module).values() if x is not None)
    return [x.shape for x in parameters if not nn.parameter.is_lazy(x)]


def _children(layer: Layer) -> list[Layer]:
    children = _private.children(layer.module).items()  # a ScriptModule's has no __iter__
    paths = (f"{layer.path}.{key}".lstrip(".") for key, _ in children)
    return [layer.model.layers[path] for path in paths if path in layer.model.layers]


def _within(layer: Layer) -> Iterator[Layer]:
    yield layer
    for child in _children(layer):
        yield from _within(child)


def _parent(layer: Layer) -> Layer:
    return layer.model.layers.get(layer.path.rpartition(".")[0], layer.model.root)


def _order(layer: Layer) -> float:
    return torch.inf if layer.place.order is None else layer.place.order


def _sample(chosen: Tensor) -> Tensor:
    """Of whole tokens. An odd stride does not keep to one place in the sequences."""
    return chosen[:: chosen.numel() // (_MOST_CHOICES + 1) + 1 | 1].clone()
