"""Writing runs without a framework, and running real processes."""

import subprocess
import sys
import textwrap

import numpy as np

import smhook
from smhook.exceptions import SMHookError
from smhook.model.info import Kind


def record(hook, tensors, mode=smhook.modes.TRAIN, kind=Kind.WEIGHT):
    """One step with these tensors, by name, as an adapter would capture it."""
    recorder = hook.recorder
    step = recorder.begin_step(mode)
    entries = [recorder.declare(name, Kind.LOSS if name == "loss" else kind) for name in tensors]
    step.capture(entries, tensors.values())
    recorder.finish_step()


def saving_all(out_dir, every=1, **arguments):
    return smhook.BaseHook(
        out_dir, save_all=True, save_config=smhook.SaveConfig(save_interval=every), **arguments
    )


def notices(trial):
    return [note.data["message"] for note in trial.notes("notice")]


def as_a_script_reads(trial):
    """All that smdebug's calls list and give of a run, errors included, in a form for `==`."""

    def answer(call, *arguments, **options):
        try:
            found = call(*arguments, **options)
        except SMHookError as error:
            return type(error)
        if isinstance(found, dict):
            return [(key, np.asarray(value).tobytes()) for key, value in found.items()]
        return (found.shape, found.tobytes()) if isinstance(found, np.ndarray) else repr(found)

    read = {"modes": trial.modes(), "workers": trial.workers()}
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


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "smhook", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
