"""Finding the first bad tensor, once a step's loss or gradient norm is NaN or infinite."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mxnet import autograd
from mxnet.ndarray import NDArray

from smhook.adapter import Blame, Entry, FirstNaN, OpenStep, Recorder
from smhook_mx.arrays import leaves
from smhook_mx.models import Layer, Models, Parameter
from smhook_mx.passes import Passes, Receiver

_PASSES_KEPT = 8


class NonFiniteSearch:
    """It keeps references to the step's batches and predictions, and copies nothing."""

    def __init__(self, recorder: Recorder, models: Models, passes: Passes) -> None:
        self._first_nan = FirstNaN(recorder)
        self._recorder = recorder
        self._models = models
        self._passes = passes
        #: Each model that ran, with its arguments and its result.
        self._calls: deque[tuple[Layer, Sequence[Any], Any]] = deque(maxlen=_PASSES_KEPT)
        self._labels: deque[NDArray] = deque(maxlen=_PASSES_KEPT)

    def saw_model(self, layer: Layer, arguments: Sequence[Any], result: Any) -> None:
        self._calls.append((layer, arguments, result))

    def saw_loss(self, arguments: Sequence[Any]) -> None:
        self._labels.extend(leaves(arguments[1:2]))

    def forget(self) -> None:
        self._calls.clear()
        self._labels.clear()

    def check(
        self, step: OpenStep, loss: float, squares: Mapping[Parameter, float], is_scaled: bool
    ) -> None:
        """Call it before the update. Under a loss scaler, gradients overflow by design."""
        bad = [] if is_scaled else [x for x, square in squares.items() if not math.isfinite(square)]
        if not self._first_nan.is_news(bool(bad) or not math.isfinite(loss)):
            return
        models = self._models
        batch: list[tuple[Entry | None, NDArray]] = [
            (models.tensor(layer, False, position, position), array)
            for layer, arguments, _ in self._calls
            for position, array in enumerate(leaves(arguments))
        ]
        batch += [(None, labels) for labels in self._labels]
        in_order = sorted(models.parameters.values(), key=lambda each: each.layer.order)
        weights = [(each.value, each.copies[0]) for each in in_order if each.copies]
        blame = self._first_nan.in_forward_pass(batch, weights, self._first_bad_output())
        if blame is None and math.isfinite(loss):
            blame = Blame.on_gradient(each.gradient for each in bad)
        (blame or Blame("loss", "loss")).record(step)

    def _first_bad_output(self) -> Iterator[tuple[Entry, NDArray]]:
        is_bad = self._first_nan.is_bad
        for layer, arguments, result in self._calls:
            for array in filter(is_bad, leaves(result)):
                viewer = _FirstBadOutput(is_bad)
                if self._recorder.settings.incidents != "off":
                    # As in prediction, so that no dropout mask is drawn and no running mean moves.
                    with autograd.pause(train_mode=False):
                        self._passes.run(_forward, layer, arguments, viewer)
                culprit, position = viewer.bad[min(viewer.bad)] if viewer.bad else (layer, 0)
                yield self._models.tensor(culprit, True, position, position), array
                return


def _forward(block: Any, *inputs: Any) -> Any:
    return block.forward(*inputs)


class _FirstBadOutput:
    def __init__(self, is_bad: Callable[[NDArray], bool]) -> None:
        self._is_bad, self._asked = is_bad, 0
        #: By their turn, since a hybridized block reports in any order.
        self.bad: dict[int, tuple[Layer, int]] = {}

    def receiver(self, layer: Layer, is_output: bool, position: int) -> Receiver | None:
        self._asked = turn = self._asked + 1

        def look(array: NDArray) -> None:
            if self._is_bad(array):
                self.bad[turn] = (layer, position)

        return look if is_output else None
