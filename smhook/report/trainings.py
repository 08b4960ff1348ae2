"""A run's trainings side by side."""

from typing import Any

import numpy as np

from smhook.model.mode import Mode
from smhook.reader.trial import Trial
from smhook.rules.checking import check_each
from smhook.rules.curves import Curves
from smhook.rules.finding import Findings
from smhook.values.statistics import Floats


def table_of_trainings(trial: Trial) -> list[dict[str, Any]]:
    """A row for each, as JSON data. Empty for a run of one training, or if one was asked for."""
    if trial._run.is_narrowed or len(infos := trial.trainings()) < 2:
        return []
    names = list(trial._run.trainings)
    verdicts = check_each(trial, names)
    settings = [info.hyperparameters for info in infos if info.hyperparameters]
    keys = dict.fromkeys(key for each in settings for key in each)
    differing = [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]
    rows = []
    for name, info in zip(names, infos, strict=True):
        alone = trial._still_of(name)
        losses = _losses(alone)
        finite = losses[np.isfinite(losses)]
        rows.append(
            {
                "number": info.number,
                "attempts": info.attempts,
                "status": info.status,
                "differs_in": {k: x for k, x in info.hyperparameters.items() if k in differing},
                "steps": alone._timeline.position.mode_steps[Mode.TRAIN],
                "best_loss": float(finite.min()) if len(finite) else None,
                "final_loss": float(losses[-1]) if len(losses) else None,
                "verdict": _in_brief(verdicts[info.number]),
            }
        )
    return rows


def _losses(trial: Trial) -> Floats:
    """The training loss; for a booster that is scored on other data only, that score."""
    for step in trial.iter_steps(Mode.TRAIN):
        if name := next(filter(None, Curves().choose(step)), None):
            return trial.table([name], ["mean"], Mode.TRAIN)[1].ravel()
    return np.empty(0)


def _in_brief(verdict: Findings) -> str:
    rules = dict.fromkeys(f"{each.rule} ({each.severity})" for each in verdict.findings)
    return ", ".join(rules) or verdict.headline.lower()
