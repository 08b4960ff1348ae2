"""`train_on_batch` and its kin, which tell no callback that they run."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from smhook.adapter import Mode
from smhook.exceptions import StopTraining
from smhook.probes import Probes
from smhook_tf.fit.callback import Calls
from smhook_tf.fit.runner import VERBS
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.autograph import new_patches


class OnBatch:
    """Each call is one step, run as `fit` would run it."""

    def __init__(self, recording: Recording, calls: Calls) -> None:
        self._recording, self._calls = recording, calls
        self._recorder = recording.recorder
        self.followed: list[Any] = []
        self._patches = new_patches()
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()

    def follow(self, model: Any) -> None:
        if model not in self.followed:
            self.followed.append(model)
            for mode, verb in VERBS.items():
                self._patches.wrap(
                    model, f"{verb}_on_batch", functools.partial(self.run, model, mode)
                )

    def run(
        self, model: Any, mode: Mode, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        recorder, calls = self._recorder, self._calls
        if not recorder.active or recorder.manual:
            return method(*args, **kwargs)
        getattr(model, f"make_{VERBS[mode]}_function")()
        recorder.guard("beginning a batch", calls.before_batch)(model, mode, None)
        try:
            result = method(*args, **kwargs)
            recorder.guard("ending a batch", calls.after_batch)(_as_logs(mode, result))
        finally:
            calls.restore()
        if mode is Mode.TRAIN:
            self._after_update(model)
        return result

    def detach(self) -> None:
        self.followed.clear()
        self._patches.undo()

    def _after_update(self, model: Any) -> None:
        step, reason = self._recorder.step, self._recorder.stop_reason
        self._trained.add(model)
        if len(self._trained) > 1 and step is not None and Probes.due(step):
            self._recording.health.rivals(step)
        if reason is not None and getattr(model, "stop_training", False):
            raise StopTraining(reason)


def _as_logs(mode: Mode, result: Any) -> dict[str, Any]:
    if mode is Mode.PREDICT:
        return {"outputs": result}
    return result if isinstance(result, dict) else {}
