"""Rules that say what went wrong, in which layer, at which step. See docs/rules.md."""

from smhook.rules.finding import Finding, Findings, Skipped
from smhook.rules.rule import Rule

__all__ = ["Finding", "Findings", "Rule", "Skipped"]
