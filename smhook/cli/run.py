"""smhook run"""

import os
from typing import Annotated

import typer

from smhook.config import switches, values
from smhook.launch.start import start

#: Whatever follows the script is the script's.
OPTIONS = {"context_settings": {"allow_interspersed_args": False}}


def command(
    script: Annotated[str, typer.Argument(help="The script, or with -m the module.")],
    args: Annotated[list[str] | None, typer.Argument(help="The script's arguments.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    out_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to record. [default: runs/SCRIPT-TIME]")
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="A smhook.toml or debughookconfig.json.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Time each step's phases.")] = False,
    audit: Annotated[
        bool, typer.Option("--audit", help="Run the model again, to find leaks in it.")
    ] = False,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="End the job after N steps, and exit 1 if it warns."),
    ] = None,
    notify: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Send findings and a failure there.")
    ] = None,
) -> None:
    """Run an unchanged training script with a hook attached, then print the findings.

    The script's arguments, output and exit status are its own. With --steps, the exit status is
    the verdict's.

    \b
    Example:
      smhook run --out-dir runs/a train.py --epochs 3
      smhook run --audit --steps 30 train.py
      smhook run torchrun --nproc-per-node 2 train.py
    """
    if notify:  # not among the arguments, which the verdict's command line shows
        os.environ["SMHOOK_NOTIFY"] = " ".join(values.as_urls("--notify", notify))
    if audit:  # so that it also reaches a hook that the script makes
        os.environ["SMHOOK_AUDIT"] = "true"
    if steps:
        os.environ[switches.STEPS_VARIABLE] = str(steps)
    options = {"out_dir": out_dir, "config_file": config, "profile": profile or None}
    start(script, is_module, args or [], {k: v for k, v in options.items() if v is not None})
