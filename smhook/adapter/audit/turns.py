"""When the audit runs, and what it leaves in the run."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from smhook._messages import log
from smhook._redaction import error_text
from smhook.adapter.audit.future import judge_future, next_token
from smhook.adapter.audit.rerun import CannotAudit, Rerun
from smhook.adapter.audit.samples import judge_samples
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.model.mode import Mode
from smhook.values import names

#: Of an attempt's looks. A branch that starts at zero lets nothing through on the first.
_TURNS = (0, 4, 10)


class Audit(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._looks, self._latest = -1, -1
        recorder.listeners.add([self] if recorder.settings.audit else [])

    def attempt_began(self) -> None:
        self._looks, self._latest = -1, -1
        self._recorder.look_closely(1)  # a resumed job's first may be far off

    def is_due(self, step: OpenStep) -> bool:
        recorder = self._recorder
        is_training = step.mode in (Mode.TRAIN, Mode.GLOBAL) and recorder.scope is Scope.ALL
        if not (recorder.settings.audit and is_training and step.plan.health_due):
            return False
        self._looks += step.global_step != self._latest
        self._latest = step.global_step
        return self._looks in _TURNS

    @staticmethod
    def run(
        step: OpenStep, rerun: Callable[[], AbstractContextManager[Rerun]], is_part: bool = False
    ) -> None:
        """`is_part` if the loop joins this pass to others, by code that cannot be run again."""
        try:
            with rerun() as made:
                sources = made.main_sources()
                labels = {x: found for x in sources if (found := next_token(x, made.targets))}
                samples, future = judge_samples(made, sources, labels), judge_future(made, labels)
        except Exception as error:  # it is the user's model, which may not bear a second pass
            log.debug("smhook: the audit could not run", exc_info=True)
            why = error if isinstance(error, CannotAudit) else f"it raised {error_text(error)}"
            samples = future = {"reason": f"the audit could not run, as {why}"[:300]}
        verdicts = {"sample_mixing": samples, "future_leak": future}
        for rule, verdict in verdicts.items():
            if is_part and verdict.get("share") == 0:
                verdict = {"reason": "the loop calls the model's parts, and only they were audited"}
            step.note(names.AUDIT, rule=rule, **verdict)
