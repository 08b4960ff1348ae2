"""Seeing inside a hybridized block, whose children are called only once, with symbols."""

import ctypes
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mxnet import gluon
from mxnet.base import NDArrayHandle
from mxnet.ndarray import CachedOp, NDArray
from mxnet.symbol import Symbol

from smhook_mx import _private
from smhook_mx.arrays import leaves


class Port(NamedTuple):
    """One input or output of one call of a child."""

    block: gluon.Block
    is_output: bool
    position: int


class CannotWatch(Exception):
    """Why a block's inside cannot be seen."""


class TwinGraph:
    """A second compiled copy of the block's graph, which reports its operators' outputs.

    MXNet cannot take an op hook off again, and misreports under `static_alloc`. So the block's
    own operator is left alone, for the steps that save nothing.
    """

    def __init__(self, block: gluon.HybridBlock) -> None:
        self._block = block
        #: In the order in which the children finished.
        self.ports: list[Port] = []
        self._names: dict[str, list[int]] = {}
        self._input_names: list[str] = []
        self._labels: set[str] = set()
        self._report: Callable[[str, NDArray], None] | None = None
        self._error: BaseException | None = None

    def build(self, arguments: Sequence[Any]) -> None:
        """Trace the block again. The caller passes each child's call on to `saw_call`."""
        block = self._block
        if isinstance(block, gluon.SymbolBlock) or _private.partitioner(block):
            raise CannotWatch("its graph was not traced from Python")
        (inputs, graph), operator = _private.trace_again(block, arguments)
        if _structure(graph) != _structure(_private.graph(block)[1]):
            raise CannotWatch("tracing it again gives another graph")
        self._input_names = [symbol.name for symbol in inputs]
        self._operator: CachedOp = operator
        _private.register_op_hook(operator)(self._on_operator)

    def saw_call(self, block: gluon.Block, arguments: Sequence[Any], result: Any) -> None:
        for is_output, symbols in enumerate((arguments, result)):
            for position, symbol in enumerate(leaves(symbols, Symbol)):
                if len(symbol.list_outputs()) == 1:
                    self._names.setdefault(self._label(symbol), []).append(len(self.ports))
                self.ports.append(Port(block, bool(is_output), position))

    def _label(self, symbol: Symbol) -> str:
        """The name under which the op hook will report it. Gluon's own names can repeat."""
        if symbol.name not in self._labels and symbol.get_children() is not None:
            self._labels.add(label := f"smhook{len(self._labels)}")
            _private.set_attributes(symbol)(name=label)
        return _uniform(symbol.list_outputs()[0])

    def run(
        self,
        call: Callable[[], Any],
        arguments: Sequence[Any],
        report: Callable[[list[int], NDArray], None],
    ) -> Any:
        """Make the block's call with this operator. `report` gets each array, with its ports."""

        def report_by_name(name: str, array: NDArray) -> None:
            if ports := self._names.get(_uniform(name)):
                report(ports, array)

        for name, array in zip(self._input_names, leaves(arguments), strict=False):
            report_by_name(name, array)
        self._report = report_by_name
        try:
            with _private.running_with(self._block, self._operator):
                result = call()
        finally:
            self._report = None
        error, self._error = self._error, None
        if error is not None:
            raise error
        return result

    def _on_operator(self, name: bytes, operator_type: bytes, handle: int) -> None:
        # Wrapped even if unwanted, as in the backward pass: that is what frees the handle.
        array = NDArray(ctypes.cast(handle, NDArrayHandle), writable=False)
        if self._report is not None and self._error is None:
            try:
                self._report(name.decode(), array)
            except BaseException as error:  # C++ is calling, and would drop it
                self._error = error


def _uniform(name: str) -> str:
    """An operator's unnamed first output is "x_output" to a symbol, and "x_0" to the op hook."""
    return re.sub(r"_output(\d*)$", lambda match: f"_{match[1] or 0}", name)


def _structure(graph: Symbol) -> Any:
    """All that decides what the graph computes: everything but its operators' names."""

    def unnamed(described: dict[str, Any]) -> Any:
        return [essence(node) for node in described["nodes"]], described["heads"]

    def essence(node: dict[str, Any]) -> Any:
        if node["op"] == "null":  # a variable, whose shape the first trace may not have known
            return node["name"]
        subgraphs = [unnamed(each) for each in node.get("subgraphs", ())]
        inputs = [each[:2] for each in node["inputs"]]  # the third number counts traces
        return node["op"], node.get("attrs"), inputs, subgraphs

    return unnamed(json.loads(graph.tojson()))
