"""One training of the zoo, and the verdict that it should get."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from smhook.rules import Findings


@dataclass(frozen=True)
class Case:
    name: str
    #: Called with the run's folder, a seed and `options`.
    train: Callable[..., None]
    options: Mapping[str, Any] = field(default_factory=dict)
    #: The rule that should lead, or None for a healthy run, and the layer that it should name.
    rule: str | None = None
    layer: str | None = None
    #: Whether something changes in mid-run. `train` is then told the step, as `onset`.
    begins_later: bool = False

    def onset(self, seed: int) -> int | None:
        """From 110 to 209, so that it falls anywhere between two looks."""
        drawn = zlib.crc32(f"{self.name} {seed}".encode())
        return 110 + drawn % 100 if self.begins_later else None

    def run(self, out_dir: str, seed: int) -> None:
        timing = {"onset": self.onset(seed)} if self.begins_later else {}
        self.train(out_dir, seed, **self.options, **timing)


def healthy(name: str, train: Callable[..., None], **options: Any) -> Case:
    return Case(name, train, options)


def fault(name: str, expected: str, train: Callable[..., None], **options: Any) -> Case:
    """`expected` is a rule, or "rule in layer"."""
    rule, _, layer = expected.partition(" in ")
    return Case(name, train, options, rule, layer or None)


def in_mid_run(*cases: Case) -> list[Case]:
    return [replace(case, name=f"later_{case.name}", begins_later=True) for case in cases]


def is_right(result: Findings, rule: str | None, layer: str | None) -> bool:
    """A fault must be named by a leading error or warning; a healthy run must get neither."""
    if rule is None:
        return result.ok
    serious = [finding for finding in result.findings if finding.severity != "info"]
    return any(x.rule == rule and layer in (None, x.layer) for x in serious)
