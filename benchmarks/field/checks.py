"""What it takes to be right. Each check yields what is wrong, in words."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

_VALIDATION = re.compile(r"val|test")


@dataclass
class Launch:
    """One execution of a program."""

    status: int
    output: str
    #: By rank: its trainings, as programs/ledger.py wrote them.
    ledgers: list[list[dict]]


@dataclass
class Evidence:
    plain: Launch
    hooked: Launch
    #: What recorded.py found in the run.
    trainings: list[dict]
    verdict: dict

    def pairs(self) -> Iterator[tuple[str, dict, dict]]:
        """Each training as the trainer has it and as the run has it, after a label."""
        told = self.plain.ledgers[0]
        for number, truth in enumerate(told):
            found = self.trainings[number] if number < len(self.trainings) else None
            label = f"training {number}: " if len(told) > 1 else ""
            yield label, truth, found or {"steps": 0, "curves": {}}


def weights(evidence: Evidence) -> Iterator[str]:
    if evidence.hooked.status:
        yield f"exit status {evidence.hooked.status} under smhook"
    elif evidence.hooked.ledgers != evidence.plain.ledgers:
        yield "the weights or the trainer's losses differ under smhook"


def steps(evidence: Evidence) -> Iterator[str]:
    if len(evidence.trainings) != (count := len(evidence.plain.ledgers[0])):
        yield f"{len(evidence.trainings)} trainings, not {count}"
    for label, truth, found in evidence.pairs():
        if found["steps"] != len(truth["losses"]):
            yield f"{label}{found['steps']} steps, not {len(truth['losses'])}"


def losses(evidence: Evidence) -> Iterator[str]:
    for label, truth, found in evidence.pairs():
        curve = found["curves"].get(truth["loss_name"], [])
        stored = {count - 1: value for count, mode, value in curve if mode == "TRAIN"}
        # A step that backpropagated nothing has a sum of 0, which need not be stored.
        stored = {step: 0.0 for step, loss in enumerate(truth["losses"]) if loss == 0} | stored
        wrong = [
            f"step {step} has {stored.get(step)}, not {loss}"
            for step, loss in enumerate(truth["losses"])
            if step not in stored or not (loss is None or _same(stored[step], loss))
        ]
        if wrong:
            yield f"{label}{len(wrong)} of {len(truth['losses'])} are wrong: {wrong[0]}"


def validation(evidence: Evidence) -> Iterator[str]:
    """The batches' losses or a logged metric will do, but no stored `loss` may be false."""
    for label, truth, found in evidence.pairs():
        curves = found["curves"]
        told = _means(truth["validations"])
        batches = _means((n, x) for n, mode, x in curves.get("loss", []) if mode == "EVAL")
        logged = [
            _means((n, x) for n, _, x in curves[name])
            for name in filter(_VALIDATION.search, curves)
        ]
        for count in sorted({*told, *batches} - {0}):  # at 0 nothing has been trained
            loss = told.get(count)
            if count in batches and not _same(batches[count], loss):
                yield f"{label}after {count} steps it is {batches[count]}, not {loss}"
            elif count not in batches and not any(_same(x.get(count), loss) for x in logged):
                yield f"{label}after {count} steps {loss} is not recorded"


def findings(evidence: Evidence) -> Iterator[str]:
    for each in evidence.verdict["findings"]:
        if each["severity"] != "info":
            yield f"{each['rule']} at step {each['step']}: {each['message']}"
    if not evidence.verdict["passed"]:
        yield "no rule passed"


def lines(evidence: Evidence) -> Iterator[str]:
    own = set(map(_without_numbers, evidence.plain.output.splitlines()))
    added = [x for x in evidence.hooked.output.splitlines() if _without_numbers(x) not in own]
    if len(added) != 2 or "recording to" not in added[0]:
        yield f"{len(added)} lines: {[line[:60] for line in added[:4]]}"


CHECKS = (weights, steps, losses, validation, findings, lines)


def faults(evidence: Evidence) -> dict[str, list[str]]:
    """By check, for those that fail."""
    return {check.__name__: found for check in CHECKS if (found := list(check(evidence)))}


def _same(stored: float | None, told: float | None) -> bool:
    """To within the order in which float32 numbers were added."""
    return None not in (stored, told) and math.isclose(stored, told, rel_tol=1e-4, abs_tol=1e-6)


def _means(points) -> dict[int, float]:
    groups = defaultdict(list)
    for count, value in points:
        groups[count].append(value)
    return {count: statistics.fmean(values) for count, values in groups.items()}


def _without_numbers(line: str) -> str:
    """Times, ports, ids and the working folder differ between launches."""
    return re.sub(r"/plain|/hooked|[0-9a-f]{16,}|\s*\d[\d.]*", "0", line)
