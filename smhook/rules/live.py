"""Rules inside the job."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from smhook._messages import log
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.config.settings import Settings
from smhook.exceptions import StopTraining
from smhook.rules.actions import STOP, MalformedAction, actions_of, refusals
from smhook.rules.builtin import RULES
from smhook.rules.engine import Engine
from smhook.rules.finding import Finding
from smhook.rules.probe import Probe, StepViewer
from smhook.rules.registry import Choice, choose
from smhook.rules.rule import Rule
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

#: Steps that hold only finite numbers are judged together. A training step empties the
#: processor's caches, so that judging one alone costs several times as much.
_MOST_WAITING = 24


class LiveRules(Listener):
    """Runs `settings.rules` on each step, records what they find and acts on `on_finding`."""

    def __init__(self, recorder: Recorder, framework: str) -> None:
        self._recorder, self._framework = recorder, framework
        self._setting = recorder.settings.rules
        self._choices = choose(self._setting)
        self._acting = _with_actions(self._choices)
        self._engine: Engine | None = None
        self._probes: list[Probe] = []
        self._waiting: list[Step] = []
        self._prepare_to_act()

    def hand_over(self, findings: Sequence[Finding]) -> None:
        """From another thread. They are acted on as the next step begins."""
        self._recorder.errands.append(lambda: self._act(findings, may_stop=True))

    def attempt_began(self) -> None:
        self._engine, self._probes = None, []
        reads_timings = any(Kind.TIMING in choice.rule.reads for choice in self._choices)
        self._recorder.commits.show_timed_steps(self, reads_timings)
        if self._choices:
            self._engine = Engine(self._choices, on_failure=self._rule_failed)
            self._engine.begin(self._recorder.attempt, self._framework)
            self._probes = self._engine.probes
        for rule in self._acting:
            for refusal in refusals(rule, inside_the_job=True):
                self._recorder.notice(refusal, refusal)

    def step_began(self, step: OpenStep) -> None:
        if self._probes:
            step.viewer = StepViewer(self._recorder, self._probes)

    def step_ended(self, step: Step) -> None:
        if self._engine is None:
            return
        self._waiting.append(step)
        may_wait = self._may_wait and step.is_plain and math.isfinite(sum(step.scalars.values()))
        if not may_wait or len(self._waiting) > _MOST_WAITING:
            self._catch_up()

    def settings_changed(self, settings: Settings) -> None:
        is_new = settings.rules != self._setting
        choices = choose(settings.rules) if is_new else self._choices
        acting = _with_actions(choices) if is_new else self._acting
        self._catch_up()
        self._choices, self._setting, self._acting = choices, settings.rules, acting
        self._prepare_to_act()
        if is_new and self._recorder.started:
            self.attempt_began()

    def attempt_ending(self) -> None:
        self._catch_up()
        engine, self._engine = self._engine, None
        if engine is not None:
            self._act(engine.conclude(), may_stop=False)

    def _prepare_to_act(self) -> None:
        recorder, stops = self._recorder, any(STOP in actions_of(x) for x in self._acting)
        if stops != recorder.settings.has_stopping_rule:
            recorder.settings = replace(recorder.settings, has_stopping_rule=stops)
        # Steps wait only if nothing acts on a finding: it is the same one, logged some steps later.
        are_ours = all(choice.rule in RULES for choice in self._choices)
        self._may_wait = are_ours and not recorder.settings.may_stop

    def _catch_up(self) -> None:
        steps, self._waiting = self._waiting, []
        engine = self._engine
        if engine is not None:
            # Other workers hold only shards and incidents, which most rules would misjudge.
            observe = engine.observe if self._recorder.scope is Scope.ALL else engine.observe_other
            for step in steps:
                if findings := observe(step):
                    self._act(findings, may_stop=True)
                if engine.stopping is not None:
                    reason, engine.stopping = str(engine.stopping), None
                    self._recorder.request_stop(reason)
            for mode, latest in engine.take_wishes().items():
                self._recorder.selection.look_by(mode, latest, self._recorder.next_step(mode))

    def _act(self, findings: Sequence[Finding], may_stop: bool) -> None:
        recorder = self._recorder
        action = recorder.settings.on_finding
        for finding in findings:
            recorder.store_note(names.FINDING, **finding.to_json())
            is_serious = finding.severity != "info"
            level = logging.WARNING if is_serious else logging.DEBUG
            log.log(level, "smhook: %s %s", finding, finding.advice, extra={"finding": finding})
            reason = str(finding) if action == "stop" and is_serious else None
            if callable(action):
                try:
                    action(finding)
                except StopTraining as stop:  # by the framework's own means, and on every rank
                    reason = str(stop) or str(finding)
                except Exception as error:
                    recorder.failed_in_background("on_finding", error)
            if may_stop and reason is not None:
                recorder.request_stop(reason)

    def _rule_failed(self, name: str, error: Exception) -> None:
        self._recorder.failed_in_background(f"the rule {name}", error)


def _with_actions(choices: Sequence[Choice]) -> list[Rule]:
    """A constructor may set `action_str`, and adapters must know of a stop before training."""
    rules = []
    for choice in choices:
        try:
            if choice.rule not in RULES and actions_of(rule := choice.make(None)):
                rules.append(rule)
        except MalformedAction:
            raise
        except Exception:  # the engine reports it, when it makes the rule in its turn
            log.debug("smhook: the rule %s could not be made", choice.name, exc_info=True)
    return rules
