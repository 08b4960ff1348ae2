"""`smhook profile`: where a step's time goes."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from smhook._messages import human_bytes
from smhook.cli.output import (
    JsonOption,
    RunArgument,
    TrainingOption,
    print_json,
    print_table,
    say,
    with_progress,
)
from smhook.exceptions import ConfigError
from smhook.format import paths
from smhook.profiler import Breakdown, Spread, breakdown
from smhook.profiler.dftracer import read_pfw, write_pfw
from smhook.profiler.reading import duration
from smhook.profiler.timeline import Timeline, write_trace
from smhook.reader.trial import Trial, create_trial
from smhook.rules import Findings, check
from smhook.rules.profiled import RULES

#: An option takes one value, so the rest of `--merge a b c` comes as extra arguments.
OPTIONS = {"context_settings": {"allow_extra_args": True}}


def _file(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="FILE", help=text)  # type: ignore[no-any-return]


def command(
    context: typer.Context,
    run: RunArgument,
    training: TrainingOption = None,
    as_json: JsonOption = False,
    mode: Annotated[
        str | None, typer.Option(help="train, eval, predict or global. [default: train]")
    ] = None,
    trace: Annotated[str | None, _file("Write Chrome trace JSON, for Perfetto.")] = None,
    pfw: Annotated[str | None, _file("Write the timeline in DFTracer's format.")] = None,
    merge: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE...", help="Add DFTracer's traces to the timeline."),
    ] = None,
    steps: Annotated[
        str | None,
        typer.Option(metavar="FIRST:END", help="Limit the timeline to these global steps."),
    ] = None,
    windows: Annotated[
        str | None, typer.Option(metavar="DIR", help="Copy the windows' files to this folder.")
    ] = None,
) -> None:
    """Show where a step's time goes, and say what slows the job.

    Example: smhook profile runs/a --trace trace.json
    """
    more = context.args
    if more and not merge:
        raise ConfigError(f"profile takes one run, and {more[0]!r} is a second.")
    if (merge or steps) and not (trace or pfw):
        option = "--merge" if merge else "--steps"
        raise ConfigError(f"{option} changes the timeline: add --trace FILE or --pfw FILE.")
    first_step, end_step = _step_range(steps or ":")
    trial = create_trial(run, training=training)
    times = breakdown(trial, mode)
    written = []
    for path, write in ((trace, write_trace), (pfw, write_pfw)):
        if path:
            merged = itertools.chain.from_iterable(map(read_pfw, [*(merge or ()), *more]))
            events = Timeline(trial, first_step, end_step).events(merged)
            write(with_progress(events, f"Writing {path}"), path)
            written.append(path)
    if windows:
        written += _copy_windows(trial, times, Path(windows))
    findings = check(trial, RULES)
    verdict = _verdict(times, findings)
    if as_json:
        print_json({**times.to_json(), "verdict": verdict, **findings.to_json()})
        return
    _print_breakdown(times)
    say()
    say(f"Verdict: {verdict}", "bold")
    for finding in findings.findings:
        said = "" if finding.message in verdict else f"{finding.message} "
        say(f"  {finding.heading}: {said}{finding.advice}")
    for path in written:
        say(f"Wrote {path}")


def _step_range(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text)
    first, end = (int(match[1] or 0), int(match[2]) if match[2] else math.inf) if match else (0, 0)
    if first >= end:
        raise ConfigError(
            f"--steps must be a range such as 100:200, its end excluded, not {text!r}."
        )
    return first, end


def _copy_windows(trial: Trial, times: Breakdown, folder: Path) -> Iterator[str]:
    for window in times.windows:
        for name in window["files"]:
            inside = f"{window['worker']}/{name.removeprefix('profile/')}"
            try:
                paths.attachment("", inside)  # the names come from the run, and must stay inside
            except ValueError as error:
                raise ConfigError(f"{trial.path}: {error}.") from None
            target = folder / inside
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(trial.read_attachment(name, window["worker"], window["attempt"]))
            yield str(target)


def _verdict(times: Breakdown, findings: Findings) -> str:
    if not findings.ok:
        return " ".join(each.message for each in findings.findings if each.severity != "info")
    name, largest = max(times.phases.items(), key=lambda item: item[1].share)
    most = f"The largest share of the time, {largest.share:.0%}, goes to {name}."
    if "dataloader" in findings.passed:
        return f"Nothing holds the job up, and it is not input-bound. {most}"
    return f"{most} There is no verdict on the loader: no wait was measured, or too few steps ran."


def _cells(spread: Spread) -> Sequence[str]:
    times = (spread.median_ms, spread.p95_ms, spread.mean_ms)
    return (*(f"{each:.2f}" for each in times), f"{spread.share:.1%}")


def _print_breakdown(times: Breakdown) -> None:
    count = len(times.workers)
    steps = f"{max(each.steps for each in times.workers.values())} {times.mode} steps"
    say(f"{steps} on {count} worker{'s' * (count > 1)}, timed on the {times.clock}")
    rows = {**times.phases, "step": times.step}
    headings = ("phase", "median ms", "p95 ms", "mean ms", "share")
    print_table(headings, [(name, *_cells(spread)) for name, spread in rows.items()])
    for why in dict.fromkeys(times.not_measured.values()):
        names = ", ".join(name for name, each in times.not_measured.items() if each == why)
        say(f"Not told apart, and counted as other: {names} ({why.rstrip('.')}).")
    if times.load_batch and times.collate:
        median = duration(times.load_batch.median_ms / 1000)
        say(f"A batch takes {median} to load, {times.collate.share:.0%} of it in collate.")
    say()
    print_table(
        ("median ms", *times.phases, "step", "CPU", "memory"),
        [_worker_row(times, worker) for worker in times.workers],
    )
    for window in times.windows:
        covered = f"global steps {window['first_step']} to {window['last_step']}"
        say(f"{window['worker']} has a {window['section']} profile of {covered}: see --windows.")


def _worker_row(times: Breakdown, worker: str) -> Sequence[str | None]:
    own, system = times.workers[worker], times.system[worker]
    spreads = [*(own.phases.get(name) for name in times.phases), own.step]
    return (
        worker,
        *(f"{spread.median_ms:.2f}" if spread else None for spread in spreads),
        f"{system['cpu_percent']:.0f}%" if "cpu_percent" in system else None,
        human_bytes(system["process_bytes"]) if "process_bytes" in system else None,
    )
