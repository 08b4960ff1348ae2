"""`smhook check`."""

import os
import sys
from collections.abc import Container, Sequence
from typing import Annotated, Any

import typer

from smhook._messages import printable
from smhook.alerts.notifier import Notifier
from smhook.alerts.outbox import wait_for_all
from smhook.cli.output import JsonOption, RunArgument, TrainingOption, print_json, say
from smhook.config import values
from smhook.exceptions import ConfigError, InsufficientInformationForRuleInvocation
from smhook.rules import Finding, Findings, check
from smhook.rules.registry import choose

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold"}


def command(
    run: RunArgument,
    rules: Annotated[
        list[str] | None,
        typer.Option(
            "--rules",
            metavar="NAMES",
            help='Rules to run, between commas: names, "default", or module:Class.',
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="RULE.PARAMETER=VALUE", help="Set a rule's parameter."),
    ] = None,
    required: Annotated[
        list[str] | None,
        typer.Option("--require", metavar="NAMES", help="Fail if any of these rules is skipped."),
    ] = None,
    training: TrainingOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on checking until the job ends.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(min=0, help="Stop following after this many seconds without a step.")
    ] = 3600.0,
    notify: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Send findings and a failure there.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what went wrong in a run, in which layer and at which step.

    It covers every training of the newest launch. The exit status is 1 if there is an error or a
    warning, or a required rule was skipped, and 2 if no rule could judge.

    \b
    Example:
      smhook check runs/a --set dead_relu.threshold_layer=50
    """
    chosen = [name for each in rules or ["default"] for name in values.as_list("--rules", each)]
    if any(":" in name for name in [*chosen, *(required or [])]):
        sys.path.append(os.getcwd())  # for a rule in a file beside the script
    needed = [name for each in required or [] for name in values.as_list("--require", each)]
    needed_names = {choice.name for choice in choose(needed, outside_the_job=True)}
    notifier = Notifier(values.as_urls("--notify", notify), run)

    def announce(finding: Finding) -> None:
        notifier.tell(finding)
        if follow:
            stream = sys.stderr if as_json else sys.stdout
            print(printable(f"{finding.severity}: {finding}"), file=stream, flush=True)

    result = check(
        run,
        [*chosen, *needed, _parameters(settings or [])],
        training=training,
        follow=follow,
        timeout=timeout,
        on_finding=announce,
    )
    wait_for_all()
    if as_json:
        print_json(result.to_json())
    else:
        _print_verdict(result)
    unmet = [each for each in result.skipped if each.rule in needed_names]
    for each in unmet:
        print(printable(f"smhook: {each.rule} is required: {each.reason}"), file=sys.stderr)
    if unmet or not result.ok:
        raise typer.Exit(1)
    if not result.was_judged:
        raise InsufficientInformationForRuleInvocation(f"No rule could judge {run}.")


def _parameters(settings: list[str]) -> dict[str, dict[str, Any]]:
    parameters: dict[str, dict[str, Any]] = {}
    for setting in settings:
        key, is_set, value = setting.partition("=")
        rule, _, parameter = key.rpartition(".")
        if not (is_set and rule):
            raise ConfigError(f"--set takes RULE.PARAMETER=VALUE, not {setting!r}.")
        parameters.setdefault(rule, {})[parameter] = value
    return parameters


def print_each(findings: Sequence[Finding], shown: Container[str] = ()) -> None:
    """Of one whose message is among those `shown` already, only its training and consequences."""
    for finding in findings:
        is_new = finding.message not in shown
        lines = finding.lines if is_new else finding.lines[: finding.training is not None]
        for number, line in enumerate(lines):
            say(line, "" if number else _STYLES[finding.severity])
        by_rule: dict[str, list[Finding]] = {}
        for consequence in finding.consequences:
            by_rule.setdefault(consequence.rule, []).append(consequence)
        for first, *others in by_rule.values():
            more = f" (and {len(others)} more like it)" if others else ""
            if first.message not in shown:
                say(f"  With {'it' if is_new else finding.rule}: {first}{more}", "dim")
        if is_new:
            say()


def _print_verdict(result: Findings) -> None:
    print_each(result.findings)
    if result.passed:
        say(f"Passed: {', '.join(result.passed)}", "dim")
    unfed = [each.rule for each in result.skipped if "no data" in each.reason]
    for each in result.skipped:
        if each.rule not in unfed or len(unfed) <= 3:
            say(f"Skipped {each.rule}: {each.reason}", "dim")
    if len(unfed) > 3:
        say(f"{len(unfed)} rules had no data; --json says what each needs.", "dim")
    say(f"{result.headline}; {result.tally}.")
