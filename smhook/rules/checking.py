"""Rules over a stored run: afterwards, or beside the job."""

import heapq
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from smhook.model.step import Step
from smhook.reader.trial import Trial, create_trial
from smhook.rules.engine import Engine
from smhook.rules.finding import Finding, Findings
from smhook.rules.registry import choose

Run = Trial | str | os.PathLike[str]

_POLL_SECS = 0.5
_START_SECS = 30.0


def check(
    trial: Run,
    rules: Any = None,
    *,
    follow: bool = False,
    timeout: float = 3600.0,
    on_finding: Callable[[Finding], object] | None = None,
) -> Findings:
    """What is wrong with a run, given as a Trial, a path or a URL. docs/rules.md has `rules`.

    With `follow`, go on until the job ends, or has written no step for `timeout` seconds; a run
    that does not exist yet is waited for, for up to 30 s. `on_finding` is called with each
    leading finding as it is made.
    """
    choose(rules)  # a mistake is refused before any wait
    if not isinstance(trial, Trial):
        trial = create_trial(trial, timeout=min(timeout, _START_SECS) if follow else 0.0)
    feed = _Feed(trial, rules, on_finding)
    last_news = time.monotonic()
    while True:
        has_ended = trial.loaded_all_steps
        if feed.catch_up():
            last_news = time.monotonic()
        # On SageMaker, smdebug never marks a run as ended.
        if not has_ended and (follow or not trial.notes("smdebug")):
            feed.wait()
        if has_ended or not follow or time.monotonic() - last_news > timeout:
            return feed.finish()
        time.sleep(_POLL_SECS)


class _Feed:
    """Gives an engine each step once, with the other workers' after the chief's."""

    def __init__(
        self, trial: Trial, rules: Any, on_finding: Callable[[Finding], object] | None
    ) -> None:
        self._trial = trial
        self._rules = rules
        self._on_finding = on_finding
        self._engine: Engine | None = None
        self._next: dict[str | None, int] = {}
        self._chief: str | None = None
        self._newest_attempt = -1
        self._last_time = 0.0

    def catch_up(self) -> bool:
        """Run the rules on the steps that are new, and return whether there were any."""
        self._rewind_for_new_attempts()
        has_news = False
        for is_chief, step in self._new_steps():
            engine = self._engine or self._make_engine()
            has_news, self._last_time = True, max(self._last_time, step.wall_time)
            if engine.attempt is None or step.attempt > engine.attempt:
                self._tell(engine.begin(step.attempt))
            if step.attempt == engine.attempt:
                self._tell(engine.observe(step) if is_chief else engine.observe_other(step))
        return has_news

    def wait(self) -> None:
        if self._engine is not None and self._engine.attempt == self._newest_attempt:
            self._tell(self._engine.wait(time.time() - self._last_time))

    def finish(self) -> Findings:
        engine = self._engine or self._make_engine()
        if engine.attempt is None:
            engine.begin(max(self._newest_attempt, 0))
        self._tell(engine.conclude())
        return engine.result()

    def _make_engine(self) -> Engine:
        self._engine = Engine(choose(self._rules, outside_the_job=True), self._trial)
        return self._engine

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

    def _tell(self, findings: Iterable[Finding]) -> None:
        for finding in findings if self._on_finding else ():
            self._on_finding(finding)  # type: ignore[misc]
