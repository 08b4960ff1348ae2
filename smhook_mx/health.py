"""Showing the rules' probes what Gluon lets one see."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

from smhook.adapter import Array, Loaders, OpenStep
from smhook.probes import LayerMode, Probes, sample_rows, sample_units
from smhook_mx import _private
from smhook_mx.arrays import classic, leaves, unrecorded
from smhook_mx.backend import to_numpy
from smhook_mx.models import Layer, Models

_SOFTMAX_LOSS = gluon.loss.SoftmaxCrossEntropyLoss
_SIGMOID_LOSS = gluon.loss.SigmoidBinaryCrossEntropyLoss


class Health:
    """Call these on steps for which `Probes.due`."""

    def __init__(self, probes: Probes, models: Models) -> None:
        self._models = models
        self._probes = probes
        self._activations: list[tuple[Layer, str, Array, int]] = []
        self._last_model: Layer | None = None
        self._loaders = Loaders(gluon.data.DataLoader, _sizes_of)
        self.begin()

    def begin(self) -> None:
        self._activations.clear()
        self._layer_modes: dict[Layer, LayerMode] = {}
        self._has_batch = False
        self._backwards = 0

    def saw_activation(self, layer: Layer, name: str, output: NDArray) -> None:
        if output.ndim >= 2 and output.size:
            axis = _unit_axis(self._feeder_of(layer)) if output.ndim > 2 else -1
            with unrecorded():
                sample = to_numpy(sample_units(classic(output), axis))
            self._activations.append((layer, name, sample, axis))

    def after_model(self, step: OpenStep, model: Layer, arguments: Sequence[Any]) -> None:
        self._last_model = model
        for layer, name, sample, axis in self._activations:
            if self._is_hidden(layer):
                place = self._named_for(layer).place.details
                self._probes.activation(step, name, str(layer.activation), sample, axis, **place)
        self._activations.clear()
        for layer in self._layers_of(model):
            if _depends_on_mode(layer.block):
                name, layer_type = layer.path or layer.name, type(layer.block).__name__
                training, frozen = autograd.is_training(), not autograd.is_recording()
                self._layer_modes[layer] = LayerMode(name, layer_type, training, frozen)
        self._probes.layer_modes(step, self._layer_modes.values())
        inputs = [x for x in leaves(arguments) if x.stype == "default" and x.ndim]
        if inputs and not self._has_batch and autograd.is_recording():
            self._has_batch = True
            rows, count = inputs[0].shape[0], self._loaders.counter_for(inputs[0])
            with unrecorded():
                self._probes.batch(step, [classic(x) for x in inputs], rows, count=count)

    def after_loss(self, step: OpenStep, loss: gluon.loss.Loss, arguments: Sequence[Any]) -> None:
        for labels in (x for x in leaves(arguments[1:2]) if x.stype == "default"):
            with unrecorded():
                self._probes.labels(step, classic(labels))
        if not isinstance(loss, _SOFTMAX_LOSS | _SIGMOID_LOSS) or len(arguments) < 2:
            return
        scores, labels = map(classic, arguments[:2])
        is_binary = isinstance(loss, _SIGMOID_LOSS)
        axis = -1 if is_binary else _private.class_axis(loss)
        self._probes.cross_entropy(step, 2 if is_binary else scores.shape[axis])
        with unrecorded():
            self._probes.classes(step, labels, scores)
            if is_binary and _private.takes_probabilities(loss):
                return
            last = self._last_layer()
            if is_binary:
                squashed_by = "sigmoid" if last and last.activation == "sigmoid" else None
            else:
                squashed_by = "softmax" if _are_probabilities(scores, axis) else None
        place = self._named_for(last).path if last and squashed_by else None
        self._probes.logits(step, type(loss).__name__, squashed_by, place)

    def before_backward(self, step: OpenStep, has_updated: bool) -> None:
        self._backwards += 1
        if self._backwards > 1:
            self._look_for_rivals(step)
            return
        parameters = self._models.parameters.values()
        adding = (x for x in parameters if x.gluon_parameter.grad_req == "add" and x.gradients)
        # A Trainer marks the gradients that it has used as no longer fresh.
        used = (classic(x.gradients[0]) for x in adding if not x.has_fresh_gradient)
        with unrecorded():
            are_stale = has_updated and any(gradient.norm().asscalar() for gradient in used)
        self._probes.stale_gradients(step, are_stale)

    def _look_for_rivals(self, step: OpenStep) -> None:
        """Between or after several passes: a loss has reached some Trainers and not the others."""
        parameters = self._models.parameters.values()
        waiting = {x.trainer for x in parameters if x.has_fresh_gradient} - {None}
        if 0 < len(waiting) < len(self._models.trainers()):
            self._probes.rivals(step)

    def after_step(self, step: OpenStep, reached: set[str]) -> None:
        if self._backwards > 1:
            self._look_for_rivals(step)
        parameters = [x for x in self._models.parameters.values() if not x.is_buffer]
        trainable = [x for x in parameters if x.is_trainable]
        by_hand = not self._models.trainers()
        self._probes.parameters(
            step,
            trainable=[x.value.name for x in trainable],
            frozen=[x.value.name for x in parameters if not x.is_trainable],
            optimized=[x.value.name for x in trainable if by_hand or x.trainer is not None],
            with_gradient=reached,
        )

    def _layers_of(self, model: Layer) -> list[Layer]:
        layers = (x for x in self._models.layers.values() if x is model or x.is_within(model))
        return sorted(layers, key=lambda layer: layer.order)

    def _last_layer(self) -> Layer | None:
        layers = self._layers_of(self._last_model) if self._last_model else []
        last = next((x for x in reversed(layers) if x.has_run and _computes(x.block)), None)
        fused = last and getattr(last.block, "act", None)
        return self._models.layers.get(id(fused), last)

    def _with_parameters(self, beside: Layer) -> list[Layer]:
        owners = dict.fromkeys(each.layer for each in self._models.parameters.values())
        return [layer for layer in owners if layer.model == beside.model]

    def _named_for(self, layer: Layer) -> Layer:
        """The Dense or Conv that an activation is fused into; else the layer itself."""
        owners = self._with_parameters(layer)
        return next((x for x in owners if getattr(x.block, "act", None) is layer.block), layer)

    def _feeder_of(self, activation: Layer) -> gluon.Block | None:
        if (fused_into := self._named_for(activation)) is not activation:
            return fused_into.block
        earlier = [x for x in self._with_parameters(activation) if x.order < activation.order]
        return max(earlier, key=lambda layer: layer.order).block if earlier else None

    def _is_hidden(self, activation: Layer) -> bool:
        return any(
            layer.order > activation.order and not activation.is_within(layer)
            for layer in self._with_parameters(activation)
        )


def _sizes_of(loader: gluon.data.DataLoader) -> tuple[int, int]:
    return _private.batch_size_of(_private.batch_sampler(loader)), len(_private.dataset(loader))


def _unit_axis(feeder: gluon.Block | None) -> int:
    """Convolutions and batch norms say where their channels are."""
    options = _private.options_of(feeder)
    return int(options["layout"].index("C") if "layout" in options else options.get("axis", -1))


def _computes(block: gluon.Block) -> bool:
    """False for a mere container."""
    return bool(_private.own_parameters(block) or not _private.children(block))


def _depends_on_mode(block: gluon.Block) -> bool:
    if isinstance(block, gluon.nn.Dropout):
        return bool(_private.dropout_rate(block) > 0)
    is_batch_norm = isinstance(block, gluon.nn.BatchNorm)
    return is_batch_norm and not _private.options_of(block)["use_global_stats"]


def _are_probabilities(scores: NDArray, axis: int) -> bool:
    if scores.ndim < 2 or scores.shape[axis] < 2 or axis % scores.ndim == 0:
        return False
    sample = sample_rows(scores).astype("float32", copy=False)
    sums = to_numpy(sample.sum(axis=axis))
    return bool(np.allclose(sums, 1, atol=1e-2) and sample.min().asscalar() >= 0)
