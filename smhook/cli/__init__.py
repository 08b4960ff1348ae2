"""The `smhook` command. Each subcommand is the function `command` in the module of its name."""

import importlib
import os
import sys
from collections.abc import Sequence

import typer

from smhook._messages import printable
from smhook._version import __version__
from smhook.exceptions import SMHookError

COMMANDS = (
    *("run", "inspect", "check", "layers", "report", "serve"),
    *("profile", "diff", "export", "verify", "sync"),
)


def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """A debugger for training jobs: what went wrong, in which layer, at which step.

    Exit status: 0 fine; 1 findings, differences or damage; 2 bad usage or unreadable input.
    """
    if version:
        print(f"smhook {__version__}")
        raise typer.Exit


def build_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True, no_args_is_help=True)(_options)
    for name in commands:
        module = importlib.import_module(f"smhook.cli.{name}")
        app.command(name, **getattr(module, "OPTIONS", {}))(module.command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # Only the chosen command is imported: `run` must not load what the script would not.
    chosen = [name for name in arguments[:1] if name in COMMANDS]
    try:
        build_app(chosen or COMMANDS)(args=list(arguments), prog_name="smhook")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SMHookError, OSError) as error:
        print(f"smhook: {printable(error)}", file=sys.stderr)
        sys.exit(2)
