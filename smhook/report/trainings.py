"""A run's trainings side by side."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from smhook.model.mode import Mode
from smhook.reader import tables
from smhook.reader.trial import Trial
from smhook.report.axis import Axis
from smhook.rules.checking import check_each
from smhook.rules.curves import Curves
from smhook.rules.finding import Findings
from smhook.values.statistics import Floats


def table_of_trainings(trial: Trial) -> list[dict[str, Any]]:
    """A row for each, as JSON data. Empty for a run of one training, or if one was asked for."""
    if trial._run.is_narrowed or len(trial.trainings()) < 2:
        return []
    names = list(trial._run.trainings)
    verdicts = zip(names, check_each(trial, names).values(), strict=True)
    return side_by_side(trial, [figures(trial._still_of(name), x) for name, x in verdicts])


def side_by_side(trial: Trial, rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each training's `figures`, with the settings in which it differs from the others."""
    infos = trial._still_of(trial._run.name).trainings()
    settings = [info.hyperparameters for info in infos if info.hyperparameters]
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]
    return [
        {
            "number": info.number,
            "attempts": info.attempts,
            "status": info.status,
            "differs_in": {k: x for k, x in info.hyperparameters.items() if k in differing},
            **row,
        }
        for info, row in zip(infos, rows, strict=False)
    ]


def figures(alone: Trial, verdict: Findings) -> dict[str, Any]:
    mode = Axis(alone._timeline).modes[0]
    losses = _losses(alone, mode)
    finite = losses[np.isfinite(losses)]
    rules = dict.fromkeys(f"{each.rule} ({each.severity})" for each in verdict.findings)
    return {
        "steps": alone._timeline.position.mode_steps[mode],
        "best_loss": float(finite.min()) if len(finite) else None,
        "final_loss": float(losses[-1]) if len(losses) else None,
        "verdict": ", ".join(rules) or verdict.headline.lower(),
    }


def _losses(trial: Trial, mode: Mode) -> Floats:
    """The training loss; for a booster that is scored on other data only, that score."""
    timeline = trial._timeline
    places = np.flatnonzero(timeline.in_mode(mode))
    with contextlib.suppress(*tables.UNREADABLE):
        for step in trial.iter_steps(mode):
            if name := next(filter(None, Curves().choose(step)), None):
                values, known = tables.read(timeline, [name], ["mean"], places)
                return np.asarray(values[known])
    return np.empty(0)
