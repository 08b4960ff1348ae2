"""Rules that say what went wrong, in which layer, at which step. See docs/rules.md."""

from smhook.rules.checking import check
from smhook.rules.finding import Finding, Findings, Skipped
from smhook.rules.probe import Probe
from smhook.rules.rule import Rule
from smhook.rules.rule_invoker import invoke_rule

__all__ = ["Finding", "Findings", "Probe", "Rule", "Skipped", "check", "invoke_rule"]
