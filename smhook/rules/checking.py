"""Rules over a stored run: afterwards, or beside the job."""

import heapq
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from smhook.cluster.process import is_alive
from smhook.reader.trial import Trial, create_trial
from smhook.rules import verdicts
from smhook.rules.builtin.stalls import StalledTrainingRule
from smhook.rules.engine import Engine
from smhook.rules.failure import JobFailed
from smhook.rules.finding import JOB_FAILED, STILL_RUNNING, Finding, Findings, Skipped
from smhook.rules.registry import choose, chosen
from smhook.values.names import FINDING
from smhook.values.step import Step

Run = Trial | str | os.PathLike[str]

_POLL_SECS = 0.5
_START_SECS = 30.0
#: How long a script that lives on is given to begin its next training.
_NEXT_TRAINING_SECS = 5.0


def check(
    trial: Run,
    rules: Any = None,
    *,
    training: int | None = None,
    follow: bool = False,
    timeout: float = 3600.0,
    on_finding: Callable[[Finding], object] | None = None,
) -> Findings:
    """What is wrong with a run, given as a Trial, a path or a URL. docs/rules.md has `rules`.

    It covers all trainings of the newest launch, unless `training` or the Trial names one.
    With `follow`, go on until the job ends, or has written no step for `timeout` seconds; a run
    that does not exist yet is waited for, for up to 30 s. `on_finding` is called with each
    leading finding as it is made.
    """
    choose(rules)  # a mistake is refused before any wait
    if training is not None or not isinstance(trial, Trial):
        path = trial.path if isinstance(trial, Trial) else trial
        wait = min(timeout, _START_SECS) if follow else 0.0
        trial = create_trial(path, training=training, timeout=wait)
    trial.refresh()
    if follow:
        return _follow(trial, rules, timeout, on_finding)
    return verdicts.combine(check_each(trial, trial._run.covered, rules, on_finding))


def check_each(
    trial: Trial,
    trainings: Iterable[str],
    rules: Any = None,
    on_finding: Callable[[Finding], object] | None = None,
) -> dict[int, Findings]:
    """The verdicts on these trainings, by their numbers."""
    feeds = (Feed(trial, name, rules, on_finding) for name in trainings)
    return {feed.number: feed.finish() for feed in feeds}


def _follow(
    trial: Trial, rules: Any, timeout: float, on_finding: Callable[[Finding], object] | None
) -> Findings:
    run, feeds, results = trial._run, dict[str, Feed](), dict[str, Findings]()
    last_news = time.monotonic()
    while True:
        # Asked first: a process that is dead now has written all that the listing will show.
        had_ended = {name for name in run.covered if run.still_of(name).timeline.has_ended()}
        if trial.refresh():
            results = {name: x for name, x in results.items() if not feeds[name].has_more()}
        covered = run.covered
        for name in (x for x in covered if x not in results):
            feed = feeds[name] = feeds.get(name) or Feed(trial, name, rules, on_finding)
            if feed.catch_up():
                last_news = time.monotonic()
            if name in had_ended and feed.has_ended:
                results[name] = feed.finish()
            else:
                feed.wait()
        idle = time.monotonic() - last_news
        may_go_on = idle < _NEXT_TRAINING_SECS and feeds[covered[-1]].script_lives_on
        if idle > timeout or (results.keys() >= set(covered) and not may_go_on):
            done = {x: results[x] if x in results else feeds[x].finish() for x in covered}
            return verdicts.combine({feeds[name].number: done[name] for name in covered})
        time.sleep(_POLL_SECS)


class Feed:
    """Gives an engine each step of one training once, with the other workers' after the chief's."""

    def __init__(
        self,
        whole: Trial,
        name: str,
        rules: Any = None,
        on_finding: Callable[[Finding], object] | None = None,
    ) -> None:
        self._whole, self._name = whole, name
        self._trial = whole._still_of(name)
        self._choices = choose(rules, outside_the_job=True)
        self._rules = rules
        self._on_finding = on_finding
        self._engine = Engine([x for x in self._choices if x.rule is not JobFailed], self._trial)
        self._next: dict[str | None, int] = {}
        self._chief: str | None = None
        self._newest_attempt = -1
        self._last_time = 0.0
        self._stall_rule = chosen(rules, StalledTrainingRule)
        #: Kept out of the engine, since it is gone when the job goes on.
        self._stall: list[Finding] = []

    @property
    def number(self) -> int:
        return self._trial.training

    @property
    def has_ended(self) -> bool:
        return self._trial._timeline.has_ended()

    @property
    def script_lives_on(self) -> bool:
        processes = (x.header.process for x in self._trial._timeline.latest[:1] if x.header)
        return any(x.get("pid") != os.getpid() and is_alive(x) for x in processes)

    def has_more(self) -> bool:
        """Whether a training that had ended has been taken up again."""
        journals = self._whole._run.trainings.get(self._name, ())
        return any(journal.attempt > self._newest_attempt for journal in journals)

    def catch_up(self) -> bool:
        """Run the rules on the steps that are new, and return whether there were any."""
        self._trial._run = self._whole._run.still_of(self._name)
        self._rewind_for_new_attempts()
        engine, has_news = self._engine, False
        for is_chief, step in self._new_steps():
            has_news, self._last_time = True, max(self._last_time, step.wall_time)
            if engine.attempt is None or step.attempt > engine.attempt:
                framework = self._trial._timeline.describe(step.attempt).framework
                self._tell(engine.begin(step.attempt, framework))
            if step.attempt == engine.attempt:
                self._tell(engine.observe(step) if is_chief else engine.observe_other(step))
        return has_news

    def wait(self) -> None:
        if self._engine.attempt == self._newest_attempt:
            self._tell(self._engine.wait(time.time() - self._last_time))
        timeline, told = self._trial._timeline, [(x.severity, x.global_step) for x in self._stall]
        self._stall = []
        is_open = timeline.latest and not (timeline.has_ended() or timeline.has_failed())
        if self._stall_rule and is_open:
            stall = self._stall_rule.judge_running(self._whole._run.store, timeline.latest[0])
            self._stall = [stall] if stall else []
        self._tell([x for x in self._stall if (x.severity, x.global_step) not in told])

    def so_far(self) -> Findings:
        """What has been found in a job that goes on. No rule has passed or been skipped yet."""
        self.catch_up()
        self.wait()
        found = Findings(self._engine.result().findings + self._stall, [], [])
        found = verdicts.with_recorded(found, self._trial.notes(FINDING), self._rules)
        return Findings(self._numbered(found.findings), [], [Skipped(JOB_FAILED, STILL_RUNNING)])

    def finish(self) -> Findings:
        trial, engine = self._trial, self._engine
        self.catch_up()
        # On SageMaker, smdebug never marks a run as ended.
        if trial.status == "running" and not trial.notes("smdebug"):
            self.wait()
        else:
            self._stall = []
        if engine.attempt is None:
            engine.begin(max(self._newest_attempt, 0))
        self._tell(engine.conclude())
        result = engine.result()
        result = replace(result, findings=result.findings + self._stall)
        known = result.findings
        result = verdicts.with_recorded(result, trial.notes(FINDING), self._rules)
        if any(choice.rule is JobFailed for choice in self._choices):
            journals = (x for each in trial._run.trainings.values() for x in each)
            headers = [journal.header for journal in journals if journal.header]
            ending = JobFailed.judge(trial._timeline, headers, trial._run.store)
            result = verdicts.with_ending(result, ending)
        self._tell([each for each in result.findings if each not in known])
        return replace(result, findings=self._numbered(result.findings))

    def _numbered(self, findings: Sequence[Finding]) -> list[Finding]:
        is_only = len(self._whole._run.trainings) < 2
        return [each if is_only else each.of_training(self.number) for each in findings]

    def _rewind_for_new_attempts(self) -> None:
        for attempt in self._trial.attempts():
            if attempt.number > self._newest_attempt:
                self._newest_attempt = attempt.number
                self._next = {key: min(at, attempt.first_step) for key, at in self._next.items()}

    def _new_steps(self) -> Iterator[tuple[bool, Step]]:
        chiefs = self._steps_of(None)
        first = next(chiefs, None)
        if first is not None:
            self._chief = self._chief or first.worker
            chiefs = itertools.chain([first], chiefs)
        others = [self._steps_of(x) for x in self._trial.workers() if x != self._chief]
        streams = [((True, step) for step in chiefs)]
        streams += [((False, step) for step in steps) for steps in others]
        shown = None
        for is_chief, step in heapq.merge(*streams, key=lambda each: each[1].global_step):
            # Where the chief has no such step, the reader shows another worker's in its place.
            if is_chief:
                shown = (step.global_step, step.worker)
            if is_chief or shown != (step.global_step, step.worker):
                yield is_chief, step

    def _steps_of(self, worker: str | None) -> Iterator[Step]:
        for step in self._trial.iter_steps(worker=worker, start=self._next.get(worker, 0)):
            self._next[worker] = step.global_step + 1
            yield step

    def _tell(self, findings: Sequence[Finding]) -> None:
        for finding in self._numbered(findings) if self._on_finding else ():
            self._on_finding(finding)  # type: ignore[misc]
