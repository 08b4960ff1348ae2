"""A training's verdict as a test's assertion."""

import os
from collections.abc import Iterable
from typing import Any

from smhook._messages import printable
from smhook.config import checks
from smhook.hook import BaseHook
from smhook.reader.trial import Trial
from smhook.rules import Findings, check
from smhook.rules.finding import STILL_RUNNING
from smhook.rules.registry import choose


def assert_healthy(
    run: BaseHook | Trial | str | os.PathLike[str],
    require: str | Iterable[str] = (),
    *,
    rules: Any = None,
) -> Findings:
    """Fail unless the training ended with no error and no warning, and these rules all ran.

    A hook is closed first. `rules` is as for `smhook.check`, whose result is returned.
    """
    __tracebackhide__ = True
    required = list(checks.strings("require", require))
    names = {choice.name for choice in choose(required, outside_the_job=True)}
    if isinstance(run, BaseHook):
        run.close()
        run = run.out_dir
    result = check(run, rules)
    lines = []
    for finding in (x for x in result.findings if x.severity != "info"):
        lines += [f"{finding.severity}: {finding}", f"  Try: {finding.advice}"]
        lines += [f"  With it: {each}" for each in finding.consequences[:3]]
    reasons = {each.rule: each.reason for each in result.skipped}
    fired = {x.rule for each in result.findings for x in (each, *each.consequences)}
    for name in sorted(names - fired - set(result.passed)):
        reason = reasons.get(name, "it is not among the rules that ran; add it with rules=")
        lines.append(f"{name} is required, but gave no verdict: {reason}")
    if any(reason.endswith(STILL_RUNNING) for reason in reasons.values()):
        lines.append("The training has not ended. Close its hook, or pass the hook itself.")
    elif not result.was_judged:
        lines.append("No rule could judge the training.")
    if lines:
        path = run.path if isinstance(run, Trial) else os.fspath(run)
        raise AssertionError("\n".join(map(printable, [f"{path} is not shown healthy.", *lines])))
    return result
