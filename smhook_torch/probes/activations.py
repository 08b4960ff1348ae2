"""Shows the probes each hidden activation's output, whether a module or a function made it."""

import bisect
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from smhook.adapter import Entry, Mode, OpenStep, statistics
from smhook.probes import Probes, sample_units
from smhook_torch import _private
from smhook_torch.models.model import Layer, Model
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.tensors import devices
from smhook_torch.tensors.graph import latest_node_number, nodes_behind
from smhook_torch.tensors.nested import tensors_in
from smhook_torch.tensors.shards import is_ordinary

_MODULES = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.Tanh: "tanh", nn.Sigmoid: "sigmoid"}
_NODES = {"ReluBackward0": "relu", "TanhBackward0": "tanh", "SigmoidBackward0": "sigmoid"}
_MOST_PER_LAYER = 4
#: So many samples take up to 6 MB.
_MOST_TOGETHER = 24


class _Passage(NamedTuple):
    """A layer has returned. Autograd's nodes are numbered, and this was the latest."""

    node_number: int
    layer: Layer
    #: Where the units lie, going by the latest layer with parameters.
    unit_axis: int


class _Activation(NamedTuple):
    name: str
    layer: Layer
    function: str
    unit_axis: int
    #: Its output or a sample of that, which nothing will change.
    values: Tensor


class Activations(Observer):
    """An activation is hidden if a layer with parameters runs after it in the same model."""

    def __init__(self, job: Job, probes: Probes) -> None:
        self._recorder = job.recorder
        self._probes = probes
        self._passages: list[_Passage] = []
        self._unit_axis = -1
        self._last_with_parameters = -1
        self._maybe_hidden: list[_Activation] = []
        #: They are shown after the pass, those of one shape together.
        self._hidden: list[_Activation] = []
        self._shown: set[str] = set()
        self._first_node = 0
        #: A model's counts of nodes and of outputs, in a pass where no function was an activation.
        self._without_functions: dict[Model, tuple[int, int]] = {}

    def layer_that_made(self, node: Any) -> Layer | None:
        """The layer whose output this node is, else the last with parameters before it."""
        number = _private.node_number(node)
        earlier = [each for each in self._passages if each.node_number <= number]
        made = (each.layer for each in earlier if each.node_number == number)
        before = (each.layer for each in reversed(earlier) if _has_parameters(each.layer))
        layer = next(made, None)
        return layer if layer and not _private.children(layer.module) else next(before, layer)

    def forward_began(self, call: Call) -> None:
        self._first_node = latest_node_number()

    def layer_output(self, layer: Layer, entry: Entry, output: Tensor) -> None:
        step = self._recorder.step
        if step is None or step.mode is not Mode.TRAIN or not Probes.due(step):
            return
        number = latest_node_number()
        kind: type = type(layer.module)
        function, unit_axis = _traits(kind)
        if _has_parameters(layer) and layer.path:
            self._unit_axis, self._last_with_parameters = unit_axis, number
            while self._maybe_hidden:
                self._add_hidden(step, self._maybe_hidden.pop(0))
        self._passages.append(_Passage(number, layer, self._unit_axis))
        if function and entry.name not in self._shown and _has_units(output):
            if output.numel() > statistics.SAMPLED_ABOVE:
                output = sample_units(output, self._unit_axis).clone()
            activation = _Activation(entry.name, layer, function, self._unit_axis, output)
            self._maybe_hidden.append(activation)

    def forward_ended(self, call: Call, output: Any) -> None:
        step = self._recorder.step
        if self._passages and step is not None and call.module is call.model.module:
            self._maybe_hidden.clear()
            if call.model.name not in self._shown and torch.is_grad_enabled():
                self._shown.add(call.model.name)
                self._show_functions(step, call, output)
        if step is not None:
            self._show_hidden(step)

    def step_ending(self, step: OpenStep) -> None:
        if self._passages:
            self._show_hidden(step)
            self._passages, self._maybe_hidden, self._shown = [], [], set()
            self._unit_axis = self._last_with_parameters = -1

    def _add_hidden(self, step: OpenStep, activation: _Activation) -> None:
        self._hidden.append(activation)
        if len(self._hidden) >= _MOST_TOGETHER:
            self._show_hidden(step)

    def _show_hidden(self, step: OpenStep) -> None:
        hidden, self._hidden = self._hidden, []
        alike: dict[object, dict[str, _Activation]] = {}
        for each in hidden:
            values = each.values
            key = each.function, each.unit_axis, values.shape, values.dtype, values.device
            alike.setdefault(key, {})[each.name] = each
            self._shown.add(each.name)
        for group in (list(each.values()) for each in alike.values()):
            _, _, function, unit_axis, first = group[0]
            stack: Any = torch.stack([each.values for each in group], out=first.new_empty(0))
            if devices.is_on_host(stack) and stack.dtype is torch.float32:
                stack = stack.numpy()  # which is measured at once, with no second copy
            places = {each.name: each.layer.place.details for each in group}
            self._probes.activation.stacked(step, places, function, stack, unit_axis)

    def _show_functions(self, step: OpenStep, call: Call, output: Any) -> None:
        made = latest_node_number() - self._first_node, len(self._passages)
        if self._without_functions.get(call.model) == made:
            return
        self._without_functions[call.model] = made
        passages = [each for each in self._passages if each.layer.model is call.model]
        numbers = [each.node_number for each in passages]
        named = [(node, node.name()) for node in nodes_behind(tensors_in(output).values())]
        gates = {
            x for node, name in named if name == "MulBackward0" for x, _ in node.next_functions
        }
        found = sorted((x for x, name in named if name in _NODES), key=_private.node_number)
        counts: Counter[Layer] = Counter()
        for node in found:
            function, number = _NODES[node.name()], _private.node_number(node)
            place = bisect.bisect_left(numbers, number)
            if not 0 < place < len(numbers) or number >= self._last_with_parameters:
                continue
            before, after = passages[place - 1], passages[place]
            if after.node_number == number and isinstance(after.layer.module, tuple(_MODULES)):
                continue
            source = node.next_functions[0][0]
            taken_from = (
                bisect.bisect_left(numbers, _private.node_number(source)) if source else place
            )
            if taken_from < place and numbers[taken_from] == _private.node_number(source):
                before = passages[taken_from]
                layer = before.layer
            elif function == "relu":
                layer = _common_parent(before.layer, after.layer)
            else:
                continue  # a part of some formula, such as GELU's, where flat regions are meant
            if function != "relu" and node in gates:
                continue
            counts[layer] += 1
            self._without_functions.pop(call.model, None)
            result = _private.saved(node, "result")
            if result is not None and counts[layer] <= _MOST_PER_LAYER and _has_units(result):
                name = f"{layer.model.name}_{layer.path}.{function}_{counts[layer] - 1}"
                sample = sample_units(result, before.unit_axis)
                self._add_hidden(step, _Activation(name, layer, function, before.unit_axis, sample))


@lru_cache(maxsize=256)
def _traits(kind: type) -> tuple[str | None, int]:
    """Which activation such a module is, if any, and where the units of its output lie."""
    function = next((name for each, name in _MODULES.items() if issubclass(kind, each)), None)
    channels_first = _private.Convolution, _private.Norm, nn.GroupNorm
    return function, 1 if issubclass(kind, channels_first) else -1


def _has_parameters(layer: Layer) -> bool:
    module = layer.module
    return bool(_private.parameters(module)) or "parametrizations" in _private.children(module)


def _has_units(output: Tensor) -> bool:
    return is_ordinary(output) and output.dim() >= 2 and output.is_floating_point()


def _common_parent(first: Layer, second: Layer) -> Layer:
    path = first.path
    while path and not f"{second.path}.".startswith(f"{path}."):
        path = path.rpartition(".")[0]
    return first.model.layers.get(path, first.model.root)
