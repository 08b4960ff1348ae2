"""Units that no longer respond to their input."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.model.mode import Mode
from smhook.rules.finding import Finding
from smhook.rules.parameters import Pattern, Percent
from smhook.rules.persistent import LONG_ENOUGH, PersistentRule, Streak
from smhook.rules.probe import FedProbe, on_host
from smhook.rules.rule import SelectingRule
from smhook.rules.table import is_chosen
from smhook.rules.units import RESPONSIVE, UnitWindow, responsive_share, responsive_shares
from smhook.values import names
from smhook.values.info import Kind, TensorInfo
from smhook.values.samples import sample_units, unit_slices
from smhook.values.statistics import Array
from smhook.values.step import Step

_EFFECTS = (
    *("vanishing_gradient", "all_zero", "unchanged_tensor", "poor_weight_initialization"),
    *("weight_update_ratio", "loss_not_decreasing", "confusion"),
)
_NEARLY_ALL = 0.97
_OF_A_LAYER = (Kind.INPUT, Kind.OUTPUT, Kind.CUSTOM)
#: The inputs of tanh and sigmoid at which `health` takes them to be flat.
_PROBED_BOUNDS = (-2.3, 2.3, -4.6, 4.6)
_DEAD_BELOW = 0.01

#: By an output's name.
_Places = Mapping[str, Mapping[str, Any]]


class ActivationProbe(FedProbe):
    """The output of a hidden activation, on a training step.

    `name` is the output's name, or any stable one if it is not stored. `function` is one of
    ACTIVATIONS. `place` has `layer`, `layer_type`, `order` and `model`, as in TensorInfo.
    """

    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[str, UnitWindow] = defaultdict(UnitWindow)

    def __call__(
        self, step: OpenStep, name: str, function: str, output: Any, unit_axis: int, **place: Any
    ) -> None:
        if step.mode is Mode.TRAIN and len(output.shape) >= 2 and 0 not in tuple(output.shape):
            measure = partial(self._measure, step, {name: place}, function, unit_axis)
            on_host(step, [sample_units(output, unit_axis)], lambda sample: measure(sample[None]))

    def stacked(
        self, step: OpenStep, places: _Places, function: str, outputs: Any, unit_axis: int
    ) -> None:
        """Several of one shape, along a new first axis. That costs little more than one does."""
        samples = outputs[(slice(None), *unit_slices(tuple(outputs.shape)[1:], unit_axis))]
        on_host(step, [samples], partial(self._measure, step, places, function, unit_axis))

    def _measure(
        self, step: OpenStep, places: _Places, function: str, unit_axis: int, samples: Array
    ) -> None:
        values = samples.astype(np.float32, copy=False)
        shares = responsive_shares(values, *RESPONSIVE[function], unit_axis)
        if function.startswith("relu"):
            windows = (self._windows[name] for name in places)
            lately = [
                window.add(each, values.shape[1], step.mode_step)
                for window, each in zip(windows, shares, strict=True)
            ]
            prefix, found = names.DEAD, (np.array(lately) < _DEAD_BELOW).mean(axis=1)
        else:
            prefix, found = names.SATURATED, 1 - shares.mean(axis=1)
        for (name, place), share in zip(places.items(), found.tolist(), strict=True):
            step.probe(prefix + name, share, source=name, **place)


def _probed(step: Step, prefix: str) -> dict[str, float]:
    """The numbers that `health` took, by the probe's name."""
    return {name: value for name, value in step.scalars.items() if name.startswith(prefix)}


def _function_of(info: TensorInfo) -> str | None:
    if info.layer_type:
        return info.layer_type.lower() if info.layer_type.lower() in RESPONSIVE else None
    match = re.search(r"(?<![a-z])(?<!leaky_)(relu|tanh|sigmoid)", info.name.lower())
    return match[1] if match else None


def _unit_axes(array: Array) -> tuple[int, ...]:
    """Channels come first or last. The wrong axis shows fewer stuck units, so both can be tried."""
    return (-1,) if array.ndim == 2 else (1, -1)


@dataclass(kw_only=True, eq=False)
class DeadRelu(PersistentRule):
    """Most of a layer's ReLUs almost never fire."""

    tensor_regex: Pattern | None = None
    threshold_inactivity: Percent = 1.0
    threshold_layer: Percent = 75.0

    needs = "`health`, or the whole outputs of ReLU layers, on three training steps"
    explains = _EFFECTS
    looks = 8

    def start(self) -> None:
        super().start()
        self._windows: dict[tuple[str, int], UnitWindow] = {}

    def suspects(self, step: Step) -> dict[str, float] | None:
        dead = dict(self._from_whole(step))
        for name, share in _probed(step, names.DEAD).items():
            source = name.removeprefix(names.DEAD)
            if source not in dead and re.search(self.tensor_regex or "", source):
                dead[name] = share
        if not dead:
            return None
        return {name: x for name, x in dead.items() if 100 * x >= self.threshold_layer and x > 0}

    def _from_whole(self, step: Step) -> Iterator[tuple[str, float]]:
        for name in step.tensors:
            info = step.infos[name]
            is_relu = info.kind is Kind.OUTPUT and _function_of(info) in ("relu", "relu6")
            if not (is_chosen(info, (), self.tensor_regex) if self.tensor_regex else is_relu):
                continue
            # Where the layer is probed too, the probe has seen more steps.
            if names.DEAD + name in step.infos and self.threshold_inactivity == 1:
                continue
            array = step.tensors[name]
            if array.ndim >= 2 and array.size:
                yield name, max(self._dead_share(name, array, axis) for axis in _unit_axes(array))

    def _dead_share(self, name: str, array: Array, axis: int) -> float:
        sample = sample_units(array, axis).astype(np.float32)
        window = self._windows.setdefault((name, axis), UnitWindow())
        active = window.add(responsive_share(sample, 0.0, math.inf, axis), len(sample))
        return float(((active == 0) | (100 * active < self.threshold_inactivity)).mean())

    def is_plain(self, streak: Streak) -> bool:
        return streak.value >= _NEARLY_ALL

    def describe(self, streak: Streak) -> Finding | None:
        # Bold training prunes many units and may still learn well, so see how it goes first.
        is_pruned = streak.began.mode_step > 0 and streak.value < _NEARLY_ALL
        if is_pruned and streak.steps < LONG_ENOUGH and not self.is_over:
            return None
        return self.finding_on(
            streak,
            f"{streak.first_value:.0%} of its units are active for under "
            f"{self.threshold_inactivity:g}% of the inputs, and pass no gradient.",
            "Lower the learning rate, check the biases and initialisation of the layer before "
            "it, or use LeakyReLU or GELU.",
            "info" if is_pruned and self.context.has_learnt else "warning",
        )


@dataclass(kw_only=True, eq=False)
class SaturatedActivation(SelectingRule, PersistentRule):
    """Most of a tanh's or sigmoid's values lie where it is flat."""

    threshold_tanh_min: float = -2.3
    threshold_tanh_max: float = 2.3
    threshold_sigmoid_min: float = -4.6
    threshold_sigmoid_max: float = 4.6
    threshold_inactivity: Percent | None = None
    threshold_layer: Percent = 55.0

    needs = "`health`, or the whole inputs or outputs of tanh or sigmoid layers, on three steps"
    explains = _EFFECTS
    looks = 6

    def start(self) -> None:
        super().start()
        self._is_probed = False

    def suspects(self, step: Step) -> dict[str, float] | None:
        flat = {
            name: share
            for name, share in _probed(step, names.SATURATED).items()
            if self._is_watched(
                step.infos.get(name.removeprefix(names.SATURATED), step.infos[name])
            )
        }
        tanh = (self.threshold_tanh_min, self.threshold_tanh_max)
        bounds = (*tanh, self.threshold_sigmoid_min, self.threshold_sigmoid_max)
        is_tuned = bounds != _PROBED_BOUNDS or self.threshold_inactivity is not None
        self._is_probed |= bool(flat)
        if is_tuned or not self._is_probed:
            whole = dict(self._from_whole(step))
            layers = {step.infos[name].layer for name in whole}
            flat = whole | {x: y for x, y in flat.items() if step.infos[x].layer not in layers}
        if not flat:
            return None
        return {name: x for name, x in flat.items() if self._is_too_flat(name, x)}

    def _is_too_flat(self, name: str, share: float) -> bool:
        # A model that has learnt grows sure of itself, and its units saturate with no harm.
        if self.context.has_learnt and name not in self.streaks and share < _NEARLY_ALL:
            return False
        return 100 * share >= self.threshold_layer and share > 0

    def _is_watched(self, info: TensorInfo) -> bool:
        return not self.is_narrowed or self.is_chosen(info)

    def _from_whole(self, step: Step) -> Iterator[tuple[str, float]]:
        infos = [step.infos[name] for name in step.tensors]
        last = max((x.order or 0 for x in infos if x.kind is Kind.OUTPUT), default=0)
        for info in infos:
            function = _function_of(info) if self._is_watched(info) else None
            # A sigmoid that gives the model's probabilities is meant to saturate.
            is_hidden = info.order is None or info.order < last or self.tensor_regex
            if function in ("tanh", "sigmoid") and is_hidden and info.kind in _OF_A_LAYER:
                array = step.tensors[info.name]
                if array.ndim >= 2 and array.size:
                    yield info.name, self._flat_share(array, function, info.kind is Kind.INPUT)

    def _flat_share(self, array: Array, function: str, is_input: bool) -> float:
        if function == "tanh":
            bounds = np.array([self.threshold_tanh_min, self.threshold_tanh_max], float)
            low, high = bounds if is_input else np.tanh(bounds)
        else:
            bounds = np.array([self.threshold_sigmoid_min, self.threshold_sigmoid_max], float)
            low, high = bounds if is_input else 1 / (1 + np.exp(-bounds))
        shares = []
        for axis in _unit_axes(array):
            active = responsive_share(sample_units(array, axis).astype(float), low, high, axis)
            least = self.threshold_inactivity
            shares.append(1 - active.mean() if least is None else (100 * active < least).mean())
        return float(max(shares))

    def is_plain(self, streak: Streak) -> bool:
        return streak.value >= _NEARLY_ALL

    def describe(self, streak: Streak) -> Finding:
        # A critic saturates as returns grow, and its loss cannot show that this does harm.
        is_harmless = self.context.loss_moves and streak.began.mode_step > 0
        return self.finding_on(
            streak,
            f"{streak.first_value:.0%} of its values lie where the function is flat, and pass "
            "almost no gradient.",
            "Standardise the inputs, start the layer before it with smaller weights, add a "
            "normalisation layer, or lower the learning rate.",
            "info" if is_harmless else "warning",
        )
