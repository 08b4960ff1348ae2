"""smdebug's way to write and run a rule: `invoke_at_step`, which reads the trial itself."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from smhook._messages import log
from smhook.exceptions import (
    RuleEvaluationConditionMet,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)

if TYPE_CHECKING:
    from smhook.reader.tensor import Tensor
    from smhook.reader.trial import Trial
    from smhook.rules.rule import Rule

#: A rule that meets one of these at a step has nothing to say about that step.
NOT_SAVED = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


class RequiredTensors:
    """The tensors that `set_required_tensors` names for a step."""

    def __init__(self, rule: "Rule") -> None:
        self._rule = rule
        self._steps: dict[tuple[Trial, str], list[int]] = {}

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: "Trial | None" = None,
        should_match_regex: bool = False,
    ) -> None:
        trial, steps = self._or_base(trial), list(steps)
        matches = (
            [x for x in trial.tensor_names() if re.match(name, x)] if should_match_regex else [name]
        )
        for match in matches:
            known = self._steps.get((trial, match), [])
            self._steps[trial, match] = sorted({*known, *steps})

    def get_names(self, trial: "Trial | None" = None) -> list[str]:
        return [name for owner, name in self._steps if owner is self._or_base(trial)]

    def get(self, trial: "Trial | None" = None) -> "list[Tensor]":
        return [self._or_base(trial).tensor(name) for name in self.get_names(trial)]

    def get_tensor_steps(self, name: str, trial: "Trial | None" = None) -> list[int]:
        return self._steps[self._or_base(trial), name]

    def clear(self) -> None:
        self._steps.clear()

    def fetch(self) -> None:
        """Wait for the steps that were named."""
        for (trial, _), steps in self._steps.items():
            trial.wait_for_steps(steps)

    def _or_base(self, trial: "Trial | None") -> "Trial":
        return trial or self._rule.trials[0]


def invoke_rule(
    rule_obj: "Rule",
    start_step: int = 0,
    end_step: int | None = None,
    raise_eval_cond: bool = False,
) -> None:
    """Invoke a rule at each global step up to `end_step`, excluded, waiting for those to come.

    As in smdebug, it raises NoMoreData if the job ends first, which is how it ends without an
    `end_step`. Where the rule fires it logs that, or raises RuleEvaluationConditionMet.
    """
    step = start_step or 0
    while end_step is None or step < end_step:
        try:
            rule_obj.invoke(step)
        except NOT_SAVED as error:
            log.debug("smhook: %s: %s", rule_obj.rule_name, error)
        except RuleEvaluationConditionMet as met:
            if raise_eval_cond:
                raise
            log.warning("smhook: %s", met)
        step += 1
