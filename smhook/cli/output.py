"""What the commands share: arguments, tables, progress and JSON."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from smhook._messages import printable, strict_json

T = TypeVar("T")

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or s3:// URL.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TrainingOption = Annotated[
    int | None, typer.Option(metavar="N", help="Take this training alone; inspect lists them.")
]


def _console() -> Console:
    # When piped, lines are never wrapped or cut, so that grep finds whole names.
    return Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)


def say(text: object = "", style: str = "") -> None:
    """Print a line. Names from a run stay text: no markup, no escape codes."""
    _console().print(Text(printable(text), style), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable("" if cell is None else cell)) for cell in row))
    _console().print(table)


def print_json(data: Any) -> None:
    print(json.dumps(strict_json(data), indent=2, default=str))


def with_progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterator[T]:
    """The items, with a progress bar on standard error if that is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return
    with Progress(console=Console(stderr=True), transient=True) as progress:
        yield from progress.track(items, total=total, description=doing)
