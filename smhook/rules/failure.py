"""The verdict on how a job ended, which only a reader can give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from smhook.model.mode import Mode
from smhook.reader.journal import Ending, Header, Journal
from smhook.reader.timeline import AttemptInfo, Timeline, first_to_fail
from smhook.rules.finding import JOB_FAILED, STILL_RUNNING, Finding, Findings, Severity, Skipped
from smhook.rules.rule import Rule

_PHASES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
    "step": "during the step",
    "script": "in the script's own code",
}
TERMINATED = "The job did not finish: it was interrupted by SIGTERM, as in a preemption."
_INTERRUPTED = "The job did not finish: it was interrupted by Ctrl-C."
_MOST_RANKS_NAMED = 4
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
    def judge(cls, timeline: Timeline, went_on_to: Sequence[Header]) -> Findings:
        """`went_on_to` are the beginnings of the run's other attempts."""
        shown = dict.fromkeys(view.journal.attempt for view in timeline.views)
        attempts = [timeline.describe(number) for number in shown]
        findings = [x for each in attempts for x in cls._findings(timeline, each, went_on_to)]
        if findings:
            return Findings(findings[::-1], [], [])
        if attempts and attempts[-1].status in ("finished", "stopped"):
            return Findings([], [cls.name], [])
        is_running = attempts and attempts[-1].status == "running"
        reason = STILL_RUNNING if is_running else f"no data: it needs {cls.needs}"
        return Findings([], [], [Skipped(cls.name, reason)])

    @classmethod
    def _findings(
        cls, timeline: Timeline, attempt: AttemptInfo, others: Sequence[Header]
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
        worker, severity, message, advice = (
            cause.worker,
            found.severity,
            found.message,
            found.advice,
        )
        fates = _fates(timeline, attempt)
        vanished = [worker for worker, fate in fates.items() if fate == _VANISHED]
        if attempt.status == "unknown" or (vanished and attempt.detail == "SIGTERM"):
            worker, severity, advice = (vanished or [worker])[0], "error", _KILLED
            message = "The job was killed at or after this step, and left no record of its end."
        if len(fates) > 1:
            message = f"{message.rstrip('.')}. {_by_fate(fates)}"
        if attempt.number != max(timeline.attempts):
            severity, advice = "info", "Nothing, unless it recurs."
            message = f"Attempt {attempt.number}, which a later one took over from: {message}"
        elif went_on and attempt.status == "exception":
            severity, message = "info", f"The script handled this, and went on: {message}"
        yield replace(found, severity=severity, worker=worker, message=message, advice=advice)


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
        workers.setdefault(fate[:120], []).append(worker)
    lines = []
    for fate, names in sorted(workers.items(), key=lambda pair: len(pair[1]))[:8]:
        more = len(names) - _MOST_RANKS_NAMED
        lines.append(", ".join(names[:_MOST_RANKS_NAMED]) + f" and {more} more" * (more > 0))
        lines[-1] += f" {fate}"
    return f"Ranks: {'; '.join(lines)}."
