"""Hearing a few of PyTorch's functions during one forward pass, and which layer called them.

A function mode would slow every operation and turn off the fused attention layers, and autograd's
graph lacks frozen and checkpointed layers. So the functions are wrapped for the pass.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from threading import get_ident
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import has_torch_function

from smhook.adapter import Function, Patch, Recorder
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced
from smhook_torch.models.model import Layer, Model
from smhook_torch.models.taps import is_not_a_real_pass
from smhook_torch.tensors.shards import is_ordinary

#: Takes the calling layer, the function's result, and then its arguments as they were given.
Ear = Callable[..., None]

_OWNERS = (torch, Tensor, functional)


class Calls:
    """`ears` are by the names of built-in functions. They are called without autograd."""

    def __init__(self, recorder: Recorder, model: Model, ears: Mapping[str, Ear]) -> None:
        self._model = model
        self._layers: dict[int, Layer] = {}
        self._version = -1
        self._thread: int | None = None
        self._hear = untraced(recorder.guard("probing attention and routers", self._tell))
        self._patches = [
            Patch(owner, alias, self._wrapper_for(ear))
            for name, ear in ears.items()
            for owner, alias in _places_of(name, model)
        ]

    def listen(self) -> None:
        if self._version != self._model.version:
            self._version = self._model.version
            self._layers = {id(x.module): x for x in _with_parameters(self._model)}
        self._thread = get_ident()
        for patch in self._patches:
            patch.apply()

    def stop(self) -> None:
        self._thread = None
        for patch in self._patches:
            patch.undo()

    def _wrapper_for(self, ear: Ear) -> Callable[[Function, Patch], Function]:
        def wrap(original: Function, patch: Patch) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or self._thread != get_ident():
                    return original(*args, **kwargs)
                if has_torch_function((*args, *kwargs.values())):
                    self.stop()  # a subclass or a mode knows the function by its identity
                try:
                    result = original(*args, **kwargs)
                finally:
                    if self._thread is None:
                        self.listen()
                self._hear(ear, result, args, kwargs)
                return result

            return uncompiled(call)

        return wrap

    def _tell(self, ear: Ear, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        if not all(map(is_ordinary, given)) or is_not_a_real_pass():
            return
        if (layer := self._calling_layer()) is None:
            return
        thread, self._thread = self._thread, None
        try:
            with torch.set_grad_enabled(False):
                if _private.dispatch_modes():  # selective checkpointing counts operations
                    with _private.no_dispatch_modes():
                        ear(layer, result, *args, **kwargs)
                else:
                    ear(layer, result, *args, **kwargs)
        finally:
            self._thread = thread

    def _calling_layer(self) -> Layer | None:
        """The innermost that has parameters, since an `nn.Softmax` is only a part of one."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            is_call = frame.f_code.co_name == _private.PLAIN_CALL
            if is_call and (layer := self._layers.get(id(frame.f_locals.get("self")))):
                return layer
        return None


def _with_parameters(model: Model) -> set[Layer]:
    found: set[Layer] = set()
    for layer in (each.layer for each in model.parameters):
        while layer not in found:
            found.add(layer)
            layer = model.layers.get(layer.path.rpartition(".")[0], model.root)
    return found


def _places_of(name: str, model: Model) -> Iterator[tuple[object, str]]:
    """Where PyTorch has the function, where the model's files import it, and layers keep it."""
    functions = {x: inspect.unwrap(getattr(x, name)) for x in _OWNERS if hasattr(x, name)}
    functions = {owner: x for owner, x in functions.items() if not inspect.isfunction(x)}
    yield from ((owner, name) for owner in functions)
    ids = set(map(id, functions.values()))
    kinds = {kind for layer in model.layers.values() for kind in type(layer.module).__mro__}
    files = {sys.modules.get(kind.__module__) for kind in kinds} - {None}
    for owner in (*files, *(layer.module for layer in model.layers.values())):
        yield from ((owner, alias) for alias, x in list(vars(owner).items()) if id(x) in ids)
