"""The base of all rules."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from smhook._messages import log
from smhook.exceptions import ConfigError, RuleEvaluationConditionMet
from smhook.reader.trial import Trial
from smhook.rules.actions import actions_of, refusals
from smhook.rules.context import Context
from smhook.rules.finding import SEVERITIES, Finding, Severity
from smhook.rules.parameters import Names, Pattern
from smhook.rules.probe import Probe
from smhook.rules.recent import RecentTrial
from smhook.rules.required import NOT_SAVED, RequiredTensors
from smhook.rules.table import Table, is_chosen
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Array
from smhook.values.step import Step

Verdict = Finding | Iterable[Finding] | None


class Rule:
    """Sees the steps of one attempt in order, and reports what is wrong with them.

    Its parameters are the keyword arguments of its constructor, such as a dataclass's fields.
    Only the first finding of a rule for each layer and severity is kept.
    """

    #: The class's name in snake case, unless the class sets it.
    name: ClassVar[str] = "rule"
    #: What data the rule needs. If this is set, the rule is skipped unless it sets `has_data`;
    #: if not, unless it reads a value that exists.
    needs: ClassVar[str] = ""
    #: True if it has nothing to look for in boosted trees.
    of_networks: ClassVar[bool] = False
    #: False to see only steps with probes' notes, and of those with tensors or statistics
    #: the first 10 and then one in 25, however often they are saved, and `health`'s extra looks.
    #: It is read after `start`.
    every_step = True
    #: True to see each worker's steps, and not only the chief's.
    all_workers: ClassVar[bool] = False
    #: With Kind.TIMING, it also sees the steps that hold nothing but the profiler's data.
    reads: ClassVar[tuple[Kind, ...]] = ()
    #: False for a rule that runs only when it is named.
    by_default: ClassVar[bool] = True
    #: The rules whose findings go beneath this one's, unless they were made earlier. "*" is all.
    explains: ClassVar[tuple[str, ...]] = ()
    #: Inside the job, these see live tensors and store numbers for it. It is read after `start`.
    probes: Sequence[Probe] = ()

    has_data = False
    #: Why the rule can give no verdict, if it cannot. It counts as it is when the attempt ends.
    skip_reason: str | None = None
    #: smdebug's actions, as JSON text. "stoptraining" stops a job that runs the rule.
    action_str: str | None = None
    #: The run, beside the job and afterwards. None inside the job.
    base_trial: Trial | None = None
    attempt = 0
    #: What all rules share: the course of the loss, and the step's statistics as a table.
    context: Context

    def __init__(
        self,
        base_trial: Trial | None = None,
        action_str: str = "",
        other_trials: Sequence[Trial] | None = None,
    ) -> None:
        """smdebug's arguments. Only `invoke_rule` needs `base_trial`."""
        self.action_str = action_str or self.action_str
        actions_of(self)
        self.base_trial = base_trial
        self.other_trials = other_trials

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__)
            cls.name = cls.name.lower()

    def start(self) -> None:
        """An attempt begins: set up the state."""

    def observe(self, step: Step) -> Verdict:
        """Look at a step. Return or yield findings; keep nothing that grows with the run."""
        if isinstance(self.base_trial, RecentTrial):
            self.base_trial.add(step)
        try:
            has_fired = self._fires_at(step.global_step)
        except NOT_SAVED:
            return None
        return (
            self.finding(step, f"The condition of {self.rule_name} is met.") if has_fired else None
        )

    def wait(self, seconds: float) -> Verdict:
        """Outside the job: it is running, and has written no step for this long."""
        return None

    def conclude(self) -> Verdict:
        """The attempt's last step has been shown."""
        return None

    def finding(
        self,
        step: Step,
        message: str,
        advice: str = "",
        *,
        severity: Severity = "warning",
        tensor: str | None = None,
        layer: str | None = None,
    ) -> Finding:
        """A finding at this step. `layer` defaults to the layer of `tensor`."""
        if severity not in SEVERITIES:
            raise ValueError(f"severity must be one of {SEVERITIES}, not {severity!r}")
        if layer is None and tensor is not None and tensor in step.infos:
            layer = step.infos[tensor].layer
        place = (step.mode, step.mode_step, step.global_step, step.worker, layer, tensor)
        return Finding(self.name, severity, *place, message, advice)

    # smdebug's interface: override `invoke_at_step` in place of `observe`.

    other_trials: Any = None
    logger = log

    @functools.cached_property
    def rule_name(self) -> str:
        return type(self).__name__

    @functools.cached_property
    def req_tensors(self) -> RequiredTensors:
        return RequiredTensors(lambda: self.trials)

    @functools.cached_property
    def _unsaid_refusals(self) -> Iterator[str]:
        return iter(refusals(self, inside_the_job=False))

    @property
    def trials(self) -> list[Trial]:
        if self.base_trial is None:
            raise ConfigError(f"{self.rule_name} reads a trial, and was given none.")
        return [self.base_trial, *(self.other_trials or ())]

    def set_required_tensors(self, step: int) -> None:
        """Name what `invoke_at_step` will read, with `self.req_tensors.add`."""

    def invoke_at_step(self, step: int) -> bool:
        """Whether the rule fires at this global step of `self.base_trial`."""
        return False

    def invoke(self, step: int) -> None:
        """Wait for a global step, and raise RuleEvaluationConditionMet if the rule fires at it."""
        self.trials[0].wait_for_steps([step])
        if self._fires_at(step):
            for refusal in self._unsaid_refusals:
                log.warning("smhook: %s", refusal)
            raise RuleEvaluationConditionMet(f"{self.rule_name} fired at step {step}.")

    def _fires_at(self, step: int) -> bool:
        self.req_tensors.clear()
        self.set_required_tensors(step)
        self.req_tensors.fetch()
        return bool(self.invoke_at_step(step))


class NetworkRule(Rule):
    """One about neural networks, for which the steps that all rules look at are enough."""

    of_networks = True
    every_step = False


@dataclass(kw_only=True, eq=False)
class SelectingRule(Rule):
    """One whose own choice of tensors the user can replace."""

    collection_names: Names = ()
    tensor_regex: Pattern | None = None

    @functools.cached_property
    def is_narrowed(self) -> bool:
        return bool(self.collection_names or self.tensor_regex)

    def is_chosen(self, info: TensorInfo) -> bool:
        return is_chosen(info, self.collection_names, self.tensor_regex)

    def chosen_rows(self, table: Table) -> Array:
        return table.layout.chosen(self.collection_names, self.tensor_regex)
