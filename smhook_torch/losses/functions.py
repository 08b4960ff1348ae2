"""Hearing the loss functions of torch.nn.functional, which the stock loss modules call too.

A script holds them under names of its own, and pickle, Dynamo and `__torch_function__` know them
by identity. So each function stays the same object, and has its code exchanged.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled
from smhook_torch.tensors.devices import single_or_double

CROSS_ENTROPY = "cross_entropy"
#: These measure one thing, from scores at different stages.
_SAME_AS = {"nll_loss": CROSS_ENTROPY, "binary_cross_entropy_with_logits": "binary_cross_entropy"}

#: Takes the function, its positional and keyword arguments, and its result.
Ear = Callable[["LossFunction", tuple[Any, ...], dict[str, Any], Any], object]


class LossFunction:
    def __init__(self, function: FunctionType) -> None:
        self.name = _SAME_AS.get(function.__name__, function.__name__)
        self._function = function
        self._signature = inspect.signature(function)
        self._defaults = {name: x.default for name, x in self._signature.parameters.items()}
        names = function.__globals__ | {"warnings": SimpleNamespace(warn=_warn)}
        self.original = FunctionType(function.__code__, names, None, function.__defaults__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.original.__annotations__ = function.__annotations__

    def wrap(self, ear: Ear) -> None:
        function = self._function
        # TorchScript finds the source, and `inspect` the signature, through these.
        vars(function).update(__wrapped__=self.original, __signature__=self._signature)
        function.__kwdefaults__ = {"_original": self.original, "_ear": ear, "_function": self}
        function.__code__ = _stand_in.__code__

    def unwrap(self) -> None:
        function = self._function
        function.__code__ = self.original.__code__
        function.__kwdefaults__ = self.original.__kwdefaults__
        del vars(function)["__wrapped__"], vars(function)["__signature__"]

    def mean_of(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Tensor:
        """What the call would have given with the default reduction: `result` itself, if it did."""
        given = self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs
        legacy = given.get("size_average"), given.get("reduce")
        if any(each is not None for each in legacy):
            given["reduction"] = _private.legacy_reduction(*legacy, emit_warning=False)
            given.update(size_average=None, reduce=None)
        mean = "batchmean" if self.name == "kl_div" else "mean"
        if given["reduction"] == mean:
            return result
        with torch.no_grad():
            if self.name == CROSS_ENTROPY and not given["target"].is_floating_point():
                # A second call would copy the logits, which can be the largest tensor of all.
                return torch.div(
                    result.sum(dtype=single_or_double(result)), _weight_of_targets(given)
                )
            return self.original(**{**given, "reduction": mean})  # type: ignore[no-any-return]


@uncompiled
def _stand_in(*args: Any, _original: Any, _ear: Ear, _function: LossFunction, **kwargs: Any) -> Any:
    """Runs with the globals of torch.nn.functional, where `torch` is the only name in common."""
    result = _original(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        _ear(_function, args, kwargs, result)
    return result


def _warn(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    """A warning about the caller's arguments must still give the caller's line."""
    warnings.warn(message, category, stacklevel + (2 if stacklevel > 1 else 1))


def _weight_of_targets(given: dict[str, Any]) -> Any:
    target, weight = given["target"].long(), given["weight"]
    counts = target != given["ignore_index"]
    return counts.sum() if weight is None else (weight[target * counts] * counts).sum()


@functools.cache
def loss_functions() -> list[LossFunction]:
    functions = {x for x in vars(functional).values() if isinstance(x, FunctionType)}
    own = (x for x in functions if x.__globals__ is vars(functional) and not x.__closure__)
    return [LossFunction(x) for x in own if "reduction" in inspect.signature(x).parameters]
