"""Writing runs without a framework, and running real processes."""

import subprocess
import sys
import textwrap

import smhook
from smhook import cli
from smhook.values.info import Kind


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


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "smhook", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def call_cli(capsys, *arguments):
    """As `run_cli`, in this process."""
    capsys.readouterr()
    try:
        cli.main(list(map(str, arguments)))
    except SystemExit as ending:
        return subprocess.CompletedProcess(arguments, ending.code, *capsys.readouterr())
    raise AssertionError("the command did not exit")
