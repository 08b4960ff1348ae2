"""smhook serve"""

import os
import sys
from typing import Annotated

import typer

from smhook.cli.output import say
from smhook.exceptions import RunNotFound
from smhook.storage import LocalStore, open_store


def command(
    folder: Annotated[
        str,
        typer.Argument(metavar="RUN_OR_FOLDER", help="A run, or a folder or s3:// prefix of runs."),
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 7007,
) -> None:
    """List runs in a browser, and show their reports as the jobs go on.

    It answers this machine only, and changes nothing. Ctrl-C ends it.

    \b
    Example:
      smhook serve runs
    """
    from smhook.report.live import app  # needs the serve extra

    root = open_store(folder)
    if isinstance(root, LocalStore) and not os.path.isdir(root.url):
        raise RunNotFound(f"There is no folder {root.url}.")
    server = app.make(root, port)
    say(f"Serving {root.url} at http://{app.HOST}:{server.port}/")
    sys.stdout.flush()
    server.serve_forever()
