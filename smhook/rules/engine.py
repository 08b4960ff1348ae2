"""Runs rules over steps. The job and the reader drive this same class."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from smhook._messages import log
from smhook.model.mode import Mode
from smhook.reader.trial import Trial
from smhook.rules.actions import STOP, MalformedAction, actions_of, refusals
from smhook.rules.builtin import RULES
from smhook.rules.causes import Causes
from smhook.rules.context import Context, has_only_timings
from smhook.rules.finding import SEVERITIES, Finding, Findings, Skipped
from smhook.rules.probe import Probe
from smhook.rules.recent import RecentTrial
from smhook.rules.registry import Choice
from smhook.rules.rule import Rule
from smhook.rules.watched import Watch
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step


class Engine:
    """Each method returns the leading findings that are new. A rule that raises is dropped."""

    def __init__(
        self,
        choices: Sequence[Choice],
        trial: Trial | None = None,
        on_failure: Callable[[str, Exception], None] | None = None,
    ) -> None:
        self.attempt: int | None = None
        #: The first error or warning of a rule that asks to stop training, leading or not.
        self.stopping: Finding | None = None
        self._choices = choices
        self._trial = trial
        self._on_failure = on_failure
        self._context = Context()
        self._rules: list[Rule] = []
        self._on_every_step: list[Rule] = []
        self._leading: list[Finding] = []
        self._watches: dict[str, Watch] = {}
        self._stoppers: set[str] = set()
        self._judged: set[str] = set()
        self._failures: dict[str, str] = {}
        self._reasons: dict[str, str] = {}

    @property
    def probes(self) -> list[Probe]:
        """Those of the attempt's rules, each once."""
        return list({id(x): x for rule in self._rules for x in rule.probes}.values())

    def take_wishes(self) -> dict[Mode, int]:
        """For each mode, the step by which a rule would like another look."""
        wishes, self._context.wishes = self._context.wishes, {}
        return wishes

    def begin(self, attempt: int, framework: str = "") -> list[Finding]:
        """Conclude the attempt before, and start the rules afresh."""
        concluded = self.conclude()
        self.attempt, self._context, self._watches = attempt, Context(framework), {}
        for choice in self._choices:
            try:
                self._rules.append(self._start(choice, attempt))
            except MalformedAction:
                raise
            except Exception as error:
                self._fail(choice.name, error)
        self._on_every_step = [rule for rule in self._rules if rule.every_step]
        self._causes = Causes({rule.name: rule.explains for rule in self._rules})
        return concluded

    def observe(self, step: Step) -> list[Finding]:
        """Show the rules a step of the chief's."""
        if has_only_timings(step):
            return self._show_timings(step, self._rules)
        self._context.advance(step)
        is_looking = self._context.is_looking
        if not (is_looking or step.blocks or step.tensors):
            return self._run(self._on_every_step, "observe", step)
        if is_looking:
            try:
                with np.errstate(all="ignore"):
                    self._context.look_closer(step)
            except Exception:  # the rules that read the same data report it as their own failure
                log.debug("smhook: a step could not be read", exc_info=True)
        rules = self._rules if is_looking else self._on_every_step
        if self._context.saw_trees:
            self._on_every_step = _for_trees(self._on_every_step)
            rules = rules if step.blocks or step.tensors else _for_trees(rules)
        if self._trial is None and names.LAST_LOOK in step.scalars:
            # The job has shown the rest of this step already, and a user's rule expects it once.
            rules = [rule for rule in rules if type(rule) in RULES]
        return self._show(step, rules)

    def observe_other(self, step: Step) -> list[Finding]:
        """Show another worker's step to the rules that want all workers."""
        if has_only_timings(step):
            return self._show_timings(step, [x for x in self._rules if x.all_workers])
        self._context.advance_to_other(step)
        rules = self._rules if self._context.is_looking else self._on_every_step
        return self._show(step, [x for x in rules if x.all_workers])

    def wait(self, seconds: float) -> list[Finding]:
        return self._run(self._rules, "wait", seconds)

    def conclude(self) -> list[Finding]:
        with np.errstate(all="ignore"):
            found = self._run(self._rules, "conclude")
        for rule in self._rules:
            watch = self._watches.get(rule.name)
            if rule.skip_reason:
                self._reasons[rule.name] = rule.skip_reason
            elif rule.has_data or (watch is not None and watch.has_values):
                self._judged.add(rule.name)
            else:
                lack = f"it needs {rule.needs}" if rule.needs else "it got no values from any step"
                if rule.of_networks and self._context.has_trees:
                    lack = "it needs a neural network"
                self._reasons.setdefault(rule.name, f"no data: {lack}")
        self._rules, self._on_every_step = [], []
        return found

    def result(self) -> Findings:
        """The verdicts on the attempts concluded. A cause that recurs in several is shown once."""
        causes: dict[object, Finding] = {}
        for finding in self._leading:
            key = (finding.rule, finding.severity, finding.layer or finding.tensor)
            if key in causes:
                causes[key].consequences.append(finding)
            else:
                causes[key] = replace(finding, consequences=list(finding.consequences))
        fired = {each.rule for lead in self._leading for each in (lead, *lead.consequences)}
        passed, skipped = [], []
        for name in (choice.name for choice in self._choices):
            if name in self._failures:
                skipped.append(Skipped(name, self._failures[name]))
            elif name in self._judged - fired:
                passed.append(name)
            elif name not in fired:
                skipped.append(Skipped(name, self._reasons.get(name, "no data: it saw no step")))
        ordered = sorted(
            causes.values(), key=lambda each: (SEVERITIES.index(each.severity), each.global_step)
        )
        return Findings(ordered, passed, skipped)

    def _start(self, choice: Choice, attempt: int) -> Rule:
        trial, context = self._trial, self._context
        # A rule that does not say when it has data is watched for the values that it reads.
        kind = choice.rule if isinstance(choice.rule, type) else type(choice.rule)
        reads_trial = kind.observe is Rule.observe or kind.invoke_at_step is not Rule.invoke_at_step
        if reads_trial or not choice.rule.needs:
            watch = self._watches[choice.name] = Watch()
            trial = watch.over(RecentTrial() if reads_trial and trial is None else trial)
            context = watch.over(context)
        rule = choice.make(None if self._trial is None else trial)
        rule.base_trial, rule.attempt, rule.context = trial, attempt, context
        rule.has_data, rule.skip_reason = False, None
        if STOP in actions_of(rule):
            self._stoppers.add(rule.name)
        if self._trial is not None and rule.name not in self._reasons.keys() | self._judged:
            for refusal in refusals(rule, inside_the_job=False):
                log.warning("smhook: %s", refusal)
        rule.start()
        return rule

    def _show_timings(self, step: Step, rules: Sequence[Rule]) -> list[Finding]:
        """The other rules see the same steps, and so give the same verdicts, as unprofiled."""
        return self._show(step, [rule for rule in rules if Kind.TIMING in rule.reads])

    def _show(self, step: Step, rules: Sequence[Rule]) -> list[Finding]:
        with np.errstate(all="ignore"):
            try:
                return self._run(rules, "observe", step)
            finally:
                self._context.release()

    def _run(self, rules: Sequence[Rule], method: str, *arguments: object) -> list[Finding]:
        found: list[Finding] = []
        step: Any = arguments[0] if method == "observe" else None
        for rule in rules:
            try:
                if rule.needs and step is not None:  # most calls, so the shortest way
                    verdict = rule.observe(step)
                else:
                    verdict = getattr(rule, method)(*self._watched(rule, arguments))
                if verdict is not None:
                    found += _findings_in(verdict)
            except Exception as error:
                self._rules = [each for each in self._rules if each is not rule]
                self._on_every_step = [each for each in self._rules if each.every_step]
                self._fail(rule.name, error)
        if not found:
            return found
        stopping = (x for x in found if x.rule in self._stoppers and x.severity != "info")
        self.stopping = self.stopping or next(stopping, None)
        leading = self._causes.add(found)
        self._leading += leading
        return leading

    def _watched(self, rule: Rule, arguments: tuple[object, ...]) -> tuple[object, ...]:
        watch = self._watches.get(rule.name)
        if rule.needs or watch is None or type(rule).observe is Rule.observe:
            return arguments  # it says when it has data, or reads the trial instead
        return tuple(watch.step(x) if isinstance(x, Step) else x for x in arguments)

    def _fail(self, name: str, error: Exception) -> None:
        log.debug("smhook: the rule %s failed", name, exc_info=error)
        self._failures[name] = f"it raised {type(error).__name__}: {error}"
        if self._on_failure is not None:
            self._on_failure(name, error)


def _for_trees(rules: Sequence[Rule]) -> list[Rule]:
    return [x for x in rules if not x.of_networks or getattr(x, "is_narrowed", False)]


def _findings_in(verdict: Any) -> list[Finding]:
    findings = [*verdict] if hasattr(verdict, "__iter__") else [verdict]
    for finding in findings:
        if not isinstance(finding, Finding):
            raise TypeError(f"a rule gives None or self.finding(step, message), not {finding!r}")
    return findings
