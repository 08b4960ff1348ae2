"""The tensors of a `tf.compat.v1` graph, and which of them a `run` computes anyway."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from smhook.adapter import Entry, Kind, Recorder, Signals, names, naming
from smhook_tf import _private

v1 = tf.compat.v1

_KINDS = {
    "losses": Kind.LOSS,
    "metrics": Kind.METRIC,
    "gradients": Kind.GRADIENT,
    "inputs": Kind.BATCH,
    "labels": Kind.LABEL,
    "outputs": Kind.PREDICTION,
    "predictions": Kind.PREDICTION,
}
#: Ops whose outputs `health` and `layers` take. Any other op's can be chosen by name or pattern.
_LAYER_OPS = frozenset(
    {"MatMul", "BiasAdd", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"}
    | {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Softmax"}
)
_UPDATE = re.compile(r"(Resource)?(Apply|SparseApply|Scatter)|AssignSub|AssignAdd")
_BOOKKEEPING = re.compile(r"(gradients|save|report_uninitialized_\w+|init)(_\d+)?(/|$)")
_OPAQUE = (tf.resource, tf.variant)


class Run(NamedTuple):
    #: The trainable variables that it changes.
    updated: list[Entry]
    tensors: dict[Entry, Any]


class SessionGraph:
    """Made in `begin`, the last moment at which the graph is whole and can still be read."""

    def __init__(
        self,
        recorder: Recorder,
        optimizers: Sequence[Any],
        applied: Sequence[tuple[Any, Any]],
        losses: Sequence[Any],
        added: Sequence[tuple[str, Any]],
    ) -> None:
        self._recorder = recorder
        self._graph = v1.get_default_graph()
        self.variables: dict[Entry, Any] = {}
        self.update_of: dict[Entry, Entry] = {}
        self.fixed_rates: dict[Entry, float] = {}
        self._tensors: dict[Entry, Any] = {}
        self._runs: dict[object, Run | None] = {}
        self._order = {op: index for index, op in enumerate(self._graph.get_operations())}
        added = [(name, each) for name, each in added if each.graph is self._graph]
        for collection, each in added:
            recorder.catalog.collection(collection).add_tensor_name(_name(each))
        self._declare_variables(optimizers)
        for collection, each in added:
            if not isinstance(each, tf.Variable):
                self._tensors[self._declare(each, _KINDS.get(collection, Kind.OUTPUT))] = each
        for gradient, variable in applied:
            if gradient is not None and variable.graph is self._graph:
                self._tensors[self._declare(variable, Kind.GRADIENT, "gradient/")] = gradient
        self._declare_rates(optimizers)
        marked = [each for name, each in added if name == "losses"]
        candidates = [x for x in losses if getattr(x, "graph", None) is self._graph]
        self._losses = list(dict.fromkeys(candidates or marked or v1.losses.get_losses()))
        self._declare_ops()

    def run_of(self, fetches: Any, feeds: Any) -> Run | None:
        """What can be taken from a `run` without making it do more. None if it is no step."""
        asked, fed = self._elements(fetches), frozenset(self._elements(list(feeds or ())))
        key = (*asked, fed)
        if key not in self._runs:
            self._runs[key] = self._work_out(asked, fed)
        return self._runs[key]

    def _work_out(self, asked: Sequence[Any], fed: frozenset[Any]) -> Run | None:
        ops = _upstream(asked, fed)
        changed = {op.inputs[0].op for op in ops if _UPDATE.match(op.type)}
        updated = [entry for entry in self.update_of if self.variables[entry].op in changed]
        if not updated and not fed and not any(op.type.startswith("IteratorGetNext") for op in ops):
            return None  # it takes no batch: it reads a variable, say, or saves a checkpoint

        def is_free(tensor: Any) -> bool:
            """A gradient is never computed for the hook; a loss is, if that has no effect."""
            parts = tf.nest.flatten(tensor, expand_composites=True)
            return all(part in fed or part.op in ops for part in parts[:1])

        def is_harmless(tensor: Any) -> bool:
            needed = _upstream([tensor], fed) - ops
            return not any(op.op_def.is_stateful or op.type == "Placeholder" for op in needed)

        tensors = {}
        for entry, tensor in self._tensors.items():
            may_compute = entry.info.kind in (Kind.LOSS, Kind.METRIC, Kind.SIGNAL) or (
                entry.name in self._chosen and entry.info.kind is not Kind.GRADIENT
            )
            if is_free(tensor) or (may_compute and is_harmless(tensor)):
                tensors[entry] = tensor
        losses = [each for each in self._losses if is_free(each) or is_harmless(each)]
        if losses:
            tensors[self._recorder.declare(names.LOSS, Kind.LOSS)] = losses
        if updated and not any(entry.info.kind is Kind.GRADIENT for entry in tensors):
            self._recorder.notice(
                "unseen gradients",
                "No gradients are stored: call hook.wrap_optimizer(optimizer) before minimize.",
            )
        return Run(updated, tensors)

    def _elements(self, given: Any) -> list[Any]:
        leaves = tf.nest.flatten(given, expand_composites=True)
        return [self._graph.as_graph_element(each) for each in leaves]

    @property
    def _chosen(self) -> set[str]:
        collections = self._recorder.catalog.collections.values()
        return {name for collection in collections for name in collection.tensor_names}

    def _declare_variables(self, optimizers: Sequence[Any]) -> None:
        trainable = {id(each) for each in v1.trainable_variables()}
        slots = {id(each) for optimizer in optimizers for each in optimizer.variables()}
        for variable in v1.global_variables():
            kind = Kind.OPTIMIZER if id(variable) in slots else Kind.BUFFER
            if id(variable) in trainable:
                kind = naming.kind_of_parameter(_name(variable).rpartition("/")[2])
            entry = self._declare(variable, kind)
            self.variables[entry] = variable
            if id(variable) in trainable:
                self.update_of[entry] = self._declare(variable, Kind.UPDATE, "update/")

    def _declare_rates(self, optimizers: Sequence[Any]) -> None:
        for index, optimizer in enumerate(optimizers):
            rates = (getattr(optimizer, x) for x in _private.V1_RATES if hasattr(optimizer, x))
            rate, name = next(rates, None), Signals.name_of_rate(index)
            if isinstance(rate, float | int):
                self.fixed_rates[self._recorder.declare(name, Kind.SIGNAL)] = rate
            elif tf.is_tensor(rate) and getattr(rate, "graph", None) is self._graph:
                entry = self._recorder.declare(name, Kind.SIGNAL)
                self._tensors[entry] = tf.convert_to_tensor(rate)

    def _declare_ops(self) -> None:
        catalog = self._recorder.catalog
        for op in self._order:
            if _BOOKKEEPING.match(op.name) or not self._graph.is_fetchable(op):
                continue
            for tensor in op.outputs:
                name = _name(tensor)
                if name in catalog.entries or name == names.LOSS or tensor.dtype in _OPAQUE:
                    continue
                is_named = name in self._chosen or any(
                    re.search(pattern, name)
                    for collection in catalog.collections.values()
                    for pattern in collection.include_regex
                )
                if op.type == "Placeholder" and tensor.shape.rank != 0:
                    self._tensors[self._declare(tensor, Kind.BATCH)] = tensor
                elif op.type in _LAYER_OPS or is_named:
                    self._tensors[self._declare(tensor, Kind.OUTPUT)] = tensor

    def _declare(self, tensor: Any, kind: Kind, prefix: str = "") -> Entry:
        name, op = _name(tensor), tensor.op
        if not prefix and name == names.LOSS:
            name = tensor.name  # `loss` is the step's
        layer = name.rpartition("/")[0] or name
        layer_type = None if isinstance(tensor, tf.Variable) else op.type
        return self._recorder.declare(
            prefix + name,
            kind,
            layer=layer,
            layer_type=layer_type,
            order=self._order.get(op),
            source=name if prefix else None,
            collections=["weights"] * (kind is Kind.BIAS and "bias" not in name.lower()),
        )


def _name(tensor: Any) -> str:
    return str(tensor.name.removesuffix(":0"))


def _upstream(elements: Iterable[Any], fed: frozenset[Any]) -> set[Any]:
    """The ops that must run to give these tensors or ops."""
    waiting = [getattr(each, "op", each) for each in elements if each not in fed]
    ops: set[Any] = set()
    while waiting:
        op = waiting.pop()
        if op not in ops:
            ops.add(op)
            waiting += [each.op for each in op.inputs if each not in fed] + op.control_inputs
    return ops
