"""Marking the loss that is differentiated, and what Flax's layers return on the way to it.

Layers are watched only meanwhile, so evaluation and inference are traced as they are.
"""

import contextlib
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from traceback import walk_stack
from typing import Any

import jax
import optax
from jax.extend.core import get_opaque_trace_state

from smhook.adapter import Function, Kind, Patches, Recorder, names, naming
from smhook_jax.marks import Label, Mark, Role, is_numeric
from smhook_jax.optimizers import Optimizers, is_in_update

Path = tuple[str, ...]

_CROSS_ENTROPIES = (
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "sigmoid_binary_cross_entropy",
)


class _Thread(threading.local):
    is_in_pass = False


_thread = _Thread()


def is_in_pass() -> bool:
    return _thread.is_in_pass


def around_vjp(
    recorder: Recorder, optimizers: Optimizers, vjp: Function, /, *args: Any, **options: Any
) -> Any:
    is_inner = _thread.is_in_pass or is_in_update()  # as a line search is
    if is_inner or not recorder.active or not optimizers.may_train(args[1:]):
        return vjp(*args, **options)
    with contextlib.ExitStack() as undo:
        _thread.is_in_pass = True
        undo.callback(setattr, _thread, "is_in_pass", False)
        recorder.guard("watching layers", _Layers(recorder).watch)(undo)
        result = vjp(*args, **options)
        if is_numeric(result[0]) and result[0].shape == ():
            optimizers.differentiated = (get_opaque_trace_state(), args[1])
            Mark(Role.LOSS, (Label(Kind.LOSS, names.LOSS),)).on(result[:1])
    return result


def around_scaling(make: Function, scaler: Any, /, *args: Any, **options: Any) -> Function:
    """Flax's DynamicScale differentiates a multiple of the loss, and expects overflows."""
    gradient = make(scaler, *args, **options)

    def marked(*given: Any) -> Any:
        result = gradient(*given)
        labels = (Label(Kind.SIGNAL, names.LOSS_SCALE), Label(Kind.SIGNAL, names.UPDATE_SKIPPED))
        Mark(Role.LOSS, labels).on([jax.numpy.asarray(scaler.scale), ~result[1]])
        return result

    return marked


class _Layers:
    """One pass through Linen's modules, or NNX's."""

    def __init__(self, recorder: Recorder) -> None:
        self._mark = recorder.guard("marking a layer", _mark)
        self._place_of = recorder.guard("naming a layer", self._find_place)
        self._callers: list[tuple[Any, Path, str]] = []
        #: By id: an NNX module, its path, and its model's name.
        self._places: dict[int, tuple[Any, Path, str]] = {}
        self._copies: Counter[object] = Counter()

    def watch(self, undo: contextlib.ExitStack) -> None:
        patches = undo.enter_context(Patches())
        for owner, name in itertools.product((optax, optax.losses), _CROSS_ENTROPIES):
            patches.wrap(owner, name, self._call_loss)
        if linen := sys.modules.get("flax.linen"):
            undo.enter_context(linen.intercept_methods(self._call_linen))
        if nnx := sys.modules.get("flax.nnx"):  # which has no hooks
            for kind in set(_subclasses(nnx.Module)):
                if "__call__" in vars(kind):
                    patches.wrap(kind, "__call__", self._call_nnx)

    def _call_loss(self, loss: Function, /, *args: Any, **options: Any) -> Any:
        result = loss(*args, **options)
        given = dict(zip(("logits", "labels", "axis"), args, strict=False)) | options
        if not _thread.is_in_pass or len(given) != 2:  # with another axis, or a mask
            return result
        values = [result, *(jax.numpy.asarray(given[key]) for key in ("logits", "labels"))]
        return (self._mark(Label(Kind.LABEL, loss.__name__), values) or values)[0]

    def _call_linen(self, call: Function, args: Any, kwargs: Any, context: Any) -> Any:
        module = top = context.module
        if context.method_name != "__call__" or module.scope is None:
            return call(*args, **kwargs)
        while isinstance(top.parent, sys.modules["flax.linen"].Module):
            top = top.parent
        model = self._callers[0][2] if self._callers else type(top).__name__
        return self._call((module, module.path, model), lambda: call(*args, **kwargs), args)

    def _call_nnx(self, call: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        place = self._place_of(module) if _thread.is_in_pass else None
        if place is None:
            return call(module, *args, **kwargs)
        return self._call(place, lambda: call(module, *args, **kwargs), args)

    def _call(self, place: tuple[Any, Path, str], call: Function, inputs: Any) -> Any:
        module, path, model = place
        # A base class's method is the same layer. A cell runs once for each time step.
        is_cell = any("Cell" in type(each[0]).__name__ for each in (*self._callers, place))
        if is_cell or (self._callers and self._callers[-1][1] == path):
            return call()
        label = Label(Kind.BATCH, "/".join(path), ".".join(path), type(module).__name__, model)
        if not path:
            self._mark(label, inputs)
        self._callers.append(place)
        try:
            outputs = call()
        finally:
            self._callers.pop()
        marked = self._mark(label._replace(kind=naming.kind_of_tensor(True, not path)), outputs)
        return marked[0] if marked and isinstance(outputs, jax.Array) else outputs

    def _find_place(self, module: Any) -> tuple[Any, Path, str]:
        """An NNX module does not know its path, so look for the model among the callers' names."""
        if id(module) not in self._places:
            kind = sys.modules["flax.nnx"].Module
            frames = [frame for frame, _ in walk_stack(sys._getframe())]
            held = (x for frame in reversed(frames) for x in list(frame.f_locals.values()))
            modules = (x for x in held if issubclass(type(x), kind))
            top = next(x for x in modules if any(each is module for _, each in _inside(x)))
            _, prefix, model = self._original_of(top)
            for path, each in _inside(top):
                self._places.setdefault(id(each), (each, (*prefix, *path), model))
        return self._places[id(module)]

    def _original_of(self, top: Any) -> tuple[Any, Path, str]:
        """`nnx.scan` and `nnx.remat` run a copy. Its caller's modules of that class take turns."""
        for caller, prefix, model in self._callers[-1:]:
            if alike := [x for x, each in _inside(caller) if x and type(each) is type(top)]:
                turn = self._copies[prefix, type(top)]
                self._copies[prefix, type(top)] += 1
                return top, (*prefix, *alike[turn % len(alike)]), model
        return top, (), type(top).__name__


def _mark(label: Label, values: Any) -> list[Any]:
    leaves = jax.tree.leaves(values, is_leaf=lambda x: not isinstance(x, tuple | list | dict))
    arrays = [leaf for leaf in leaves if is_numeric(leaf)]
    return Mark(Role.LAYER, (label,) * len(arrays)).on(arrays) if arrays else []


def _inside(module: Any) -> Iterator[tuple[Path, Any]]:
    for path, each in sys.modules["flax.nnx"].iter_modules(module):
        yield tuple(map(str, path)), each


def _subclasses(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
