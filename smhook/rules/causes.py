"""One leading finding for each cause."""

from collections import Counter
from collections.abc import Mapping, Sequence

from smhook.rules.finding import SEVERITIES, Finding

_MOST_OF_A_RULE = 20
#: Whatever keeps a model from learning can also leave its output constant.
_EXPLAINED_WITH = {"constant_output": "loss_not_decreasing"}


class Causes:
    """Files each finding beneath an earlier one that explains it.

    It never looks ahead, so a finding that led when the job made it still leads afterwards.
    """

    def __init__(self, explains: Mapping[str, Sequence[str]]) -> None:
        self._explains = explains
        self._leading: list[Finding] = []
        self._seen: set[object] = set()
        self._counts: Counter[str] = Counter()

    def add(self, findings: Sequence[Finding]) -> list[Finding]:
        """Take findings that were made together, and return those of them that lead."""
        fresh = [finding for finding in findings if self._is_new(finding)]
        rules = {finding.rule for finding in fresh}
        depth = {x: sum(self._accounts_for(other, x) for other in rules - {x}) for x in rules}
        fresh.sort(key=lambda finding: (SEVERITIES.index(finding.severity), depth[finding.rule]))
        known = len(self._leading)
        for finding in fresh:
            cause = next((each for each in self._leading if self._caused(each, finding)), None)
            (self._leading if cause is None else cause.consequences).append(finding)
        return self._leading[known:]

    def _is_new(self, finding: Finding) -> bool:
        key = (finding.rule, finding.severity, finding.layer or finding.tensor)
        if key in self._seen or self._counts[finding.rule] >= _MOST_OF_A_RULE:
            return False
        self._seen.add(key)
        self._counts[finding.rule] += 1
        return True

    def _accounts_for(self, cause: str, effect: str) -> bool:
        explained = self._explains.get(cause, ())
        return cause == effect or any(
            x in explained for x in (effect, _EXPLAINED_WITH.get(effect), "*")
        )

    def _caused(self, cause: Finding, effect: Finding) -> bool:
        if SEVERITIES.index(effect.severity) < SEVERITIES.index(cause.severity):
            return False
        chain = (cause, *cause.consequences)
        return any(self._accounts_for(each.rule, effect.rule) for each in chain)
