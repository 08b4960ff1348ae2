"""smhook layers"""

from typing import Annotated

import typer

from smhook.cli.output import JsonOption, RunArgument, TrainingOption, print_json, print_table, say
from smhook.reader.trial import create_trial
from smhook.report.layers import HEADINGS


def command(
    run: RunArgument,
    depth: Annotated[
        int | None, typer.Option(metavar="N", help="Show this many levels of the model's tree.")
    ] = None,
    regex: Annotated[str | None, typer.Option(help="Only the layers whose paths match.")] = None,
    training: TrainingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which layers are changing, and how fast.

    \b
    Example:
      smhook layers runs/a --regex encoder
    """
    layers = create_trial(run, training=training).layers(depth, regex)
    if as_json:
        print_json(layers.to_json())
    else:
        print_table(HEADINGS, layers.cells())
        say(layers.caption)
