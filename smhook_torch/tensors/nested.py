"""Tensors inside a model's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from smhook_torch import _private
from smhook_torch.tensors.shards import is_ordinary

_MOST_DEPTH = 16
_MOST_OBJECT_DEPTH = 3


def tensors_in(value: Any, path: str = "", depth: int = 0) -> dict[str, Tensor]:
    """Every tensor by its path, such as `[0]['mask']`, in a fixed order."""
    if isinstance(value, Tensor):
        return {path: value}
    found: dict[str, Tensor] = {}
    if depth < _MOST_DEPTH:
        for key, item in _children(value):
            if item is not None:
                found.update(tensors_in(item, f"{path}[{key!r}]", depth + 1))
    return found


def batches_in(value: Any) -> list[Tensor]:
    """The ordinary tensors of real numbers that have rows."""
    ordinary = filter(is_ordinary, tensors_in(value).values())
    return [each for each in ordinary if each.dim() and not each.is_complex()]


def leaves_in(value: Any, depth: int = 0) -> list[Any]:
    """All that `map_tensors` does not look into."""
    children = _children(value) if depth < _MOST_DEPTH else []
    is_leaf = not (children or isinstance(value, tuple | list | Mapping))
    return [value] * is_leaf + [x for _, item in children for x in leaves_in(item, depth + 1)]


def keyed_tensors_in(value: Any, key: object = None, depth: int = 0) -> list[tuple[object, Tensor]]:
    """In order, each with the nearest key, field or keyword that leads to it."""
    if isinstance(value, Tensor):
        return [(key, value)]
    items = _children(value) if depth < _MOST_DEPTH else []
    if isinstance(value, list | tuple):
        items = [(value._fields[at] if hasattr(value, "_fields") else key, x) for at, x in items]
    return [found for name, item in items for found in keyed_tensors_in(item, name, depth + 1)]


def tensors_held_by(value: Any, path: str = "", depth: int = 0) -> dict[str, Tensor]:
    """As `tensors_in`; if that finds none, those of other objects, such as a distribution."""
    found = tensors_in(value, path)
    if not found and depth < _MOST_OBJECT_DEPTH and not callable(value):
        for key, item in _children(value) or _children(getattr(value, "__dict__", None)):
            found.update(tensors_held_by(item, f"{path}.{key}", depth + 1))
    return found


def arguments_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """A call's tensors, by position or keyword and the path within."""
    return {
        path: tensor
        for name, value in (*enumerate(args), *kwargs.items())
        for path, tensor in tensors_held_by(value, str(name)).items()
    }


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, depth: int = 0) -> Any:
    """`value` in new containers, with each tensor changed. Unknown objects are shared."""
    if isinstance(value, Tensor):
        return change(value)
    children = _children(value) if depth < _MOST_DEPTH else []
    if not children:
        return value
    items = {key: map_tensors(change, item, depth + 1) for key, item in children}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(items.values())
    if isinstance(value, tuple | list):
        return type(value)(list(items.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    result = copy.copy(value)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return []


def values_of(tensor: Tensor) -> Tensor | None:
    """The numbers that could be non-finite, as a plain real tensor; None if there are none."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.layout is torch.sparse_coo:
        tensor = _private.sparse_values(tensor)
    elif tensor.is_nested or tensor.layout is not torch.strided:
        tensor = tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.numel():
        return None
    return tensor.float() if tensor.element_size() == 1 else tensor


def worst_value(tensor: Tensor) -> str | None:
    """Gives "nan" if the tensor holds one, else "inf" if it holds one, else None."""
    values = values_of(tensor)
    if values is None:
        return None
    extremes = torch.stack(torch.aminmax(values))
    if extremes.isfinite().all():
        return None
    return "nan" if extremes.isnan().any() else "inf"
