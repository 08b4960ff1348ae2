"""What `smhook run` prints when the script has ended."""

import shlex
import sys

from smhook.cli.check import print_findings
from smhook.cli.output import say
from smhook.cluster.launchers import resolve_worker
from smhook.config import switches
from smhook.config.settings import Settings
from smhook.exceptions import RunNotFound, SMHookError
from smhook.launch.order import take_reports
from smhook.rules import check


def main(reports: str) -> None:
    runs = take_reports(reports)
    if resolve_worker(Settings("."), None).rank != 0 or switches.switched_off():
        return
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
            say()
            print_findings(check(out_dir))
        except RunNotFound:
            say("smhook: no step was recorded.")
            continue
        except (SMHookError, OSError) as error:
            say(f"smhook: the run cannot be checked: {error}")
        say(f"Run: {out_dir}", "bold")
        say(f"For plots: smhook report {shlex.quote(out_dir)} --output report.html")


if __name__ == "__main__":
    main(sys.argv[1])
