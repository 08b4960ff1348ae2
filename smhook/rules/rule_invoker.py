"""smdebug's way to run a rule: `invoke_at_step`, which reads the trial itself."""

from smhook._messages import log
from smhook.exceptions import RuleEvaluationConditionMet
from smhook.rules.required import NOT_SAVED
from smhook.rules.rule import Rule


def invoke_rule(
    rule_obj: Rule,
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
