"""Running a model without leaving a trace on it, or on any random generator."""

import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smhook_torch import _private

_MOST_DEPTH = 3


@contextlib.contextmanager
def sandbox(
    model: nn.Module, device: torch.device, buffers: Mapping[str, Tensor] | None
) -> Iterator[None]:
    """Inside, the model has stand-ins for its parameters and copies of its buffers.

    A stand-in shares its parameter's memory but not its gradient, hooks or version. Afterwards
    the modules' attributes and the global random states are as they were.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        seen: set[int] = set()
        for module in model.modules():
            for restore in _restorers(vars(module), seen, 0):
                undo.callback(restore)
        _swap_tensors(model, buffers or {}, undo)
        yield


def _swap_tensors(
    model: nn.Module, buffers: Mapping[str, Tensor], undo: contextlib.ExitStack
) -> None:
    stand_ins: dict[int, Tensor] = {}
    for each in model.parameters():
        if type(each) is nn.Parameter:
            stand_ins[id(each)] = nn.Parameter(each.data, each.requires_grad)
            vars(stand_ins[id(each)]).update(vars(each))
    for path, buffer in model.named_buffers():
        stand_ins[id(buffer)] = buffers.get(path, buffer).detach().clone()
    for module in model.modules():
        for table in (_private.parameters(module), _private.buffers(module)):
            for name, tensor in list(table.items()):
                if id(tensor) in stand_ins:
                    undo.callback(table.__setitem__, name, tensor)
                    table[name] = stand_ins[id(tensor)]


def _restorers(value: Any, seen: set[int], depth: int) -> Iterator[Callable[[], object]]:
    """What puts back the counters, caches and generators that a module keeps in Python."""
    if id(value) in seen or depth > _MOST_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, np.random.RandomState):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, dict | list | set | deque):
        saved = list(value.items() if isinstance(value, dict) else value)
        yield partial(_refill, value, saved)
        for item in value.values() if isinstance(value, dict) else saved:
            yield from _restorers(item, seen, depth + 1)


def _refill(container: Any, saved: list[Any]) -> None:
    if isinstance(container, dict):
        now, then = ([x for pair in each for x in pair] for each in (container.items(), saved))
    else:
        now, then = list(container), saved
    if len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in saved:
            container[key] = item
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)
