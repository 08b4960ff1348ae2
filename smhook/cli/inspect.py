"""smhook inspect"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from smhook._messages import human_bytes
from smhook.cli.output import JsonOption, RunArgument, print_json, print_table, say
from smhook.config import checks
from smhook.reader.summary import status_text, summarize
from smhook.reader.trial import create_trial


def command(
    run: RunArgument,
    regex: Annotated[str, typer.Option(help="List only the tensors whose names match.")] = "",
    attempt: Annotated[int | None, typer.Option(help="Show this attempt alone, from 0.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's steps, tensors, sizes and notices, and whether its job is still running.

    \b
    Example:
      smhook inspect runs/a --regex '^gradient/'
    """
    checks.patterns("--regex", regex)
    summary = summarize(create_trial(run, attempt=attempt))
    summary["tensors"] = [each for each in summary["tensors"] if re.search(regex, each["name"])]
    if as_json:
        print_json(summary)
        return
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


def _print_job(summary: Mapping[str, Any]) -> None:
    say(f"{summary['path']}: {summary['status_text']}", "bold")
    for attempt in summary["attempts"]:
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


def _tensor_row(tensor: Mapping[str, Any]) -> tuple[object, ...]:
    shape = None if tensor["shape"] is None else "x".join(map(str, tensor["shape"])) or "()"
    return (
        *(tensor["name"], tensor["kind"], tensor["dtype"], shape),
        *(", ".join(tensor["stored"]), tensor["steps"], human_bytes(tensor["bytes"])),
    )
