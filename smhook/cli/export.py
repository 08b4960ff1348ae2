"""smhook export"""

import contextlib
import csv
import functools
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Annotated

import typer

from smhook._messages import printable
from smhook.cli.output import (
    JsonOption,
    RunArgument,
    TrainingOption,
    print_json,
    say,
    with_progress,
)
from smhook.config import checks
from smhook.exceptions import ConfigError
from smhook.model.mode import Mode
from smhook.reader import tabular
from smhook.reader.trial import Trial, create_trial
from smhook.rules import check
from smhook.storage import LocalStore, open_store
from smhook.values.info import TensorInfo
from smhook.writer.destination import Destination
from smhook.writer.tensorboard import TensorBoardExport


def command(
    run: RunArgument,
    tensorboard: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write curves, histograms and findings here.")
    ] = None,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Add every statistic of the tensors that match."),
    ] = None,
    csv_file: Annotated[
        str | None,
        typer.Option("--csv", metavar="FILE", help="Write scalars and statistics here; - prints."),
    ] = None,
    training: TrainingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run for TensorBoard, or its scalars and statistics as a table.

    \b
    Example:
      smhook export runs/a --tensorboard boards/a --csv a.csv
    """
    if tensorboard is None and csv_file is None:
        raise ConfigError("export needs --tensorboard DIR, --csv FILE or both.")
    if also and tensorboard is None:
        raise ConfigError("--also goes with --tensorboard. The table has every statistic.")
    more = checks.patterns("--also", also)
    trial = create_trial(run, training=training)
    written: dict[str, object] = {}
    if tensorboard is not None:
        written |= {"tensorboard": tensorboard, "steps": _to_tensorboard(trial, tensorboard, more)}
    if csv_file == "-":
        written |= {"csv": csv_file, "rows": _write_csv(trial, sys.stdout)}
    elif csv_file is not None:
        with open(csv_file, "w", encoding="utf-8", newline="") as file:
            written |= {"csv": csv_file, "rows": _write_csv(trial, file)}
    with contextlib.redirect_stdout(sys.stderr if csv_file == "-" else sys.stdout):
        if as_json:
            print_json(written)
        for place, unit in () if as_json else (("tensorboard", "steps"), ("csv", "rows")):
            if written.get(place, "-") != "-":
                say(f"Wrote {written[unit]} {unit} to {written[place]}")


def _to_tensorboard(trial: Trial, location: str, more: Sequence[str]) -> int:
    store = open_store(location)
    store.check_writable()
    if isinstance(store, LocalStore):
        return _export_steps(trial, store, more)
    with tempfile.TemporaryDirectory() as folder:
        staged = LocalStore(folder)
        count = _export_steps(trial, staged, more)
        for path in staged.sizes(""):
            store.put(path, staged.read(path))
    return count


def _export_steps(trial: Trial, folder: LocalStore, more: Sequence[str]) -> int:
    declined = {name for name, each in trial.collections().items() if not each.save_histogram}

    def wants_histogram(info: TensorInfo) -> bool:
        return declined.isdisjoint(info.collections)

    total = len(trial.steps())
    with contextlib.closing(Destination(folder)) as destination:
        export = TensorBoardExport(destination, "", wants_histogram, len(trial.workers()) > 1, more)
        for step in with_progress(tabular.every_step(trial, Mode.GLOBAL), "Exporting", total):
            export.add(step)
        export.finish()
        for finding in check(trial._still_of(trial._run.name)).findings:
            export.add_finding(finding.to_json())
    return total


def _write_csv(trial: Trial, file: IO[str]) -> int:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(tabular.COLUMNS)
    count = 0
    for step in with_progress(
        tabular.every_step(trial, Mode.GLOBAL), "Exporting", len(trial.steps())
    ):
        for row in tabular.rows_of(step, trial.training):
            writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in row])
            count += 1
    return count


@functools.lru_cache(maxsize=1 << 16)
def _as_text(name: str) -> str:
    """A spreadsheet takes a cell that starts with one of these as a formula."""
    text = printable(name)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
