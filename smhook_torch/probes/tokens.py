"""Shows the probes the tokens that a model embeds, beside the targets of its loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from smhook.adapter import Array, OpenStep
from smhook.probes import Probes
from smhook_torch import _private
from smhook_torch.losses.rows import signed
from smhook_torch.probes.objective import RESHAPES, axis_of, shape_of, source_of
from smhook_torch.steps.job import Call
from smhook_torch.tensors import devices
from smhook_torch.tensors.graph import nodes_behind, operation
from smhook_torch.tensors.shards import PLAIN

_MOST_INPUTS, _MOST_TOKENS = 6, 1 << 20
_LINEAR = RESHAPES | {"Mean", "Sum", "Neg", "Add", "Div", "Mul"}
_MOVES = frozenset({"Cat", "Slice", "ConstantPadNd", "Index", "Expand", "Repeat"})
_POOLS = frozenset({"Select", "Index", "Gather", "Mean", "Sum", "Max", "Amax"})
_POSITIONS = 32


class Tokens:
    """What it is told of counts for the next backward pass."""

    def __init__(self, probes: Probes) -> None:
        self._probe = probes.tokens
        self.reset()

    def reset(self) -> None:
        self._embedded: list[Tensor] = []
        #: The model's first argument, for one that has no embedding in sight.
        self._given: list[Tensor] = []
        self._models: list[nn.Module] = []
        #: The output of each recurrent layer, as an edge of the graph; None if it looks both ways.
        self._recurrences: list[tuple[Any, int] | None] = []

    def model_called(self, call: Call) -> None:
        first: Any = call.args[0] if call.args else call.kwargs.get("input_ids")
        self._given += [first] * _are_tokens(first)
        self._models.append(call.module)

    def layer_returned(self, module: nn.Module, given: Tensor, result: Tensor) -> None:
        if isinstance(module, nn.RNNBase):
            edge = result.grad_fn, result.output_nr
            self._recurrences.append(None if module.bidirectional else edge)
        elif _are_tokens(given) and result.shape[:2] == given.shape:
            self._embedded.append(given)

    def show(self, step: OpenStep, roots: Sequence[Tensor], loss: Any, line: str | None) -> None:
        """`loss` is the one node that picks the targets' log-probabilities."""
        inputs = (self._embedded or self._given)[:_MOST_INPUTS]
        targets = _private.saved(loss, "index" if operation(loss) == "Gather" else "target")
        if not inputs or type(targets) not in PLAIN or targets.numel() > _MOST_TOKENS:
            return
        nodes, ignored = list(nodes_behind([loss])), _private.saved(loss, "ignore_index")
        is_reduced = _private.saved(loss, "reduction") or _is_only_averaged(roots, loss)
        may_be_masked = not is_reduced or _private.saved(loss, "weight") is not None
        may_shift, is_causal = any(map(_moves_positions, nodes)), self._is_known_causal(nodes)
        maps = [x for x in map(_hidden_keys, nodes) if x is not None] if not is_causal else []

        def show(targets: Array, *arrays: Array) -> None:
            hidden = arrays[len(inputs) :]
            self._probe(
                step,
                arrays[: len(inputs)],
                targets,
                ignored=None if ignored is None else signed(ignored),
                may_be_masked=may_be_masked,
                is_causal=is_causal or (bool(hidden) and all(map(_are_later, hidden))),
                may_shift=may_shift,
                line=line,
            )

        devices.when_known(step, [targets, *inputs, *maps[:1], *maps[1:][-1:]], show)

    def _is_known_causal(self, nodes: Sequence[Any]) -> bool:
        if self._recurrences:
            # A second recurrent layer may be an autoencoder's decoder, as may what follows a pool.
            users = {operation(x) for x in nodes if self._recurrences[0] in x.next_functions}
            return len(self._recurrences) == 1 and bool(users) and users.isdisjoint(_POOLS)
        flags = [_private.saved(x, "is_causal") for x in nodes if "Attention" in x.name()]
        # Hugging Face's attention layers say so themselves, whatever kernel they run.
        stated = [vars(x).get("is_causal") for model in self._models for x in model.modules()]
        return any({x for x in each if x is not None} == {True} for each in (flags, stated))


def picks_targets(node: Any) -> bool:
    name = operation(node)
    if name == "Gather":
        return (source := source_of(node)) is not None and operation(source) == "LogSoftmax"
    return name in ("NllLoss", "NllLoss2D")


def _are_tokens(value: Any) -> bool:
    if type(value) not in PLAIN or value.dtype not in (torch.int32, torch.int64):
        return False
    return not value.is_nested and value.dim() == 2 and 0 < value.numel() <= _MOST_TOKENS


def _is_only_averaged(roots: Sequence[Tensor], loss: Any) -> bool:
    """Whether nothing on the way from the root weights or picks its elements."""
    node = roots[0].grad_fn
    while node is not None and node is not loss and (name := operation(node)) in _LINEAR:
        if name in ("Mul", "Div") and shape_of(node):
            return False
        node = next((x for x, _ in node.next_functions if x is not None), None)
    return node is loss


def _moves_positions(node: Any) -> bool:
    """Whether it lengthens sequences or cuts off their start, as a prefix or a shift does."""
    name = operation(node)
    if name not in _MOVES or len(shape := shape_of(node)) != 3:
        return name == "Roll"
    if name == "Slice" and (axis_of(node, "dim") == 2 or not _private.saved(node, "start")):
        return False
    sources = (x for x in node.next_functions if x[0] and not hasattr(x[0], "variable"))
    return any(shape_of(*each)[:2] != shape[:2] for each in sources)


def _hidden_keys(node: Any) -> Tensor | None:
    """Of an attention's first positions, in a few examples: which keys each query cannot see."""
    if is_softmax := operation(node) in ("Softmax", "SafeSoftmax"):
        values = _private.saved(node, "result")
    elif "Attention" in node.name():
        masks = (_private.saved(node, name) for name in ("attn_mask", "attn_bias"))
        values = next((each for each in masks if each is not None), None)
    else:
        return None
    if type(values) not in PLAIN or values.dim() < 2 or values.shape[-1] != values.shape[-2]:
        return None
    corner = values[(*[slice(4)] * (values.dim() - 2), slice(_POSITIONS), slice(_POSITIONS))]
    return corner == 0 if is_softmax else corner < -1e3  # type: ignore[no-any-return]


def _are_later(hidden: Array) -> bool:
    """Whether in some example each query sees itself and nothing later."""
    positions = np.arange(hidden.shape[-1])
    ahead = positions - positions[:, None]
    return bool((hidden[..., ahead > 0].all(-1) & ~hidden[..., ahead == 0].all(-1)).any())
