"""smhook report"""

import os
from typing import Annotated

import typer

from smhook._messages import human_bytes
from smhook.cli.output import JsonOption, TrainingOption, print_json, say, with_progress
from smhook.exceptions import ConfigError
from smhook.reader.trial import create_trial
from smhook.storage import open_store


def command(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="A folder or s3:// URL; several overlay.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")
    ] = "report.html",
    training: TrainingOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML file with a run's findings and plots. It works offline.

    \b
    Example:
      smhook report runs/a runs/b --output report.html
    """
    from smhook.report.page import render  # needs the report extra

    folder, name = os.path.split(output)
    if not name or os.path.isdir(output):
        raise ConfigError(f"--output takes a file, such as {os.path.join(output, 'report.html')}.")
    store = open_store(folder or ".")
    store.check_writable()
    trials = [create_trial(run, training=training) for run in runs]
    page = render(trials, lambda parts: with_progress(parts, "Reading")).encode(errors="replace")
    store.put(name, page)
    if as_json:
        print_json({"output": store.url_of(name), "bytes": len(page)})
    else:
        say(f"Wrote {store.url_of(name)} ({human_bytes(len(page))})")
