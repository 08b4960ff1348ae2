"""One more forward pass, in evaluation mode and without a trace, and its gradients."""

import contextlib
import enum
import functools
import numbers
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from smhook.adapter import Array, Patches, users_line
from smhook.adapter.audit import CannotAudit, Point, Rerun
from smhook_torch.models.model import Layer, Model
from smhook_torch.replay.rerun import obstacle_in
from smhook_torch.replay.sandbox import CannotReplay, Containment, sandbox
from smhook_torch.tensors.graph import nodes_behind
from smhook_torch.tensors.nested import leaves_in, map_tensors, tensors_held_by, tensors_in
from smhook_torch.tensors.shards import is_ordinary

#: A pass may change any other object that it is given, such as a cache.
_FIXED = (Tensor, numbers.Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
_PICKS = ("__getitem__", "index_", "gather", "scatter", "take", "segment_")
_PRODUCTS = ("mm", "matmul", "__matmul__", "einsum")


@dataclass(eq=False)
class KeptCall:
    model: Model
    module: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: torch.dtype | None
    line: str | None


@contextlib.contextmanager
def rerun(call: KeptCall, targets: list[Array], batch_sizes: Collection[int]) -> Iterator[Rerun]:
    for each in leaves_in(call.inputs):
        if not isinstance(each, _FIXED):
            raise CannotAudit(f"the model is given a {type(each).__name__}, which it may change")
    device = next(call.module.parameters()).device
    with contextlib.ExitStack() as stack:
        for module in call.module.modules():
            stack.callback(setattr, module, "training", module.training)
            # cuDNN has no backward pass otherwise, and checkpoints save memory only in training.
            is_needed = isinstance(module, nn.RNNBase) or vars(module).get("gradient_checkpointing")
            module.training = module.training and bool(is_needed)
        if obstacle := obstacle_in(call.model):
            raise CannotAudit(obstacle)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(sandbox(call.module, device, None))
        for module in (x for x in call.module.modules() if isinstance(x, nn.RNNBase)):
            module.dropout = 0.0  # cuDNN's has a random state that cannot be put back
        stack.enter_context(Patches()).wrap(CheckpointFunction, "apply", _without_reentry)
        stack.callback((containment := Containment()).undo_writes)
        stack.enter_context(containment)
        try:
            made = _TorchRerun(call, device, stack)
            made.targets, made.batch_sizes = targets, batch_sizes
            yield made
        except CannotReplay as error:
            raise CannotAudit(error) from None


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None).numpy()


class _TorchRerun(Rerun):
    def __init__(self, call: KeptCall, device: torch.device, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._call, self._own_line = call, users_line()
        self._running: list[Layer] = []
        self._by_edge: dict[object, Point] = {}
        self.input_shapes = [tuple(x.shape) for x in tensors_in(call.inputs).values()]
        args, kwargs = map_tensors(self._admit, call.inputs)
        is_cast = call.autocast is not None
        precision = torch.autocast(device.type, call.autocast, is_cast, cache_enabled=False)
        with contextlib.ExitStack() as hooks, precision, _Functions(self._call_function):
            for layer in call.model.layers.values():
                if not isinstance(module := layer.module, torch.jit.ScriptModule):
                    enter, leave = (functools.partial(x, layer) for x in (self._enter, self._leave))
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            outputs = self._note(call.model.root, tensors_held_by(call.module(*args, **kwargs)))
        # A model may return nothing but its loss.
        if not (outputs := outputs or [x for x in self.points if x.is_learnt][-1:]):
            raise CannotAudit("the model returns no tensor that has a gradient")
        self.output = outputs[0]

    def pull(self, point: Point, mask: Array) -> list[Array | None]:
        edge, dtype, device = point.handle
        weights = torch.randn(point.shape, dtype=dtype, device="cpu").to(device)
        weights *= torch.from_numpy(mask).to(device)
        leaves = [each.handle for each in self.sources]
        found = leaves and torch.autograd.grad([edge], leaves, [weights], True, allow_unused=True)
        return [None if x is None else np.abs(as_array(x)) for x in found]

    def behind(self, point: Point) -> list[Point]:
        nodes = set(nodes_behind([own := point.handle[0].node])) - {own}
        return [each for each in self.points if each.handle[0].node in nodes]

    def _admit(self, tensor: Tensor, values: Tensor | None = None) -> Tensor:
        if not _is_of_floats(tensor):
            return tensor
        leaf = tensor.detach().requires_grad_()
        self.add_source(leaf, as_array(leaf if values is None else values))
        return leaf.clone()

    def _enter(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args and not self.sources:  # such as one-hot tokens, or pixels that came as bytes
            args = (map_tensors(self._admit, args[0]), *args[1:])
        if self._running:
            self._note(self._running[-1], tensors_in((args, kwargs)))
        self._running.append(layer)
        return args, kwargs

    def _leave(self, layer: Layer, module: nn.Module, args: Any, output: Any) -> None:
        self._note(self._running.pop(), tensors_in(output))

    def _note(self, maker: Layer, tensors: dict[str, Tensor]) -> list[Point]:
        """A tensor was made by the code in which it is first seen."""
        found = []
        for tensor in (x for x in tensors.values() if _is_of_floats(x) and x.grad_fn):
            edge = get_gradient_edge(tensor)
            if (key := (edge.node, edge.output_nr)) not in self._by_edge:
                line = self._call.line if (line := users_line()) == self._own_line else line
                is_learnt = any(x.dim() > 1 for x in maker.module.parameters(recurse=False))
                handle = (edge, tensor.dtype, tensor.device)
                point = Point(handle, tuple(tensor.shape), maker.name, maker.type, line, is_learnt)
                self.points.append(self._by_edge.setdefault(key, point))
            found.append(self._by_edge[key])
        return found

    def _call_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is functional.batch_norm:
            return _norm_by_fixed_statistics(*args, **kwargs)
        result, name = function(*args, **kwargs), getattr(function, "__name__", "")
        given = list(tensors_in((args, kwargs)).values())
        indices = [each for each in given if each.dtype in (torch.int32, torch.int64)]
        is_table = name == "__getitem__" and isinstance(args[0], nn.Parameter)
        if len(indices) == 1 and (is_table or function is functional.embedding):
            return self._admit(result, indices[0])
        is_fixed = name.endswith(_PRODUCTS) and any(map(_may_be_a_graph, given))
        if (is_fixed or (indices and name.startswith(_PICKS))) and _has_gradient(result):
            self.routers.update(each.name for each in self._running)
        return result


class _Functions(TorchFunctionMode):
    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


def _norm_by_fixed_statistics(input: Tensor, *running: Any, **given: Any) -> Tensor:
    """The batch's, as running ones may be missing or not yet learnt. No gradient goes by them."""
    values = input.detach().to(input if given["weight"] is None else given["weight"])
    variance, mean = torch.var_mean(values, [0, *range(2, input.dim())], correction=0)
    return functional.batch_norm(input, mean, variance, given["weight"], given["bias"])


def _without_reentry(_: Any, function: Any, keeps_random_state: bool, *args: Any) -> Any:
    """The other kind hides its layers, and adds to `grad`."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_random_state)


def _is_of_floats(tensor: Tensor) -> bool:
    return is_ordinary(tensor) and tensor.is_floating_point() and tensor.numel() > 1


def _has_gradient(result: Any) -> bool:
    return isinstance(result, Tensor) and result.requires_grad


def _may_be_a_graph(matrix: Tensor) -> bool:
    is_square = matrix.dim() > 1 and matrix.shape[-1] == matrix.shape[-2]
    return matrix.layout is not torch.strided or (is_square and not matrix.requires_grad)
