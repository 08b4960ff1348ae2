"""What tells one Keras training from another: its weights, and its optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from smhook.adapter import Trainee
from smhook_tf import optimizers
from smhook_tf.tensors.backend import dense, is_on_host, to_numpy


class KerasTrainee(Trainee):
    """The model that Keras trains; else those of a loop, which change as they are seen."""

    def __init__(self, loop_models: Sequence[Any], loop_optimizers: Sequence[Any]) -> None:
        self.fitted: Any = None
        self._loop_models = loop_models
        self._loop_optimizers = loop_optimizers

    @property
    def models(self) -> Sequence[Any]:
        return self._loop_models if self.fitted is None else [self.fitted]

    @property
    def _optimizer(self) -> Any:
        found = [getattr(self.fitted, "optimizer", None), *self._loop_optimizers]
        return next((x for x in found if isinstance(x, keras.optimizers.Optimizer)), None)

    def weights(self) -> Mapping[str, Any]:
        """By their place, since Keras numbers its names through the whole process."""
        return {
            f"{place}/{variable.name}": variable
            for model in self.models[:1]
            for place, variable in enumerate(model.weights)
            if variable.trainable
        }

    def flat(self, tensor: Any) -> Any:
        """NumPy slices for nothing, where TensorFlow takes a millisecond."""
        if keras.backend.backend() != "tensorflow":
            return keras.ops.reshape(tensor, [-1])
        value = dense(tensor)
        return to_numpy(value).reshape(-1) if is_on_host(value) else keras.ops.reshape(value, [-1])

    def updates(self) -> int | None:
        optimizer = self._optimizer
        if optimizer is None:
            return None
        return optimizers.iterations(optimizer) // optimizers.batches_per_update(optimizer)

    def hyperparameters(self) -> Mapping[str, object]:
        models, found = self.models, dict[str, object]()
        if models:
            found["model"] = ", ".join(type(model).__name__ for model in models)
            found["parameters"] = sum(model.count_params() for model in models if model.built)
        for layer in (x for model in models for x in getattr(model, "layers", ())):
            if isinstance(layer, keras.layers.Dropout):
                found.setdefault("dropout", layer.rate)
        if (optimizer := self._optimizer) is not None:
            optimizer = optimizers.innermost(optimizer)
            found["optimizer"] = type(optimizer).__name__
            found["learning_rate"] = float(f"{optimizers.number(optimizer.learning_rate):.6g}")
            for name in ("weight_decay", "momentum", "beta_1", "beta_2", "clipnorm"):
                if isinstance(value := getattr(optimizer, name, None), int | float):
                    found[name] = value
        return found
