"""Reading a run as an analysis script would."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import smhook
from smhook.exceptions import SMHookError


def as_a_script_reads(trial: smhook.Trial, tolerance: float = 0.0) -> object:
    """All that smdebug's calls list and give of a run, errors included, in a form for `==`."""

    def comparable(found: Any) -> Any:
        if isinstance(found, dict):
            return [(key, comparable(value)) for key, value in found.items()]
        if not isinstance(found, np.ndarray | float):
            return found
        array = np.asarray(found)
        values = array.ravel().tolist()
        if array.dtype.kind == "f":
            values = np.nan_to_num(values, nan=-1e300).tolist()
            values = pytest.approx(values, rel=tolerance, abs=0) if tolerance else values
        return array.dtype, array.shape, values

    def answer(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return comparable(call(*arguments, **options))
        except SMHookError as error:
            return type(error)

    read: dict[object, Any] = {"modes": trial.modes(), "workers": trial.workers()}
    read |= {name: trial.tensor_names(collection=name) for name in trial.collections()}
    for mode in (smhook.modes.GLOBAL, smhook.modes.TRAIN, smhook.modes.EVAL):
        read[mode] = trial.steps(mode), trial.tensor_names(mode=mode, regex=".")
    steps = range(trial.steps()[-1] + 2)
    for step in steps:
        names = answer(trial.tensor_names, step=step)
        read[step] = names, trial.has_passed_step(step), answer(trial.wait_for_steps, [step])
    for tensor in map(trial.tensor, trial.tensor_names()):
        read[tensor.name, None] = tensor.steps(), answer(tensor.values)
        for step in steps:
            calls = (tensor.value, tensor.shape, tensor.reduction_values, tensor.prev_steps)
            read[tensor.name, step] = [answer(call, step) for call in calls]
            read[tensor.name, step].append(answer(tensor.reduction_value, step, "l2"))
    return read
