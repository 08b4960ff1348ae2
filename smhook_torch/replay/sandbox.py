"""Running a model without leaving a trace on it, or on any random generator."""

import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from smhook_torch import _private

_MOST_DEPTH = 3
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")


class CannotReplay(Exception):
    """The message completes "The step was not replayed, because ..."."""


class Containment(_private.DispatchMode):  # type: ignore[misc]
    """Refuses collectives, and can undo writes to tensors and generators that are older than it."""

    def __init__(self) -> None:
        super().__init__()
        self._own = WeakIdKeyDictionary()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def undo_writes(self) -> None:
        for tensor, saved in reversed(self._overwritten):
            tensor.data.copy_(saved)
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.run(func, args, kwargs or {})[0]

    def run(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, list[tuple[Tensor, torch.UntypedStorage, bool]]]:
        """Also gives each tensor that was made or written, its storage, and whether that is new."""
        if func.namespace in _COLLECTIVES:
            raise CannotReplay("the model communicates with other ranks as it runs")
        arguments, written = [*flat([*args, *kwargs.values()])], [*_written(func, args, kwargs)]
        for tensor in written:
            if (storage := storage_of(tensor)) is not None and storage not in self._own:
                self._overwritten.append((tensor, tensor.clone()))
        self._generators += [
            (x, x.get_state()) for x in arguments if isinstance(x, torch.Generator)
        ]
        result = func(*args, **kwargs)
        old = {id(storage_of(each)) for each in arguments if isinstance(each, Tensor)}
        tensors = {id(x): x for x in flat([result, written]) if isinstance(x, Tensor)}.values()
        changed = [(x, s, id(s) not in old) for x in tensors if (s := storage_of(x)) is not None]
        for _, storage, is_new in changed:
            if is_new:
                self._own[storage] = True
        return result, changed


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
            undo.callback(_restore_random_state, backend, device, backend.get_rng_state(device))
        seen: set[int] = set()
        for module in model.modules():
            for restore in _restorers(vars(module), seen, 0):
                undo.callback(restore)
        _swap_tensors(model, buffers or {}, undo)
        yield


def _restore_random_state(backend: Any, device: torch.device, state: Tensor) -> None:
    """Only if it was used: setting it also reseeds the dropout of cuDNN's recurrent layers."""
    if not torch.equal(backend.get_rng_state(device), state):
        backend.set_rng_state(state, device)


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


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    if tensor.layout is torch.sparse_coo:
        tensor = _private.sparse_values(tensor)
    return tensor.untyped_storage() if tensor.layout is torch.strided else None


def flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from flat(value)
        else:
            yield value


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for place, argument in enumerate(_private.schema(func).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from (each for each in flat([value]) if isinstance(each, Tensor))
