"""What `smhook run` prints when the script has ended."""

import contextlib
import json
import shlex
import sys
from typing import Any

from smhook.cli.check import print_findings
from smhook.cli.output import say
from smhook.cluster.launchers import resolve_worker
from smhook.cluster.process import this_launch
from smhook.config import switches
from smhook.config.settings import Settings
from smhook.exceptions import RunNotFound, SMHookError
from smhook.hook import BaseHook
from smhook.job.history import Resume
from smhook.launch.order import Order, take_reports
from smhook.reader.journal import Ending
from smhook.reader.trainings import of_launch
from smhook.reader.trial import create_trial
from smhook.rules import verdicts
from smhook.rules.checking import check_each


def main(order: Order, ending: Ending) -> None:
    runs, worker = take_reports(order.reports), resolve_worker(Settings("."), None)
    if worker.rank != 0 or switches.switched_off():
        return
    if ending.outcome == "exception" and worker.world_size == 1 and not any(runs.values()):
        with contextlib.suppress(SMHookError, OSError):
            runs |= _record_failure(order.arguments, ending)
    if not runs:
        say(
            "smhook: found nothing to attach to, so nothing was recorded. It attaches when a "
            "PyTorch, Keras, MXNet or XGBoost model is trained."
        )
    for out_dir, is_own in runs.items():
        if is_own:
            say(f"smhook: the script made its own hook, on {out_dir}, and was left alone.")
            continue
        try:
            trial = create_trial(out_dir)
            own = of_launch(trial._run.trainings, this_launch())
            if not own and worker.world_size == 1:  # else the chief had a `smhook run` of its own
                raise RunNotFound
            say()
            print_findings(verdicts.combine(check_each(trial, own or trial._run.covered)))
        except RunNotFound:
            say("smhook: no step was recorded.")
            continue
        except (SMHookError, OSError) as error:
            say(f"smhook: the run cannot be checked: {error}")
        say(f"Run: {out_dir}", "bold")
        say(f"For plots: smhook report {shlex.quote(out_dir)} --output report.html")


def _record_failure(arguments: dict[str, Any], ending: Ending) -> dict[str, bool]:
    """For a script that failed where no hook saw it, so that the run's last word is not older."""
    trial = create_trial(arguments["out_dir"])
    own = of_launch(trial._run.trainings, this_launch())
    if any(trial._still_of(name).status != "finished" for name in own[-1:]):
        return {}
    arguments = arguments | {"overwrite": False, "resume": bool(own), "rules": False}
    hook = BaseHook(**arguments)
    hook._resume = Resume(own[-1]) if own else None
    hook._close_with(ending)
    return {hook.out_dir: False}


if __name__ == "__main__":
    order, *failure = map(json.loads, sys.argv[1:])
    main(Order(**order), Ending(**failure[0]) if failure else Ending("finished"))
