"""Putting verdicts together: the rules', those recorded in the job, and several trainings'."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from smhook.format.records import MALFORMED
from smhook.rules.failure import is_a_hang
from smhook.rules.finding import (
    JOB_FAILED,
    MEMORY_GROWTH,
    SEVERITIES,
    STALLED,
    Finding,
    Findings,
    Skipped,
)
from smhook.rules.registry import named_in
from smhook.values.step import Note


def with_recorded(result: Findings, notes: Iterable[Note], rules: Any) -> Findings:
    """Add what the job found with rules or parameters of its own.

    Only beside the default set, and not for a rule that `rules` names: that one is judged anew.
    """
    # The job could not know that its memory would level off.
    named = named_in(rules) | ({MEMORY_GROWTH} & set(result.passed))
    findings, seen = list(result.findings), set(map(_key, _flat(result.findings)))
    for note in notes if "default" in named else ():
        with contextlib.suppress(*MALFORMED):
            finding = Finding.from_json(note.data)
            is_new = finding.rule not in named and _key(finding) not in seen
            if is_new and finding.severity in SEVERITIES:
                findings.append(finding)
                seen.add(_key(finding))
    fired = {each.rule for each in _flat(findings)}
    passed = [name for name in result.passed if name not in fired]
    skipped = [each for each in result.skipped if each.rule not in fired]
    return Findings(_ordered(findings), passed, skipped, was_judged=bool(findings or passed))


def with_ending(result: Findings, ending: Findings) -> Findings:
    """That a job finished says nothing of its training, unless nothing else was asked."""
    was_judged = result.was_judged or not (result.skipped or ending.skipped)
    findings = _ordered([*ending.findings, *result.findings])
    has_hung = any(map(is_a_hang, ending.findings))
    passed = [name for name in result.passed if not (has_hung and name == STALLED)]
    return Findings(findings, passed + ending.passed, result.skipped + ending.skipped, was_judged)


def combine(results: Mapping[int, Findings]) -> Findings:
    """A rule has passed only if it did so in every training."""
    if len(results) == 1:
        return next(iter(results.values()))
    findings = _ordered([x for result in results.values() for x in result.findings])
    fired = {each.rule for each in _flat(findings)}
    skipped: dict[str, Skipped] = {}
    for number, result in results.items():
        for each in (x for x in result.skipped if x.rule not in fired):
            is_in_all = all(each in other.skipped for other in results.values())
            reason = each.reason if is_in_all else f"in training {number}, {each.reason}"
            skipped.setdefault(each.rule, replace(each, reason=reason))
    passed = dict.fromkeys(name for result in results.values() for name in result.passed)
    return Findings(
        findings,
        [name for name in passed if name not in fired and name not in skipped],
        list(skipped.values()),
        any(result.was_judged for result in results.values()),
    )


def _ordered(findings: list[Finding]) -> list[Finding]:
    def place(x: Finding) -> tuple[int, bool, int, int]:
        return SEVERITIES.index(x.severity), x.rule != JOB_FAILED, x.training or 0, x.global_step

    return sorted(findings, key=place)


def _flat(findings: Iterable[Finding]) -> list[Finding]:
    return [each for leading in findings for each in (leading, *leading.consequences)]


def _key(finding: Finding) -> object:
    return finding.rule, finding.severity
