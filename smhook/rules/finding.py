"""What rules report."""

from dataclasses import dataclass, field
from typing import Any, Literal

from smhook import notebook
from smhook._messages import printable
from smhook.model.mode import Mode

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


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

    def to_json(self) -> dict[str, Any]:
        consequences = [each.to_json() for each in self.consequences]
        return vars(self) | {"mode": self.mode.name, "consequences": consequences}

    @property
    def heading(self) -> str:
        layer = f" in {self.layer}" if self.layer else ""
        worker = "" if self.worker == "worker_0" else f" on {self.worker}"
        return f"{self.rule}{layer} at {self.mode.name} step {self.step}{worker}"

    def __str__(self) -> str:
        return f"{self.heading}: {self.message}"


@dataclass(frozen=True)
class Skipped:
    """A rule that could give no verdict."""

    rule: str
    reason: str


@dataclass(frozen=True)
class Findings:
    """The verdicts on a run: findings by severity, then by step."""

    findings: list[Finding]
    passed: list[str]
    skipped: list[Skipped]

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
    def _tally(self) -> str:
        return f"{len(self.passed)} rules passed, {len(self.skipped)} skipped"

    def __str__(self) -> str:
        lines = [f"{each.severity}: {each}" for each in self.findings] or ["No findings."]
        return "\n".join([*map(printable, lines), f"{self._tally}."])

    def _repr_html_(self) -> str:
        rows = [(x.severity, x.heading, x.message, x.advice) for x in self.findings]
        return notebook.table(self._tally, ("severity", "finding", "evidence", "try"), rows)
