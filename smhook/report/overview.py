"""What is said of a run above its plots: how it ended, its damage and its findings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from smhook.report.trainings import side_by_side
from smhook.report.watched import Training, Watched
from smhook.rules.finding import JOB_FAILED, SEVERITIES
from smhook.rules.verdicts import combine

_MOST_TRAININGS_PLOTTED = 12
_MOST_LINES = 5


def covered(run: Watched, number: int | None) -> list[Training]:
    """The trainings that the verdict is about: this one, or those of the newest launch."""
    asked = [each for each in run.trainings.values() if each.trial.training == number]
    return asked or [run.trainings[x] for x in run.trial._run.covered if x in run.trainings]


def plotted(trainings: Sequence[Training]) -> list[Training]:
    """Of too many to tell apart, those that went worst and those that went best."""

    def gravity(each: Training) -> int:
        grades = (SEVERITIES.index(x.severity) for x in each.verdict.findings)
        return min(grades, default=len(SEVERITIES))

    def loss(each: Training) -> float:
        return math.inf if (best := each.figures["best_loss"]) is None else float(best)

    by_loss = sorted(trainings, key=loss)
    chosen = list(dict.fromkeys([*by_loss[:3], *sorted(by_loss, key=gravity)]))
    return [each for each in trainings if each in chosen[:_MOST_TRAININGS_PLOTTED]]


def short_names(paths: Sequence[str]) -> list[str]:
    """The last parts of each path, as few as tell all of them apart."""
    parts = [PurePosixPath(path).parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = [PurePosixPath(*each[-count:]).as_posix() for each in parts]
        if len(set(names)) == len(set(paths)):
            break
    return names


def tone(run: Watched, trainings: Sequence[Training]) -> str:
    """The verdict's colour. Only a whole run that finished, and was judged, is healthy."""
    verdict = combine({each.trial.training: each.verdict for each in trainings})
    statuses = {each.status for each in trainings}
    if run.damage or statuses - {"finished", "running"}:
        return "error"
    if verdict.findings:
        return verdict.findings[0].severity
    if "running" in statuses:
        return "info"
    has_gaps = any(each.trial.notes("gap") for each in trainings)
    return "healthy" if verdict.was_judged and not has_gaps else "warning"


def overview(
    run: Watched, trainings: Sequence[Training], shown: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """`shown` is what `Plots` made of some of the trainings, each with its `index` on the page."""
    verdict = combine({each.trial.training: each.verdict for each in trainings})
    left_out = [x for x in trainings if all(x.trial.training != y["training"] for y in shown)]
    findings = [x | {"series": each["index"]} for each in shown for x in each["findings"]]
    findings += [x.to_json() for each in left_out for x in each.verdict.findings]
    latest = {each.trial.training: each.status for each in trainings}
    for finding in (x for x in findings if x["rule"] == JOB_FAILED):
        # To `check` a preemption is no fault, but nobody should take its run for a whole one.
        if latest.get(finding.get("training"), trainings[0].status) == "signal":
            finding["severity"] = "error"
    findings.sort(key=lambda x: (SEVERITIES.index(x["severity"]), x["rule"] != JOB_FAILED))
    rows = [each.figures for each in run.trainings.values()]
    return {
        "shown": shown,
        "left_out": len(left_out),
        "tone": tone(run, trainings),
        "alarms": list(_alarms(run, shown)),
        "verdict": verdict,
        "findings": findings,
        "trainings": side_by_side(run.trial, rows) if len(rows) > 1 else [],
        "damage": run.damage,
        "unverified": run.unverified,
    }


def _alarms(run: Watched, shown: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """What no finding says, and must be known before any is believed."""
    for each in shown:
        which = f"Training {each['training']}" if each["training_count"] > 1 else "The job"
        is_told = any(x["rule"] == JOB_FAILED for x in each["findings"])
        if each["status"] not in ("finished", "running") and not is_told:
            yield _alarm(f"{which}: {each['status_text']}", each["last_steps"])
        if each["gaps"]:
            yield _alarm(f"{which} could not record everything", each["gaps"])
    if run.damage:
        yield _alarm("This run is damaged, so its plots and findings may be incomplete", run.damage)


def _alarm(title: str, lines: Sequence[str]) -> dict[str, Any]:
    more = len(lines) - _MOST_LINES
    return {"title": title, "lines": [*lines[:_MOST_LINES], *[f"{more} more."] * (more > 0)]}
