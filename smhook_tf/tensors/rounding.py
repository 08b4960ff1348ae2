"""Returning a tensor from a graph without changing how the graph rounds.

Grappler regroups a run of additions, or of multiplications, wherever a partial result has only
one consumer. Returning that result would be a second, the run would be grouped otherwise, and
the twin would round unlike the user's graph. So the twin returns a copy of the run up to there.
"""

import functools
from typing import Any

from smhook_tf.framework import tf

_FAMILIES = {"Add": "sum", "AddV2": "sum", "AddN": "sum", "Mul": "product"}
#: Grappler removes these before it regroups. Each gradient passes an IdentityN in the optimizer.
_TRANSPARENT = ("Identity", "IdentityN", "StopGradient")
_FOLDED = ("Shape", "ShapeN", "Size", "Rank")


def detour(tensors: list[Any], may_grow: bool = False) -> list[Any]:
    """The same values. In a graph that `may_grow`, a tensor's one consumer may be still to come."""
    sources = [_source(each) if tf.is_symbolic_tensor(each) else None for each in tensors]
    # Found before any copy is made, since copies are consumers too.
    partial: set[Any] = set()
    waiting = [each.op for each in sources if each is not None]
    while waiting:
        op = waiting.pop()
        if op not in partial and _is_partial_result(op, may_grow):
            partial.add(op)
            waiting += [_source(each).op for each in op.inputs]

    def copy(tensor: Any) -> Any:
        op = _source(tensor).op
        if op not in partial:
            # An op that Grappler keeps, or it would merge the copy with the original.
            return tf.raw_ops.EnsureShape(input=tensor, shape=tensor.shape)
        terms = [copy(each) for each in op.inputs]
        return functools.reduce(tf.multiply if op.type == "Mul" else tf.add, terms)

    pairs = zip(tensors, sources, strict=True)
    return [copy(x) if source is not None and source.op in partial else x for x, source in pairs]


def _is_partial_result(op: Any, may_grow: bool) -> bool:
    family = _FAMILIES.get(op.type)
    if family is None or not op.outputs[0].dtype.is_floating:
        return False
    families = [_FAMILIES.get(each.type) for each in _consumers(op.outputs[0])]
    return families == [family] or (may_grow and not families)


def _consumers(tensor: Any) -> list[Any]:
    """An op is listed once for each of its inputs that this is."""
    found = []
    for op in dict.fromkeys(tensor.consumers()):
        places = [place for place, each in enumerate(op.inputs) if each is tensor]
        if op.type in _TRANSPARENT:
            found += [each for place in places for each in _consumers(op.outputs[place])]
        elif op.type not in _FOLDED:
            found += [op] * len(places)
    return found


def _source(tensor: Any) -> Any:
    while tensor.op.type in _TRANSPARENT:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
