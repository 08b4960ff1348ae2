"""Showing the rules' probes what a Keras model did."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from smhook.adapter import Entry, Kind, Mode, OpenStep, users_line
from smhook.probes import ACTIVATIONS, LayerMode, Probes, sample_matrix, some_matrices
from smhook_tf import _private, optimizers
from smhook_tf.framework import tf
from smhook_tf.steps.names import Names
from smhook_tf.steps.objective import Objective
from smhook_tf.tensors.backend import is_on_host, to_numpy
from smhook_tf.watching.seen import Role, SeenTensor

_DROPOUTS = (keras.layers.Dropout, keras.layers.GaussianDropout, keras.layers.AlphaDropout)
_CLASSIFICATION_LOSSES = ("crossentropy", "hinge")


class Health:
    def __init__(self, probes: Probes, names: Names) -> None:
        self._probes = probes
        self._names = names
        self._objective = Objective(probes)
        #: The losses that gradients were taken of, and the global step that took them.
        self._losses: tuple[int, list[bytes]] = (-1, [])
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Those whose first update is under way: with their variables, rate, and whether unused.
        self.newcomers: list[tuple[Any, Sequence[Any], float, bool]] = []
        #: The `line` and the `epoch` of a `fit` that has not made an update yet.
        self.new_fit: dict[str, Any] | None = None
        self._examples = 0
        #: Whether `fit` is evaluating the data that it was given for validation.
        self.is_validating = False

    def rivals(self, step: OpenStep) -> None:
        """Several optimizers were applied, which is no rivalry if they served the same loss."""
        at, losses = self._losses
        if not (at == step.global_step and len(losses) > 1 and len(set(losses)) == 1):
            self._probes.rivals(step)

    def batch(self, step: OpenStep, inputs: Sequence[Any], batches: int | None) -> None:
        arrays = [_sliceable(x) for x in inputs if _is_numeric(x) and len(x.shape)]
        if arrays:
            self._probes.batch(step, arrays, arrays[0].shape[0], batches)
            self._objective.batch(step, arrays)
            rows = arrays[0].shape[0]
            if step.mode is Mode.TRAIN and batches:
                self._examples = max(self._examples, batches * rows)
            if inputs := [x for x in arrays if x.shape[0] == rows and 0 not in x.shape]:
                known: dict[str, Any] = {
                    "examples": self._examples,
                    "is_declared": self.is_validating,
                }
                self._probes.validation(step, inputs, None, users_line, **known)

    def look_at(
        self, step: OpenStep, named: Sequence[tuple[Entry | None, SeenTensor]], with_batch: bool
    ) -> None:
        """Feed the probes from one pass."""
        if self._losses[0] != step.global_step:
            self._losses = (step.global_step, [])
        losses = (x.value for _, x in named if x.role is Role.LOSS and _is_numeric(x.value))
        self._losses[1].extend(to_numpy(each).tobytes() for each in losses)
        outputs = [(entry, x) for entry, x in named if entry and x.role is Role.OUTPUT]
        self._activations(step, outputs)
        self._layer_modes(step, [each for _, each in outputs])
        if with_batch:
            inputs = [x.value for entry, x in named if entry and entry.info.kind is Kind.BATCH]
            self.batch(step, inputs, None)
        labels = [x for _, x in named if x.role is Role.LABELS]
        scores = [x for _, x in named if x.role is Role.SCORES]
        for each in (x for x in labels[:1] if _is_numeric(x.value)):
            self._probes.labels(step, _sliceable(each.value))
        for each in scores:
            self._logits(step, each)
        if step.mode is Mode.TRAIN:
            self._judge_objective(step, [each for _, each in outputs], labels, scores)
        compared = [pair for pair in zip(labels, scores, strict=True) if _classifies(pair[0].owner)]
        counts = {_count_classes(scores) for _, scores in compared if _is_numeric(scores.value)}
        if len(counts) == 1:
            self._probes.cross_entropy(step, counts.pop())
        # With several, there is no one set of classes to count.
        if len(compared) == 1 and all(_is_numeric(each.value) for each in compared[0]):
            self._probes.classes(step, *(_sliceable(each.value) for each in compared[0]))

    def parameters(
        self, step: OpenStep, models: Sequence[Any], given: Iterable[Any], got: Collection[Entry]
    ) -> None:
        """`given` went to an optimizer; `got` are the gradients that existed."""
        if not got:  # they could not be seen, which is no fault of the model's
            return
        entries = [(self._names.variable(x), x) for model in models for x in model.weights]
        parameters = [(e.name, x) for e, x in entries if e.info.kind is not Kind.BUFFER]
        self._probes.parameters(
            step,
            trainable=[name for name, variable in parameters if variable.trainable],
            frozen=[name for name, variable in parameters if not variable.trainable],
            optimized=[self._names.variable(variable).name for variable in given],
            with_gradient=[entry.info.source for entry in got if entry.info.source],
        )

    def _judge_objective(
        self,
        step: OpenStep,
        outputs: Sequence[SeenTensor],
        labels: Sequence[SeenTensor],
        scores: Sequence[SeenTensor],
    ) -> None:
        pairs = [
            x for x in zip(labels, scores, strict=True) if all(_is_numeric(y.value) for y in x)
        ]
        if compared := [each for _, each in pairs if len(each.value.shape)]:
            values = [_sliceable(each.value) for each in compared]
            self._objective.output(step, values, *self._maker_of(compared[0]))
        if self._objective.is_early():
            for given, made in pairs:
                self._objective.loss(step, given, made, self._maker_of(made)[0])
            if len(pairs) == 1:
                self._objective.tokens(step, pairs[0][0], outputs)

    def _maker_of(self, scores: SeenTensor) -> tuple[str | None, str | None]:
        """The path and the activation of the layer that made them."""
        layer = scores.context
        return (
            (None, None)
            if layer is None
            else (self._names.place(layer).layer, _activation_of(layer))
        )

    def overwrites(self, step: OpenStep, variables: Sequence[Any], values: Sequence[Any]) -> None:
        """`values` are those of an optimizer's `variables` before its update."""
        matrices = [pair for pair in zip(variables, values, strict=True) if len(pair[1].shape) > 1]
        samples = {
            self._names.variable(variable).name: sample_matrix(_sliceable(value))
            for variable, value in some_matrices(matrices)
        }
        self._probes.overwrite(step, samples)

    def introduce(self, optimizer: Any, variables: Sequence[Any]) -> None:
        """Before an update, if the optimizer may be new."""
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._probes.overwrite.forget()
            is_unused = optimizers.iterations(optimizer) < optimizers.batches_per_update(optimizer)
            rate = optimizers.number(optimizers.innermost(optimizer).learning_rate)
            self.newcomers.append((optimizers.innermost(optimizer), variables, rate, is_unused))

    def show_newcomers(self, step: OpenStep, loss: float | None) -> None:
        """After it, when their state has been made."""
        for optimizer, variables, rate, is_unused in self.newcomers:
            self._probes.optimizer(
                step,
                type(optimizer).__name__,
                [f"{place} {tuple(each.shape)}" for place, each in enumerate(variables)],
                rate=rate,
                loss=loss,
                is_blank=is_unused and any(len(each.shape) for each in optimizer.variables),
                is_plain=type(optimizer).__module__.startswith("keras."),
                **self.new_fit or {},
            )
        self.newcomers, self.new_fit = [], None

    def _activations(self, step: OpenStep, outputs: Sequence[tuple[Entry, SeenTensor]]) -> None:
        for entry, each in outputs:
            function = _activation_of(each.owner)
            if function in ACTIVATIONS and _is_numeric(each.value) and not each.is_final:
                axis = 1 if _has_channels_first(each.owner, each.value) else -1
                place = self._names.place(each.owner).details
                values = _sliceable(each.value)
                self._probes.activation(step, entry.name, str(function), values, axis, **place)

    def _layer_modes(self, step: OpenStep, outputs: Sequence[SeenTensor]) -> None:
        modes: dict[Any, LayerMode] = {}
        for each in outputs:
            layer = each.owner
            drops = isinstance(layer, _DROPOUTS) and getattr(layer, "rate", 0) > 0
            if (drops or isinstance(layer, keras.layers.BatchNormalization)) and (
                each.training is not None and not (layer in modes and modes[layer].training)
            ):
                place = self._names.place(layer)
                # A frozen batch norm uses its moving statistics whatever it is told.
                training = each.training and (drops or layer.trainable)
                modes[layer] = LayerMode(
                    str(place.layer), str(place.layer_type), training, not layer.trainable
                )
        if outputs:
            self._probes.layer_modes(step, modes.values())

    def _logits(self, step: OpenStep, scores: SeenTensor) -> None:
        loss, layer = scores.owner, scores.context
        options = getattr(loss, _private.LOSS_OPTIONS, None) or vars(loss)
        if options.get("from_logits") and layer is not None:
            function = _activation_of(layer)
            squashed_by = function if function in ("softmax", "sigmoid") else None
            path = self._names.place(layer).layer if squashed_by else None
            self._probes.logits(step, type(loss).__name__, squashed_by, path)


def _activation_of(layer: Any) -> str | None:
    """The function that made the layer's output, whether it is the layer or part of it."""
    if isinstance(layer, keras.layers.ReLU):
        is_plain = not layer.negative_slope and not layer.threshold
        return {None: "relu", 6: "relu6"}.get(layer.max_value) if is_plain else None
    if isinstance(layer, keras.layers.Softmax):
        return "softmax"
    # In a recurrent layer or the user's own, `activation` need not be applied last.
    is_built_in = type(layer).__module__.startswith("keras.")
    if not is_built_in or isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size"):
        return None
    return getattr(getattr(layer, "activation", None), "__name__", None)


def _has_channels_first(layer: Any, output: Any) -> bool:
    layout = getattr(layer, "data_format", None) or keras.config.image_data_format()
    is_dense = isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense)
    return layout == "channels_first" and len(output.shape) > 2 and not is_dense


def _kind_of(loss: Any) -> str:
    return f"{type(loss).__name__} {getattr(getattr(loss, 'fn', None), '__name__', '')}".lower()


def _classifies(loss: Any) -> bool:
    return any(word in _kind_of(loss) for word in _CLASSIFICATION_LOSSES)


def _count_classes(scores: SeenTensor) -> int:
    kind, shape = _kind_of(scores.owner), scores.value.shape
    if "crossentropy" not in kind or not len(shape):
        return 0
    return 2 if "binary" in kind else int(shape[getattr(scores.owner, "axis", -1)])


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fiuV"  # bfloat16 is of the last kind
    return isinstance(value, tf.Tensor) and (value.dtype.is_floating or value.dtype.is_integer)


def _sliceable(tensor: Any) -> Any:
    """NumPy slices for nothing; on a device, only the slice should be copied."""
    return to_numpy(tensor) if is_on_host(tensor) else tensor
