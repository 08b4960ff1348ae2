"""The evidence of a hang and of a leak: the ranks' stacks, and memory over the steps."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from smhook.reader.journal import Journal
from smhook.reader.stalls import stalls_beside
from smhook.reader.trial import Trial
from smhook.rules.failure import attempt_named_in, is_about_memory
from smhook.rules.finding import JOB_FAILED, MEMORY_GROWTH, STALLED, Finding
from smhook.rules.hangs import Hang, some_of
from smhook.rules.trends import KINDS, readings_in
from smhook.values.names import MEMORY

_MOST_GROUPS, _MOST_LINES = 16, 6


def vitals_of(finding: Finding, trial: Trial) -> dict[str, Any]:
    """`ranks` are groups of them, `silent` names those without a stack, and `memory` has lines."""
    timeline = trial._timeline
    journals = timeline.attempts.get(attempt_named_in(finding), timeline.latest)
    found: dict[str, Any] = {"ranks": [], "silent": "", "memory": []}
    if finding.rule == MEMORY_GROWTH or is_about_memory(finding):
        found["memory"] = list(_memory(journals, finding.worker))[:_MOST_LINES]
    if finding.rule in (JOB_FAILED, STALLED) and journals:
        with contextlib.suppress(OSError):
            if stalls := stalls_beside(trial._run.store, journals[0]):
                hang = Hang(stalls)
                found |= {"ranks": list(_ranks(hang)), "silent": some_of(hang.silent)}
    return found


def _ranks(hang: Hang) -> Iterator[dict[str, Any]]:
    for group in hang.groups[:_MOST_GROUPS]:
        first = group.first
        yield {
            "text": str(group),
            "is_awaited": group.is_suspect and bool(hang.waiting),
            "worker": first.worker,
            "stack": first.stack,
            "threads": first.threads,
            "collectives": first.collectives,
        }


def _memory(journals: Sequence[Journal], worker: str) -> Iterator[dict[str, Any]]:
    noted = readings_in(x for each in journals for x in each.notes if x.kind == MEMORY)
    for (owner, kind), readings in sorted(noted.items(), key=lambda x: x[0][0] != worker):
        yield {
            "label": f"{owner}'s {KINDS[kind]}",
            "steps": [x.step for x in readings.points],
            "bytes": [x.value for x in readings.points],
            "limit": readings.points[-1].value + readings.room,
        }
