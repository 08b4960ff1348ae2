"""Running a block so that what goes into and out of its children can be seen."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from mxnet.ndarray import NDArray

from smhook.adapter import Recorder
from smhook_mx import _private
from smhook_mx.arrays import leaves
from smhook_mx.hybrid import CannotWatch, TwinGraph
from smhook_mx.models import Layer, Models

#: Takes an array at the moment when it is made. Its memory may be reused after that.
Receiver = Callable[[NDArray], None]


class Viewer(Protocol):
    def receiver(self, layer: Layer, is_output: bool, position: int) -> Receiver | None:
        """Asked once for each input and output of each call, in the order of the calls."""


class _State(threading.local):
    is_inside = False
    viewer: Viewer | None = None
    twin_in_making: TwinGraph | None = None


class Passes:
    """Runs a block, and shows a viewer the tensors of the registered blocks within."""

    def __init__(self, recorder: Recorder, models: Models) -> None:
        self._recorder = recorder
        self._models = models
        self.state = _State()
        self._twins: dict[Layer, tuple[object, TwinGraph | None]] = {}
        self._twin_for = recorder.guard("tracing a hybridized block", self._find_twin)

    def run(
        self,
        call: Callable[..., Any],
        layer: Layer,
        arguments: Sequence[Any],
        viewer: Viewer | None,
    ) -> Any:
        """Call an outermost block."""
        state = self.state
        state.is_inside, state.viewer = True, viewer
        try:
            return self.run_inner(call, layer, arguments)
        finally:
            state.is_inside, state.viewer = False, None

    def run_inner(self, call: Callable[..., Any], layer: Layer, arguments: Sequence[Any]) -> Any:
        block, viewer, twin_in_making = layer.block, self.state.viewer, self.state.twin_in_making
        inputs = leaves(arguments) if viewer is not None else []
        if viewer is None or not inputs:  # symbols come here too
            result = call(block, *arguments)
            if twin_in_making is not None:
                twin_in_making.saw_call(block, arguments, result)
        else:
            _show(viewer, layer, False, inputs)
            result = self._call_watching(call, layer, arguments, viewer)
            _show(viewer, layer, True, leaves(result))
        self._models.has_run(layer)
        return result

    def _call_watching(
        self, call: Callable[..., Any], layer: Layer, arguments: Sequence[Any], viewer: Viewer
    ) -> Any:
        block = layer.block
        if not (_private.is_hybridized(block) and _private.children(block)):
            return call(block, *arguments)
        if _private.operator(block) is None:
            _private.build(block)(*arguments)  # as the call itself would
        twin = self._twin_for(layer, arguments)
        if twin is None:
            return call(block, *arguments)
        layers = [self._models.layers[id(port.block)] for port in twin.ports]
        waiting = {
            index: receiver
            for index, port in enumerate(twin.ports)
            if (receiver := viewer.receiver(layers[index], port.is_output, port.position))
        }
        if not waiting:
            return call(block, *arguments)

        def report(indices: list[int], array: NDArray) -> None:
            for index in indices:
                if index in waiting:
                    waiting.pop(index)(array)

        result = twin.run(lambda: call(block, *arguments), arguments, report)
        if waiting:
            lost = dict.fromkeys(layers[index].name for index in waiting)
            self._say_lost(layer, ", ".join(lost), "they are not in the graph that runs")
        return result

    def _find_twin(self, layer: Layer, arguments: Sequence[Any]) -> TwinGraph | None:
        block = layer.block
        if _private.has_op_hook(block):
            self._say_lost(layer, "its children", "it has an op hook of its own")
            return None
        if self._twins.get(layer, (None,))[0] is not _private.operator(block):
            self._twins[layer] = (_private.operator(block), None)
            twin = self.state.twin_in_making = TwinGraph(block)
            try:
                twin.build(arguments)
                self._twins[layer] = (_private.operator(block), twin)
            except CannotWatch as reason:
                self._say_lost(layer, "its children", str(reason))
            finally:
                self.state.twin_in_making = None
        return self._twins[layer][1]

    def _say_lost(self, layer: Layer, which: str, why: str) -> None:
        self._recorder.notice(
            f"hybridized:{layer.name}",
            f"{layer.name} is hybridized, and some inputs and outputs of {which} are not stored: "
            f"{why}. To have them, call hybridize(False).",
        )


def _show(viewer: Viewer, layer: Layer, is_output: bool, arrays: list[NDArray]) -> None:
    for position, array in enumerate(arrays):
        if receiver := viewer.receiver(layer, is_output, position):
            receiver(array)
