"""smhook inspect"""

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from smhook._messages import human_bytes
from smhook.cli.output import JsonOption, RunArgument, TrainingOption, print_json, print_table, say
from smhook.config import checks
from smhook.format.records import MALFORMED
from smhook.job.cost import estimate_text
from smhook.reader.summary import status_text, summarize
from smhook.reader.trial import create_trial
from smhook.report.trainings import table_of_trainings


def command(
    run: RunArgument,
    regex: Annotated[str, typer.Option(help="List only the tensors whose names match.")] = "",
    training: TrainingOption = None,
    attempt: Annotated[int | None, typer.Option(help="Show this attempt alone, from 0.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's trainings, steps, tensors, sizes and notices, and how its job stands.

    \b
    Example:
      smhook inspect runs/a --regex '^gradient/'
    """
    checks.patterns("--regex", regex)
    trial = create_trial(run, training=training, attempt=attempt)
    summary = summarize(trial)
    summary["trainings"] = table_of_trainings(trial)
    summary["estimate"] = next((note.data for note in trial.notes("estimate")[-1:]), None)
    summary["tensors"] = [each for each in summary["tensors"] if re.search(regex, each["name"])]
    if as_json:
        print_json(summary)
        return
    if summary["trainings"]:
        _print_trainings(summary["trainings"])
        say()
    _print_job(summary)
    say()
    if summary["tensors"]:
        headings = ("tensor", "kind", "dtype", "shape", "stored", "steps", "size")
        print_table(headings, map(_tensor_row, summary["tensors"]))
    else:
        say(f"No tensor matches {regex!r}." if regex else "No tensors are stored.")
    for key in ("notices", "gaps", "damage", "last_steps"):
        if lines := summary[key]:
            say()
            say(key.replace("_", " ").capitalize(), "bold")
            for line in lines:
                say(f"  {line}")
    say()
    say(f"For plots: smhook report {shlex.quote(run)} --output report.html", "dim")


def _print_trainings(trainings: Sequence[Mapping[str, Any]]) -> None:
    differing = list(dict.fromkeys(name for each in trainings for name in each["differs_in"]))
    keys = ("steps", "best_loss", "final_loss", "status", "verdict")
    rows = [
        [each["number"], *map(each["differs_in"].get, differing), *map(each.get, keys)]
        for each in trainings
    ]
    headings = ["training", *differing, *(key.replace("_", " ") for key in keys)]
    print_table(headings, ([f"{x:.4g}" if type(x) is float else x for x in row] for row in rows))


def _print_job(summary: Mapping[str, Any]) -> None:
    which = f", training {summary['training']}" * (summary["training_count"] > 1)
    say(f"{summary['path']}{which}: {summary['status_text']}", "bold")
    for attempt in (x for x in summary["attempts"] if x["training"] == summary["training"]):
        detail = f" ({attempt['detail']})" if attempt["detail"] else ""
        say(
            f"  attempt {attempt['number']}: {attempt['framework']}, from step "
            f"{attempt['first_step']}, {status_text(attempt['status'])}{detail}"
        )
    workers = summary["workers"]
    if workers:
        say(f"  workers: {', '.join(workers[:8])}" + f", ... ({len(workers)})" * (len(workers) > 8))
    for mode, steps in summary["steps"].items():
        say(f"  {mode} steps: {steps['count']} saved, {steps['first']} to {steps['last']}")
    if summary["incomplete_steps"]:
        say(f"  {summary['incomplete_steps']} more steps are not finished by every worker")
    say(f"  size: {human_bytes(summary['bytes'])} in {summary['files']} files")
    with contextlib.suppress(*MALFORMED):
        say(f"  {estimate_text(**summary['estimate'])}")


def _tensor_row(tensor: Mapping[str, Any]) -> tuple[object, ...]:
    shape = None if tensor["shape"] is None else "x".join(map(str, tensor["shape"])) or "()"
    return (
        *(tensor["name"], tensor["kind"], tensor["dtype"], shape),
        *(", ".join(tensor["stored"]), tensor["steps"], human_bytes(tensor["bytes"])),
    )
