"""Prints what a run holds, as JSON. A script, so that the smhook which wrote the run reads it."""

import bisect
import json
import re
import sys

import smhook
from smhook import modes

CURVE = re.compile(r"loss|^(train|valid|val|eval|test)[^a-z]|^validation", re.I)


def describe(trial) -> dict:
    """Each curve's points are (the training steps up to there, its mode, its value)."""
    updates = [trial.global_step(modes.TRAIN, step) for step in trial.steps(modes.TRAIN)]
    curves = {}
    for name in filter(CURVE.search, trial.tensor_names()):
        tensor = trial.tensor(name)
        if tensor.info.layer is None and tensor.shape(tensor.steps()[0]) == ():
            curves[name] = [
                (bisect.bisect_right(updates, step), trial.mode(int(step)).name, float(value))
                for step, value in zip(*tensor.series(), strict=True)
            ]
    return {"steps": len(updates), "curves": curves}


def main(run: str) -> None:
    numbers = [each.number for each in smhook.create_trial(run).trainings()]
    trainings = [describe(smhook.create_trial(run, training=number)) for number in numbers]
    print(json.dumps({"trainings": trainings, "verdict": smhook.check(run).to_json()}))


if __name__ == "__main__":
    main(sys.argv[1])
