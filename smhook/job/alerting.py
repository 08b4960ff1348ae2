"""An attempt's alerts, and which rank sends each."""

import contextlib
import time
import zlib

from smhook.alerts.notifier import Notifier
from smhook.alerts.trackers import Trackers
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.format import paths
from smhook.rules.builtin.non_finite import ASK_ANOTHER_RANK, ExplodingTensor
from smhook.rules.engine import Engine
from smhook.rules.finding import Finding
from smhook.rules.registry import Choice, chosen
from smhook.storage import Store
from smhook.values.step import join_parts

_ANSWER_SECS = 2.0
_MOST_UNAGREED = 8
#: The head start of the rank that made a NaN, which alone can say where.
_YIELD_SECS = 2.0


class Alerting:
    """The first rank to claim a rule in the store tells of it. With no store, a few ranks do."""

    def __init__(
        self, recorder: Recorder, store: Store, attempt: paths.AttemptId | None, is_chief: bool
    ) -> None:
        self._store, self._attempt, self._is_chief = store, attempt, is_chief
        self._recorder, self._worker = recorder, recorder.worker
        self._has_told_of_nan = False
        self._notifier = Notifier(recorder.settings.notify, store.url, self._claim)
        self._trackers = recorder.listeners.find(Trackers)

    def tell(self, finding: Finding) -> None:
        self._has_told_of_nan |= finding.rule == ExplodingTensor.name
        self._notifier.tell(finding)
        if self._trackers is not None:
            self._trackers.tell(finding)

    def tell_of_last_step(self) -> None:
        """Of a NaN in it, for a job that stands still: the rules see a step as the next begins."""
        recorder, step = self._recorder, self._recorder.step
        rule = chosen(recorder.settings.rules, ExplodingTensor)
        if rule and step and (parts := list(step.sent)) and not self._has_told_of_nan:
            engine = Engine([Choice(rule)])
            engine.begin(recorder.attempt)
            observe = engine.observe if recorder.scope is Scope.ALL else engine.observe_other
            for finding in observe(join_parts(parts)):
                self.tell(finding)

    def _claim(self, finding: Finding) -> bool:
        if self._attempt is not None and self._worker.world_size > 1:
            time.sleep(_YIELD_SECS if finding.advice == ASK_ANOTHER_RANK else 0)
            path = f"{paths.ALERTS}/{self._attempt}/{zlib.crc32(finding.rule.encode()):08x}"
            store, name = self._store.limited(_ANSWER_SECS, tries=1), self._worker.name.encode()
            with contextlib.suppress(OSError):
                return store.put_new(path, name) or store.read(path) == name
            return self._is_chief or (self._worker.rank or 0) < _MOST_UNAGREED
        return self._is_chief
