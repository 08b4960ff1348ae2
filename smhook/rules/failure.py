"""The verdict on how a job ended, which only a reader can give."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from smhook._messages import human_bytes
from smhook.model.mode import Mode
from smhook.reader.journal import Ending, Header, Journal
from smhook.reader.stalls import stalls_beside
from smhook.reader.timeline import AttemptInfo, Timeline, first_to_fail
from smhook.rules.builtin.stalls import StalledTrainingRule
from smhook.rules.finding import JOB_FAILED, STILL_RUNNING, Finding, Findings, Severity, Skipped
from smhook.rules.hangs import PHASES, Hang, some_of
from smhook.rules.profiled.memory import LEAK_ADVICE, MemoryGrowth
from smhook.rules.rule import Rule
from smhook.rules.trends import KINDS, readings_in
from smhook.storage import Store
from smhook.values.names import MEMORY

_PHASES = {
    **PHASES,
    "step": "during the step",
    "script": "in the script's own code",
}
TERMINATED = "The job did not finish: it was interrupted by SIGTERM, as in a preemption."
_INTERRUPTED = "The job did not finish: it was interrupted by Ctrl-C."
_HUNG = "The job hung."
_TREND = re.compile(r"memory (had grown by|was) \d")
_PEER_IS_GONE = re.compile(r"(?i)(closed|reset) by peer|remote process exited")
_GAVE_UP = re.compile(r"(?i)time[d ]*out|abort|by peer|remote process")
_OUT_OF_MEMORY = re.compile(r"(?i)out ?of ?memory|MemoryError|allocate memory|signal: Killed")
_VANISHED = "left no record of its end"
_KILLED = (
    "Look for the out-of-memory killer (`dmesg`, the scheduler's log), a crash in native code or "
    "a lost machine. If the store was out, `smhook sync` may still bring the job's end."
)


class JobFailed(Rule):
    """The job raised, exited with an error, was killed or was interrupted."""

    name = JOB_FAILED
    needs = "the job's end"

    @classmethod
    def judge(cls, timeline: Timeline, went_on_to: Sequence[Header], store: Store) -> Findings:
        """`went_on_to` are the beginnings of the run's other attempts."""
        shown = dict.fromkeys(view.journal.attempt for view in timeline.views)
        attempts = [timeline.describe(number) for number in shown]
        findings = [
            x for each in attempts for x in cls._findings(timeline, each, went_on_to, store)
        ]
        if findings:
            return Findings(findings[::-1], [], [])
        if attempts and attempts[-1].status in ("finished", "stopped"):
            return Findings([], [cls.name], [])
        is_running = attempts and attempts[-1].status == "running"
        reason = STILL_RUNNING if is_running else f"no data: it needs {cls.needs}"
        return Findings([], [], [Skipped(cls.name, reason)])

    @classmethod
    def _findings(
        cls, timeline: Timeline, attempt: AttemptInfo, others: Sequence[Header], store: Store
    ) -> Iterator[Finding]:
        group = timeline.attempts[attempt.number]
        process = (group[0].header or Header()).process
        went_on = any(x.process == process and x.wall_time > attempt.started for x in others)
        # smdebug names no process, and on SageMaker it marks no end.
        is_unknowable = attempt.status == "unknown" and (went_on or not process)
        if attempt.status in ("finished", "stopped", "running") or is_unknowable:
            return
        cause = first_to_fail(group) or group[0]
        found = failure_of(
            Ending(attempt.status, attempt.detail, 0, _place_of(cause)), cause.worker
        )
        fates = _fates(timeline, attempt)
        vanished = [worker for worker, fate in fates.items() if fate == _VANISHED]
        is_aftermath = attempt.detail == "SIGTERM" or _PEER_IS_GONE.search(attempt.detail or "")
        is_killed = attempt.status == "unknown" or bool(vanished and is_aftermath)
        if is_killed:
            message = "The job was killed at or after this step, and left no record of its end."
            worker = (vanished or [cause.worker])[0]
            found = replace(found, worker=worker, severity="error", message=message, advice=_KILLED)
        if stalls := stalls_beside(store, group[0]):
            ended = cause.ending.wall_time if cause.ending else 0.0
            found = after_a_stall(found, Hang(stalls), ended)
        if not is_a_hang(found) and (is_killed or _OUT_OF_MEMORY.search(attempt.detail or "")):
            found = _with_memory(found, group, is_killed)
        severity, message, advice = found.severity, found.message, found.advice
        if len(fates) > 1:
            message = f"{message.rstrip('.')}. {_by_fate(fates)}"
        if attempt.number != max(timeline.attempts):
            severity, advice = "info", "Nothing, unless it recurs."
            message = f"Attempt {attempt.number}, which a later one took over from: {message}"
        elif went_on and attempt.status == "exception":
            severity, message = "info", f"The script handled this, and went on: {message}"
        yield replace(found, severity=severity, message=message, advice=advice)


def attempt_named_in(finding: Finding) -> int:
    """The number of an attempt that a later one took over from, else -1."""
    named = re.match(r"Attempt (\d+), ", finding.message)
    return int(named[1]) if named and finding.rule == JOB_FAILED else -1


def is_about_memory(finding: Finding) -> bool:
    return finding.rule == JOB_FAILED and bool(_TREND.search(finding.message))


def is_a_hang(finding: Finding) -> bool:
    return finding.rule == JOB_FAILED and finding.message.startswith(_HUNG)


def after_a_stall(failure: Finding, hang: Hang, ended: float) -> Finding:
    """A rank that fails as it waits for another is the victim, however good the other's reason."""
    is_killed = failure.advice == _KILLED
    has_waited = any(x.worker == failure.worker for x in hang.waiting)
    is_victim = has_waited and (is_killed or _GAVE_UP.search(failure.message))
    verdict = StalledTrainingRule().judge(hang, ended)
    was_ended = is_killed or failure.severity == "info"
    if is_victim or (was_ended and verdict and verdict.severity != "info"):
        ending = "" if hang.stalls[0].world_size > 1 else failure.message
        return hang.finding(JOB_FAILED, "error", _HUNG, ending)
    places = "; ".join(map(str, hang.groups[:2]))
    return replace(failure, message=f"{failure.message.rstrip('.')}. It had stood still: {places}.")


def _with_memory(failure: Finding, group: Sequence[Journal], is_killed: bool) -> Finding:
    """With the trend of the rank that failed, or else of the chief."""
    noted = readings_in(x for each in group for x in each.notes if x.kind == MEMORY)
    own = {key: x for key, x in noted.items() if key[0] == failure.worker} or noted
    if is_killed:  # nobody is killed for an accelerator's memory
        own = {key: x for key, x in own.items() if key[1] != "device"}
    message, advice = failure.message.rstrip("."), failure.advice
    for (worker, kind), readings in own.items():
        trend = readings.latest()
        if trend and trend.growth >= max(MemoryGrowth.min_bytes, 0.1 * trend.first.value):
            message += f". {worker}'s {KINDS[kind]} had grown {trend}"
            message += ", so the out-of-memory killer is the likely cause" * is_killed
            message += f". The limits that smhook could see left {human_bytes(readings.room)}."
            return replace(failure, message=message, advice=f"{LEAK_ADVICE} {advice}")
    for (worker, kind), readings in list(own.items())[:1] if is_killed else ():
        last = readings.points[-1]
        message += (
            f". {worker}'s {KINDS[kind]} was {human_bytes(last.value)} at global step {last.step}, "
            f"with {human_bytes(readings.room)} left, and showed no steady growth"
        )
    return replace(failure, message=f"{message}.")


def failure_of(ending: Ending, worker: str) -> Finding:
    """What one worker's exception or signal says by itself."""
    place = ending.place
    severity: Severity = "info" if ending.outcome == "signal" else "error"
    if ending.outcome == "exception":
        where = _PHASES.get(str(place.get("phase")), "" if "step" in place else "before a step")
        line = f", at {place['line']}" if place.get("line") else ""
        message = f"The job failed {where}".rstrip() + f"{line}. {ending.detail}"
        advice = "Mend the error, then run the job again or resume it from a checkpoint."
    else:
        message = _INTERRUPTED if ending.detail == "SIGINT" else TERMINATED
        advice = "To carry on, resume it from a checkpoint."
    mode = Mode.__members__.get(str(place.get("mode")), Mode.TRAIN)
    steps = (int(place.get("step", 0)), int(place.get("global_step", 0)))
    layer = place.get("layer")
    return Finding(JOB_FAILED, severity, mode, *steps, worker, layer, None, message, advice)


def _place_of(journal: Journal) -> Mapping[str, Any]:
    """As the ending has it, else the last step that the worker is known to have reached."""
    place: dict[str, Any] = {}
    if len(journal.rows):
        row = journal.rows[-1]
        place = {"mode": Mode(int(row["mode"])).name, "step": int(row["mode_step"])}
        place["global_step"] = int(row["global_step"])
    if journal.passed - 1 > place.get("global_step", -1):
        start = (journal.header or Header()).start
        reached = journal.progress if journal.progress.global_step else start
        trained = max(reached.mode_steps[Mode.TRAIN] - 1, 0)
        place = {"mode": "TRAIN", "step": trained, "global_step": journal.passed - 1}
    return place | dict(journal.ending.place if journal.ending else {})


def _fates(timeline: Timeline, attempt: AttemptInfo) -> dict[str, str]:
    """A rank that stores nothing still records an exception or a signal, if it has a hook."""
    journals = {x.worker: x for x in timeline.attempts[attempt.number]}
    have_hooks = len(journals) > 1 or attempt.world_size == 2
    fates = {}
    for worker in (f"worker_{rank}" for rank in range(min(attempt.world_size, 1 << 20))):
        journal = journals.get(worker)
        if journal is not None and (ending := journal.ending) is not None:
            verb = {"exception": "raised", "signal": "got", "stopped": "was stopped:"}
            has_verb = ending.outcome in verb
            fates[worker] = f"{verb[ending.outcome]} {ending.detail}" if has_verb else "finished"
        elif journal is not None and any(note.kind == "signal" for note in journal.notes):
            fates[worker] = "got SIGTERM"
        else:
            fates[worker] = _VANISHED if journal or have_hooks else "recorded nothing"
    return fates


def _by_fate(fates: Mapping[str, str]) -> str:
    workers: dict[str, list[str]] = {}
    for worker, fate in fates.items():
        workers.setdefault(fate[:160] + "..." * (len(fate) > 160), []).append(worker)
    rarest = sorted(workers.items(), key=lambda pair: len(pair[1]))[:8]
    lines = [f"{some_of(names)} {fate}" for fate, names in rarest]
    return f"Ranks: {'; '.join(lines)}."
