"""The tensors in a module's arguments or result."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_DEEPEST = 16


def tensors_in(value: Any, key: object = None, depth: int = 0) -> list[tuple[object, Tensor]]:
    """In order, each with the nearest key, field or keyword that leads to it."""
    if isinstance(value, Tensor):
        return [(key, value)]
    if depth == _DEEPEST:
        return []
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = list(zip(getattr(value, "_fields", [key] * len(value)), value, strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    else:
        return []
    return [found for name, item in items for found in tensors_in(item, name, depth + 1)]
