"""Following `fit`, `evaluate` and `predict` from a callback's events."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from smhook.adapter import Mode, Phase
from smhook_tf import _private
from smhook_tf.fit.outside import OutsideView
from smhook_tf.fit.runner import VERBS, Runner, is_made_by_keras
from smhook_tf.steps.recording import Recording

_MOST_RUNNERS = 12  # each keeps its graphs, and so its model, alive


class Calls:
    """A Runner takes the place of the model's function from a batch's start until it is called.

    So the model is as the user left it whenever another callback saves, copies or evaluates it.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # Compiling again makes a new function, and so a new runner.
        self._runner_for = functools.lru_cache(_MOST_RUNNERS)(functools.partial(Runner, recording))
        self._swapped: tuple[dict[str, Any], str, Any, Any] | None = None
        self._outside: OutsideView | None = None

    def before_batch(self, model: Any, mode: Mode, batches: int | None) -> None:
        self.restore()
        attribute = f"{VERBS[mode]}_function"
        function = getattr(model, attribute)
        if why := _why_not_inside(function, mode):
            self._outside = OutsideView(self._recording, model, mode, why)
            self._outside.before_batch()
            return
        runner = self._runner_for(model, mode, function)
        runner.batches = batches

        def run_once(data: Any) -> Any:
            self.restore()
            return runner(data)

        # Past `__setattr__`, which would have Keras track the value, at a cost on every step.
        self._swapped = (vars(model), attribute, function, run_once)
        vars(model)[attribute] = run_once
        if mode is Mode.PREDICT:  # which fetches its batches before it calls the function
            self._recording.profiler.enter(Phase.DATA_WAIT)

    def after_batch(self, logs: Mapping[str, Any]) -> None:
        outside, self._outside = self._outside, None
        if outside is not None:
            outside.after_batch(logs)

    @property
    def awaits_logs(self) -> bool:
        return self._outside is not None

    def restore(self) -> None:
        """Undo what is left of a batch that was announced."""
        if self._swapped is not None:
            (attributes, name, function, ours), self._swapped = self._swapped, None
            if attributes.get(name) is ours:
                attributes[name] = function
        if self._outside is not None:
            self._outside.abandon()
            self._outside = None

    def detach(self) -> None:
        self.restore()
        self._runner_for.cache_clear()


def _why_not_inside(function: Any, mode: Mode) -> str | None:
    if keras.backend.backend() != "tensorflow":
        return f"a callback cannot see inside a step on Keras's {keras.backend.backend()} backend"
    if not (_private.concat and _private.reduce_per_replica):
        return "this version of Keras runs its steps in an unknown way"
    if not is_made_by_keras(function):
        return f"the model's {VERBS[mode]}_function is not the one that Keras made"
    return None
