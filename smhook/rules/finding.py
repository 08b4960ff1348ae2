"""What rules report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from smhook import notebook
from smhook._messages import printable
from smhook.model.mode import Mode

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
JOB_FAILED, STALLED, MEMORY_GROWTH = "job_failed", "stalled_training_rule", "memory_growth"
STILL_RUNNING = "the job is still running"


@dataclass(frozen=True)
class Finding:
    """One cause. `step` counts within `mode`; `consequences` are the findings that it explains."""

    rule: str
    severity: Severity
    mode: Mode
    step: int
    global_step: int
    worker: str
    layer: str | None
    tensor: str | None
    message: str
    advice: str
    consequences: list["Finding"] = field(default_factory=list, hash=False)
    #: The training's number, in a run that holds several.
    training: int | None = None

    def to_json(self) -> dict[str, Any]:
        consequences = [each.to_json() for each in self.consequences]
        fields = vars(self) | {"mode": self.mode.name, "consequences": consequences}
        return {key: x for key, x in fields.items() if key != "training" or x is not None}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Finding":
        consequences = [cls.from_json(each) for each in data["consequences"]]
        return cls(**{**data, "mode": Mode[data["mode"]], "consequences": consequences})

    def of_training(self, training: int) -> "Finding":
        consequences = [each.of_training(training) for each in self.consequences]
        return replace(self, training=training, consequences=consequences)

    @property
    def heading(self) -> str:
        layer = f" in {self.layer}" if self.layer else ""
        worker = "" if self.worker == "worker_0" else f" on {self.worker}"
        training = "" if self.training is None else f" of training {self.training}"
        return f"{self.rule}{layer} at {self.mode.name} step {self.step}{training}{worker}"

    @property
    def lines(self) -> list[str]:
        """As a terminal shows it, without its consequences."""
        advice = [f"  Try: {self.advice}"] if self.advice else []
        return [f"{self.severity}: {self.heading}", f"  {self.message}", *advice]

    def __str__(self) -> str:
        return f"{self.heading}: {self.message}"


@dataclass(frozen=True)
class Skipped:
    """A rule that could give no verdict."""

    rule: str
    reason: str


@dataclass(frozen=True)
class Findings:
    """The verdicts on a run: findings by severity, then by step. Falsy unless it is `ok`."""

    findings: list[Finding]
    passed: list[str]
    skipped: list[Skipped]
    #: False if no rule could look at the training itself.
    was_judged: bool = True

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        """Whether there is no error and no warning."""
        return all(finding.severity == "info" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "passed": list(self.passed),
            "skipped": [dict(vars(each)) for each in self.skipped],
        }

    @property
    def headline(self) -> str:
        if count := len(self.findings):
            return f"{count} finding{'s' * (count > 1)}"
        if not self.was_judged:
            return "No verdict: no rule could judge"
        is_running = any(each.reason.endswith(STILL_RUNNING) for each in self.skipped)
        return f"No findings so far, and {STILL_RUNNING}" if is_running else "No findings"

    @property
    def tally(self) -> str:
        return f"{len(self.passed)} rules passed, {len(self.skipped)} skipped"

    def __str__(self) -> str:
        lines = [f"{each.severity}: {each}" for each in self.findings] or [f"{self.headline}."]
        return "\n".join([*map(printable, lines), f"{self.tally}."])

    def _repr_html_(self) -> str:
        rows = [(x.severity, x.heading, x.message, x.advice) for x in self.findings]
        return notebook.table(self.tally, ("severity", "finding", "evidence", "try"), rows)
