"""The adapter's side of the rules: it shows tensors and facts, and a few numbers are stored."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.model.mode import Mode
from smhook.probes.classes import MOST_CLASSES, confusion_matrix
from smhook.rules.units import RESPONSIVE, UnitWindow, responsive_share
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.samples import sample_batch, sample_rows, sample_units
from smhook.values.statistics import Array

_DEAD_BELOW = 0.01
_MOST_CHANGES = 32
_REPEATS = 3


class LayerMode(NamedTuple):
    """A layer that behaves differently in training: dropout above 0, or running statistics."""

    layer: str
    layer_type: str
    training: bool
    #: Whether it belongs to a part of the model that is frozen on purpose.
    frozen: bool = False


class Probes(Listener):
    """Call these on a step for which `due` is true; `non_finite` and `short_batch` on any.

    Tensors are the framework's own, detached, or NumPy arrays. They are sampled and copied at
    once, and read with the step's other values.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.attempt_began()
        recorder.add_listeners([self])

    def attempt_began(self) -> None:
        self._windows: dict[str, UnitWindow] = {}
        self._classes: dict[Mode, tuple[int, Array]] = {}
        self._looks: dict[object, int] = {}
        self._said: dict[object, tuple[int, object]] = {}
        self._reached: set[str] = set()
        self._optimized: set[str] = set()
        self._checksum, self._repeats = -1, 0
        self._batches: dict[int, float | None] = {}

    @staticmethod
    def due(step: OpenStep) -> bool:
        return Kind.PROBE in step.plan.kinds

    def activation(
        self, step: OpenStep, name: str, function: str, output: Any, unit_axis: int, **place: Any
    ) -> None:
        """The output of a hidden activation, on a training step.

        `name` is the output's name, or any stable one if it is not stored. `function` is one of
        ACTIVATIONS. `place` has `layer`, `layer_type`, `order` and `model`, as in TensorInfo.
        """
        if step.mode is not Mode.TRAIN or len(output.shape) < 2 or 0 in tuple(output.shape):
            return

        def measure(sample: Array) -> None:
            shares = responsive_share(sample.astype(np.float32), *RESPONSIVE[function], unit_axis)
            if not function.startswith("relu"):
                self._store(step, names.SATURATED + name, 1 - shares.mean(), source=name, **place)
                return
            window = self._windows.setdefault(name, UnitWindow()).add(shares, len(sample))
            dead = (window < _DEAD_BELOW).mean()
            self._store(step, names.DEAD + name, dead, source=name, **place)

        self._on_host(step, [sample_units(output, unit_axis)], measure)

    def batch(
        self,
        step: OpenStep,
        inputs: Sequence[Any],
        rows: int,
        batches: float | None = None,
        count: Callable[[int], float | None] | None = None,
    ) -> None:
        """The model's inputs on a training step, of the first micro-batch if there are several.

        `rows` is the batch size. `batches` is how many batches of this size the data is known
        to hold: 1 means that this is all of it. If that is slow to find out, `count(rows)` is
        asked instead: once, and only if a batch comes again and again.
        """
        if step.mode is not Mode.TRAIN or not inputs:
            return

        def fingerprint(*samples: Array) -> None:
            checksum = 0
            for sample in samples:
                checksum = zlib.crc32(sample.tobytes(), checksum)
            # A sample of a sparse batch may be all zeros, like that of any other.
            if any(sample.size and sample.min() != sample.max() for sample in samples):
                self._store(step, names.FINGERPRINT, checksum)
                self._store(step, names.BATCH_ROWS, rows)
                self._repeats = self._repeats + 1 if checksum == self._checksum else 0
                self._checksum = checksum
                is_stuck = self._repeats >= _REPEATS and batches is None
                if is_stuck and count is not None and rows not in self._batches:
                    self._batches[rows] = count(rows)
                if (known := self._batches.get(rows) if is_stuck else batches) is not None:
                    self._store(step, names.BATCHES, known)

        self._on_host(step, [sample_batch(each) for each in inputs[:4]], fingerprint)

    def short_batch(self, step: OpenStep, share: float) -> None:
        """On any training step: its batch is only this share of the one before."""
        step.scalar(self._recorder.declare(names.SHORT_BATCH, Kind.SIGNAL), share)

    def classes(self, step: OpenStep, labels: Any, scores: Any) -> None:
        """What a classification loss compared, an example a row. Anything else is passed over."""
        shapes = tuple(labels.shape), tuple(scores.shape)
        if any(not 1 <= len(x) <= 2 or max(x[1:], default=1) > MOST_CLASSES for x in shapes):
            return

        def count(labels: Array, scores: Array) -> None:
            matrix = confusion_matrix(labels, scores)
            if matrix is None:
                return
            batches, total = self._classes.pop(step.mode, (0, matrix * 0))
            total = total + matrix if total.shape == matrix.shape else matrix
            if self._is_turn((names.CLASSES, step.mode)):
                step.note(names.CLASSES, counts=total.tolist(), batches=batches + 1)
            else:
                self._classes[step.mode] = (batches + 1, total)

        self._on_host(step, [sample_rows(labels), sample_rows(scores)], count)

    def parameters(
        self,
        step: OpenStep,
        *,
        trainable: Iterable[str],
        frozen: Iterable[str],
        optimized: Iterable[str],
        with_gradient: Iterable[str],
        spare: Iterable[str] = (),
    ) -> None:
        """The registered parameters by stored name, at the end of a training step.

        `optimized` are those that some optimizer holds; `with_gradient` those that got one.
        `spare` ones only make one of a module's several results, which the loss leaves aside.
        """
        self._optimized.update(optimized)
        self._reached.update(with_gradient)
        trainable = list(trainable)
        state = {
            "frozen": list(frozen),
            "outside_optimizer": [name for name in trainable if name not in self._optimized],
            "without_gradient": [name for name in trainable if name not in self._reached],
        }
        if spare := list(spare):
            state["spare"] = spare
        self._note_change(step, names.PARAMETERS, state)

    def stale_gradients(self, step: OpenStep, are_stale: bool) -> None:
        """Whether the step's backward pass added to gradients that an update had already used."""
        self._store(step, names.STALE_GRADIENTS, are_stale)

    def rivals(self, step: OpenStep) -> None:
        """One model's loss ran through another, which is trained on a loss of its own."""
        self._store(step, names.RIVALS, 1)

    def cross_entropy(self, step: OpenStep, classes: int) -> None:
        """The loss is a cross-entropy among so many classes, or has one as a term."""
        if classes > 1:
            self._store(step, names.CLASS_COUNT, classes)

    def moving_loss(self, step: OpenStep, cause: names.Motion | None) -> None:
        """Why the loss need not fall. With None it has a fixed teacher or sum, which may change."""
        self._note_change(step, names.MOVING_LOSS, {"cause": cause})

    def layer_modes(self, step: OpenStep, layers: Iterable[LayerMode]) -> None:
        """The dropout and batch-norm layers of the models that ran, in execution order."""
        layers = list(layers)
        is_training = step.mode is Mode.TRAIN
        wrong = [x for x in layers if x.training != is_training and not (is_training and x.frozen)]
        state = {"layers": len(layers), "wrong": [[x.layer, x.layer_type] for x in wrong]}
        self._note_change(step, names.LAYER_MODES, state, key=step.mode)

    def logits(
        self, step: OpenStep, loss: str, squashed_by: str | None, layer: str | None = None
    ) -> None:
        """A loss that takes logits, and "softmax" or "sigmoid" if that function made its input."""
        state = {"loss": loss, "function": squashed_by, "layer": layer}
        self._note_change(step, names.SQUASHED_LOGITS, state, key=loss)

    def replicas(
        self, step: OpenStep, mode_step: int, worker: str, differing: Sequence[str]
    ) -> None:
        """The replicated parameters that differed from `worker`'s at a training step, if any."""
        if self._changed((names.REPLICAS, worker if differing else None), bool(differing)):
            step.note(names.REPLICAS, step=mode_step, worker=worker, differing=list(differing))

    def trees(self, step: OpenStep, depth: int, depth_limit: int, leaves: float, rows: int) -> None:
        """A round's deepest tree, `max_depth`, its mean count of leaves, and the training rows.

        `depth_limit` and `rows` are 0 where there is none, or it is not known.
        """
        self._store(step, names.TREE_DEPTH, depth)
        self._store(step, names.TREE_DEPTH_LIMIT, depth_limit)
        self._store(step, names.TREE_LEAVES, leaves)
        self._store(step, names.TREE_ROWS, rows)

    def importance(self, step: OpenStep, total_gain: Mapping[str, float], features: int) -> None:
        """The gain of each feature used so far, and how many features the data has."""
        total = sum(total_gain.values())
        if total > 0 and self._is_turn(names.IMPORTANCE):
            top = sorted(total_gain.items(), key=lambda item: -item[1])[:10]
            shares = [[name, gain / total] for name, gain in top]
            step.note(names.IMPORTANCE, shares=shares, features=features)

    @staticmethod
    def non_finite(
        step: OpenStep,
        origin: names.Origin,
        *,
        layer: str | None = None,
        layer_type: str | None = None,
        tensor: str | None = None,
        operation: str | None = None,
        detail: str | None = None,
        **more: Any,
    ) -> None:
        """A real NaN or infinity, on any rank. `detail` is a sentence for the finding's message."""
        place = {"layer": layer, "layer_type": layer_type, "tensor": tensor, "operation": operation}
        step.note(names.NON_FINITE, origin=origin, detail=detail, **place, **more)

    def _on_host(self, step: OpenStep, tensors: list[Any], use: Callable[..., None]) -> None:
        if all(isinstance(tensor, np.ndarray) for tensor in tensors):
            use(*tensors)
        else:
            step.on_host(tensors, use)

    def _store(self, step: OpenStep, name: str, value: Any, **details: Any) -> None:
        step.scalar(self._recorder.declare(name, Kind.PROBE, **details), float(value))

    def _is_turn(self, key: object) -> bool:
        """True for the first 32 calls, then 16 times for each doubling: notes must stay rare."""
        looks = self._looks[key] = self._looks.get(key, 0) + 1
        return looks % (1 << max(looks.bit_length() - 5, 0)) == 0

    def _changed(self, key: object, state: object) -> bool:
        changes, said = self._said.get(key, (0, None))
        if state == said or changes >= _MOST_CHANGES:
            return False
        self._said[key] = (changes + 1, state)
        return True

    def _note_change(
        self, step: OpenStep, kind: str, state: dict[str, Any], key: object = None
    ) -> None:
        if self._changed((kind, key), state):
            step.note(kind, **state)
