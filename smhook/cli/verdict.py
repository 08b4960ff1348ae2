"""What `smhook run` prints when the script has ended."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from smhook.alerts.notifier import Notifier
from smhook.alerts.outbox import wait_for_all
from smhook.cli.check import print_each
from smhook.cli.output import say
from smhook.cluster.launchers import resolve_worker
from smhook.cluster.process import this_launch
from smhook.config import switches, values
from smhook.config.settings import Settings
from smhook.config.sources import resolve_settings
from smhook.exceptions import RunNotFound, SMHookError
from smhook.hook import BaseHook
from smhook.job.history import Resume
from smhook.job.order import Order, read_reports
from smhook.reader.journal import Ending
from smhook.reader.trainings import of_launch
from smhook.reader.trial import Trial, create_trial
from smhook.rules import Findings, verdicts
from smhook.rules.checking import check_each
from smhook.rules.failure import failure_of

_NOTHING = "nothing could be judged"
#: A verdict of fewer than this share of the rules says little.
_FEW = 0.2
_AUDITED = ("sample_mixing", "future_leak")
_NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5}
_STEPS = re.compile(rf"needs .*?(\d+|{'|'.join(_NUMBERS)}) (?:training |saved )?steps")
_TOO_SHORT = re.compile(
    r"too (few|little|noisy)|warm(ing )?-?up|\b(yet|still|epochs?)\b|validation|\d or more|"
    r"readings|as the run ends|only just"
)


class Judged(NamedTuple):
    """One training, and the verdict on it."""

    result: Findings
    trial: Trial

    def doubts(self) -> Iterator[str]:
        result, trial = self.result, self.trial
        if trial.status == "signal":
            yield "the job was interrupted"
        keys = (str(note.data.get("key")) for note in trial.notes("notice"))
        if trial.notes("gap") or trial.damage or any(x.startswith("failed:") for x in keys):
            yield "a part of the recording failed"
        if not result.ok:
            return
        if not result.was_judged:
            yield _NOTHING
        elif len(result.passed) < _FEW * (len(result.passed) + len(result.skipped)):
            yield "little could be judged"
        elif any(each.rule == "loss_not_decreasing" for each in result.skipped):
            yield "the loss's trend could not be judged"
        if _is_audited() and set(_AUDITED).isdisjoint(result.passed):
            yield "the audit could judge nothing"


def main(order: Order, ending: Ending) -> int:
    """Returns the exit status that `smhook check` would have."""
    reports, worker = read_reports(order.reports), resolve_worker(Settings("."), None)
    shutil.rmtree(order.reports, ignore_errors=True)
    runs = {x: x in reports["own"] for x in sorted(reports["run"] | reports["own"])}
    if worker.rank != 0 or switches.switched_off():
        return 0
    if ending.outcome == "exception" and worker.world_size == 1 and not any(runs.values()):
        with contextlib.suppress(SMHookError, OSError):
            runs |= _record_failure(order.arguments, ending)
    if not runs and ending.outcome == "exception":  # before there was a hook to tell of it
        with contextlib.suppress(SMHookError):
            settings = resolve_settings(order.arguments)
            Notifier(settings.notify, settings.out_dir).tell(failure_of(ending, worker.name))
            wait_for_all()
    if not runs:
        say(
            "smhook: found nothing to attach to, so nothing was recorded. It attaches when a "
            f"model of one of these is trained: {', '.join(order.frameworks)}."
        )
    remark = " The script made its own hook, and was left alone." * any(runs.values())
    calm: dict[str, list[Judged]] = {}
    results = []
    for out_dir in runs:
        try:
            trainings = _judge(out_dir, is_alone=worker.world_size == 1)
        except RunNotFound:
            say(f"smhook: no step was recorded in {out_dir}.{remark}")
            continue
        except (SMHookError, OSError) as error:
            say(f"smhook: the run cannot be checked: {error}")
            continue
        results.append(result := _combined(trainings))
        if steps := switches.step_limit():
            _say_what_is_left(result, steps)
        if result.ok:
            calm[out_dir] = trainings
        else:
            say()
            print_each(
                [each for each in result.findings if each.severity != "info"], reports["shown"]
            )
            say(f"smhook: {_verdict(trainings)}{remark} Run: {out_dir}", "bold")
            say(f"For plots: smhook report {shlex.quote(out_dir)} --output report.html")
    if calm:
        more = f" and {len(calm) - 1} more" * (len(calm) > 1)
        trainings = [each for of_run in calm.values() for each in of_run]
        say(f"smhook: {_verdict(trainings)}{remark} Run: {next(iter(calm))}{more}")
    return 1 if not all(results) else 0 if any(x.was_judged for x in results) else 2


def _say_what_is_left(result: Findings, steps: int) -> None:
    for each in (x for x in result.skipped if x.rule in _AUDITED and _is_audited()):
        say(f"smhook: {each.rule} was skipped: {each.reason}.")
    if later := [x.rule for x in result.skipped if _needs_longer(x.reason, steps)]:
        say(f"smhook: these rules need a longer run: {', '.join(later)}.")


def _needs_longer(reason: str, steps: int) -> bool:
    """Whether a rule was skipped for want of steps, and not of a kind of model or of a setting."""
    if "profile" in reason or not (least := _STEPS.search(reason)):
        return bool(_TOO_SHORT.search(reason))
    return steps < (_NUMBERS.get(least[1]) or int(least[1]))


def _is_audited() -> bool:
    return values.as_flag("SMHOOK_AUDIT", os.environ.get("SMHOOK_AUDIT") or False)


def _judge(out_dir: str, is_alone: bool) -> list[Judged]:
    trial = create_trial(out_dir)
    own = of_launch(trial._run.trainings, this_launch())
    if not own and is_alone:  # else the chief had a `smhook run` of its own
        raise RunNotFound
    names = own or trial._run.covered
    results = check_each(trial, names).values()
    return [Judged(x, trial._still_of(name)) for x, name in zip(results, names, strict=True)]


def _combined(trainings: Sequence[Judged]) -> Findings:
    return verdicts.combine(dict(enumerate(each.result for each in trainings)))


def _verdict(trainings: Sequence[Judged]) -> str:
    """One sentence, with all that keeps it from being a clean bill of health."""
    result, count = _combined(trainings), len(trainings)
    headline = result.headline
    if rules := ", ".join(dict.fromkeys(each.rule for each in result.findings)):
        headline = f"No warnings, and {headline} for information" if result.ok else headline
        headline += f" ({rules})"
    doubts = Counter(doubt for each in trainings for doubt in each.doubts())
    if not (result.was_judged or result.findings):
        del doubts[_NOTHING]  # the headline says so
    said = [f"in {n} {doubt}" if n < count else doubt for doubt, n in doubts.items()]
    where, but = f" in {count} trainings" * (count > 1), f", but {' and '.join(said)}" * bool(said)
    return f"{headline}{where}{but}; {result.tally}."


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
    sys.exit(main(Order(**order), Ending(**failure[0]) if failure else Ending("finished")))
