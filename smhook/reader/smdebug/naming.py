"""Kinds, layers and order, worked out from smdebug's names. It stored none of them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from smhook.values.info import Kind, TensorInfo

_TABLES = ("feature_importance/", "average_shap/", "full_shap/", "trees/", "hyperparameters/")
_BY_NAME = {
    "loss": Kind.LOSS,
    "labels": Kind.LABEL,
    "predictions": Kind.PREDICTION,
    "batch": Kind.SCALAR,  # Keras's batch counter, which smdebug filed under metrics
    "inputs": Kind.BATCH,
    "model_input": Kind.BATCH,
}
_BY_COLLECTION = {
    "metrics": Kind.METRIC,
    "optimizer_variables": Kind.OPTIMIZER,
    "losses": Kind.LOSS,
}
_PARAMETERS = (Kind.WEIGHT, Kind.BIAS, Kind.BUFFER)
_BIASES = re.compile(r"bias|^beta$")
_BUFFERS = re.compile(r"^(running|moving)_")
_ACTIVATIONS = ("LeakyReLU", "PReLU", "ReLU", "GELU", "Sigmoid", "Tanh", "LogSoftmax", "Softmax")
_LAYER_TYPES = (*_ACTIVATIONS, "Dropout", "BatchNorm", "LayerNorm", "Embedding")

_MODULE_TENSOR = re.compile(r"(?P<layer>.+)_(?P<side>input|output)_(?P<place>\d+)")
_KERAS_TENSOR = re.compile(r"(?P<layer>.+)/(?P<side>input|output)s(_\d+)?")
_KERAS_VARIABLE = re.compile(r"(.+/)?weights/(?P<layer>.+)/(?P<leaf>[^/]+?)(:\d+)?")
_KERAS_GRADIENT = re.compile(r"gradients/(?P<layer>.+)/(?P<leaf>[^/]+?)(:\d+)?Grad")
_TORCH_PARAMETER = re.compile(r"((?P<layer>.+)\.)?(?P<leaf>[^.]+)")
_MXNET_PARAMETER = re.compile(r"(?P<layer>.+?)_(?P<leaf>(running_|moving_)?[^_]+)")
_PARAMETER_ENDING = re.compile(r"[._](weight|bias|gamma|beta|running_mean|running_var)$")
_WRAPPERS = re.compile(r"^((module|_orig_mod)(\.|$))+")


def infer(
    names: Sequence[str], framework: str, collections_of: Callable[[str], tuple[str, ...]]
) -> dict[str, TensorInfo]:
    """`names` are in the order in which they were written."""
    namer = _Namer(names, framework)
    infos = [namer.describe(name, collections_of(name)) for name in names]
    order = {layer: place for place, layer in enumerate(_execution_order(infos, framework))}
    return {
        info.name: replace(info, order=order.get(info.layer or ""), layer_type=_type_of(info.layer))
        for info in infos
    }


class _Namer:
    def __init__(self, names: Sequence[str], framework: str) -> None:
        self._framework = framework
        self._names = set(names)
        self._modules = {x["layer"] for x in map(_MODULE_TENSOR.fullmatch, names) if x}
        self._variables = {
            (x["layer"], x["leaf"]): x[0] for x in map(_KERAS_VARIABLE.fullmatch, names) if x
        }
        self._parameters = [x for x in names if _PARAMETER_ENDING.search(x)]

    def describe(self, name: str, collections: tuple[str, ...]) -> TensorInfo:
        info = self._of_layer(name) or self._of_gradient(name)
        if name.startswith("scalar/"):
            info = TensorInfo(name, Kind.SCALAR)
        elif name.startswith(_TABLES):
            info = TensorInfo(name, Kind.TABLE)
        elif info is None:
            kinds = (kind for each, kind in _BY_COLLECTION.items() if each in collections)
            kind = _BY_NAME.get(re.sub(r"_\d+$", "", name)) or next(kinds, None)
            is_parameter = (
                not {"weights", "biases"}.isdisjoint(collections)
                or f"gradient/{name}" in self._names
                or _PARAMETER_ENDING.search(name)
                or _KERAS_VARIABLE.fullmatch(name)
            )
            if kind is None and is_parameter:
                info = self._of_parameter(name)
            else:
                info = TensorInfo(name, kind or Kind.CUSTOM)
        return replace(info, collections=collections)

    def _of_layer(self, name: str) -> TensorInfo | None:
        match = _MODULE_TENSOR.fullmatch(name) or _KERAS_TENSOR.fullmatch(name)
        if match is None or name.startswith("gradient"):
            return None
        layer, is_output = match["layer"], match["side"] == "output"
        if "loss" in layer.lower():
            is_target = match.groupdict().get("place") == "1"
            of_input = Kind.LABEL if is_target else Kind.INPUT
            return TensorInfo(name, Kind.LOSS if is_output else of_input)
        if self._is_root(layer):
            return TensorInfo(name, Kind.PREDICTION if is_output else Kind.BATCH, model=layer)
        return TensorInfo(name, Kind.OUTPUT if is_output else Kind.INPUT, _WRAPPERS.sub("", layer))

    def _is_root(self, module: str) -> bool:
        if self._framework == "mxnet":
            return re.fullmatch(r"(hybrid)?sequential0", module) is not None
        # A root is named after its class, and other modules after their attributes.
        has_parameters = any(name.startswith(f"{module}_") for name in self._parameters)
        is_class = module[0].isupper() and "." not in module
        return self._framework != "keras" and (has_parameters if self._parameters else is_class)

    def _of_gradient(self, name: str) -> TensorInfo | None:
        if match := _KERAS_GRADIENT.fullmatch(name):
            source = self._variables.get((match["layer"], match["leaf"]))
            return TensorInfo(name, Kind.GRADIENT, match["layer"], source=source)
        if not name.startswith(("gradient/", "gradients/")):
            return None
        parameter = self._of_parameter(name.partition("/")[2])
        return replace(parameter, name=name, kind=Kind.GRADIENT, source=parameter.name)

    def _of_parameter(self, name: str) -> TensorInfo:
        model, match = None, _KERAS_VARIABLE.fullmatch(name)
        if match is None and self._framework == "mxnet":
            match = _MXNET_PARAMETER.fullmatch(name)
        elif match is None and "_" in name:
            roots = [module for module in self._modules if name.startswith(f"{module}_")]
            model = max(roots, key=len, default=name.partition("_")[0])
            match = _TORCH_PARAMETER.fullmatch(_WRAPPERS.sub("", name[len(model) + 1 :]))
        layer, leaf = (match["layer"], match["leaf"]) if match else (None, name)
        kind = Kind.BIAS if _BIASES.search(leaf) else Kind.WEIGHT
        return TensorInfo(name, Kind.BUFFER if _BUFFERS.search(leaf) else kind, layer, model=model)


def _execution_order(infos: Sequence[TensorInfo], framework: str) -> list[str]:
    """Outputs were written as they were made. Other layers go after their predecessor."""
    order = _layers(infos, Kind.INPUT, Kind.OUTPUT)
    declared = _layers(infos, *_PARAMETERS)
    declared += [x for x in reversed(_layers(infos, Kind.GRADIENT)) if x not in declared]
    if framework == "keras":  # its variables were written in no order, but are numbered
        declared.sort(key=lambda layer: (len(layer), layer))
    place = 0
    for layer in declared:
        if layer not in order:
            order.insert(place, layer)
        place = order.index(layer) + 1
    return order


def _layers(infos: Iterable[TensorInfo], *kinds: Kind) -> list[str]:
    return list(dict.fromkeys(x.layer for x in infos if x.layer and x.kind in kinds))


def _type_of(layer: str | None) -> str | None:
    last_part = (layer or "").rpartition(".")[2].replace("_", "").lower()
    return next((each for each in _LAYER_TYPES if each.lower() in last_part), None)
