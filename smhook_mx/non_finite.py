"""Finding the first bad tensor, once a step's loss or gradient norm is NaN or infinite."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet import autograd
from mxnet.ndarray import NDArray

from smhook.adapter import Entry, OpenStep, Recorder
from smhook.probes import Origin, Probes
from smhook_mx.arrays import leaves
from smhook_mx.backend import to_numpy
from smhook_mx.models import Layer, Models, Parameter
from smhook_mx.passes import Receiver, Viewer

_PASSES_KEPT = 8
_MOST_SEARCHES = 3

#: Calls a block again, showing its tensors to a viewer.
Replay = Callable[[Layer, Sequence[Any], Viewer], object]


class _Pass(NamedTuple):
    layer: Layer
    arguments: Sequence[Any]
    result: Any


class NonFiniteSearch:
    """It keeps references to the step's batches and predictions, and copies nothing."""

    def __init__(self, recorder: Recorder, models: Models, replay: Replay) -> None:
        self._recorder = recorder
        self._models = models
        self._replay = replay
        self._passes: deque[_Pass] = deque(maxlen=_PASSES_KEPT)
        self._labels: deque[NDArray] = deque(maxlen=_PASSES_KEPT)
        self._searches = 0
        self._was_bad = False

    def saw_model(self, layer: Layer, arguments: Sequence[Any], result: Any) -> None:
        self._passes.append(_Pass(layer, arguments, result))

    def saw_loss(self, arguments: Sequence[Any]) -> None:
        self._labels.extend(leaves(arguments[1:2]))

    def forget(self) -> None:
        self._passes.clear()
        self._labels.clear()

    def check(
        self, step: OpenStep, loss: float, squares: Mapping[Parameter, float], is_scaled: bool
    ) -> None:
        """Call it before the update. Under a loss scaler, gradients overflow by design."""
        bad = [] if is_scaled else [x for x, square in squares.items() if not math.isfinite(square)]
        is_bad = bool(bad) or not math.isfinite(loss)
        is_new, self._was_bad = is_bad and not self._was_bad, is_bad
        if is_new and self._searches < _MOST_SEARCHES:
            self._searches += 1
            origin, entry = self._first_bad(loss, bad)
            info = entry and entry.info
            place = {"layer": info.layer, "layer_type": info.layer_type} if info else {}
            Probes.non_finite(step, origin, tensor=entry.name if entry else None, **place)

    def _first_bad(self, loss: float, gradients: list[Parameter]) -> tuple[Origin, Entry | None]:
        models = self._models
        for layer, arguments, _ in self._passes:
            for position, array in enumerate(leaves(arguments)):
                # Infinities in a batch may be a mask's, and are blamed only if they do harm.
                if np.isnan(to_numpy(array)).any():
                    return "batch", models.tensor(layer, False, position, position)
        if _any_bad(self._labels):
            return "batch", None
        for parameter in sorted(models.parameters.values(), key=lambda x: x.layer.order):
            if _any_bad(parameter.copies[:1]):
                return "weights", parameter.value
        for bad_pass in (each for each in self._passes if _any_bad(leaves(each.result))):
            return self._within(bad_pass)
        if not math.isfinite(loss):
            return "loss", self._recorder.catalog.entries.get("loss")
        return "backward", max(gradients, key=lambda x: x.layer.order).gradient

    def _within(self, bad_pass: _Pass) -> tuple[Origin, Entry]:
        layer, arguments, _ = bad_pass
        for position, array in enumerate(leaves(arguments)):
            if _any_bad([array]):
                return "batch", self._models.tensor(layer, False, position, position)
        viewer = _FirstBadOutput()
        if self._recorder.settings.incidents != "off":
            # As in prediction, so that no dropout mask is drawn and no running mean moves.
            with autograd.pause(train_mode=False):
                self._replay(layer, arguments, viewer)
        culprit, position = viewer.found or (layer, 0)
        return "forward", self._models.tensor(culprit, True, position, position)


class _FirstBadOutput:
    def __init__(self) -> None:
        self._asked = 0
        self._bad: dict[int, tuple[Layer, int]] = {}

    @property
    def found(self) -> tuple[Layer, int] | None:
        return self._bad[min(self._bad)] if self._bad else None

    def receiver(self, layer: Layer, is_output: bool, position: int) -> Receiver | None:
        self._asked = turn = self._asked + 1

        def look(array: NDArray) -> None:
            if _any_bad([array]):
                self._bad[turn] = (layer, position)

        return look if is_output else None


def _any_bad(arrays: Iterable[NDArray]) -> bool:
    return not all(np.isfinite(to_numpy(array)).all() for array in arrays)
