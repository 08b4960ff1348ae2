"""Following `fit`, `evaluate` and `predict` from a callback's events."""

import functools
from collections.abc import Mapping
from typing import Any

from smhook.adapter import Mode, Phase
from smhook_tf import _private
from smhook_tf.fit.inside import InsideView, why_not_inside
from smhook_tf.fit.outside import OutsideView
from smhook_tf.fit.runner import VERBS, Runner, is_made_by_keras
from smhook_tf.framework import ON_TENSORFLOW
from smhook_tf.steps.recording import Recording

_MOST_RUNNERS = 12  # each keeps its graphs, and so its model, alive


class Calls:
    """A Runner takes the place of the model's function from a batch's start until it is called.

    So the model is as the user left it whenever another callback saves, copies or evaluates it.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        kind: Any = Runner if ON_TENSORFLOW else InsideView
        # Compiling again makes a new function, and so a new runner.
        self._runner_for = functools.lru_cache(_MOST_RUNNERS)(functools.partial(kind, recording))
        self._swapped: tuple[dict[str, Any], str, Any, Any] | None = None
        self._view: OutsideView | InsideView | None = None

    def before_batch(self, model: Any, mode: Mode, batches: int | None) -> None:
        self.restore()
        attribute = f"{VERBS[mode]}_function"
        function = getattr(model, attribute)
        if why := _why_not_inside(model, function, mode):
            self._view = OutsideView(self._recording, model, mode, why)
            self._view.before_batch()
            return
        runner = self._runner_for(model, mode, function)
        runner.batches = batches
        if not ON_TENSORFLOW:
            self._view = runner
            runner.before_batch()
            return

        def run_once(data: Any) -> Any:
            self.restore()
            return runner(data)

        # Past `__setattr__`, which would have Keras track the value, at a cost on every step.
        self._swapped = (vars(model), attribute, function, run_once)
        vars(model)[attribute] = run_once
        if mode is Mode.PREDICT:  # which fetches its batches before it calls the function
            self._recording.profiler.enter(Phase.DATA_WAIT)

    def after_batch(self, logs: Mapping[str, Any]) -> None:
        view, self._view = self._view, None
        if view is not None:
            view.after_batch(logs)

    @property
    def awaits_logs(self) -> bool:
        return self._view is not None

    def restore(self) -> None:
        """Undo what is left of a batch that was announced."""
        if self._swapped is not None:
            (attributes, name, function, ours), self._swapped = self._swapped, None
            if attributes.get(name) is ours:
                attributes[name] = function
        if self._view is not None:
            self._view.abandon()
            self._view = None

    def detach(self) -> None:
        self.restore()
        self._runner_for.cache_clear()


def _why_not_inside(model: Any, function: Any, mode: Mode) -> str | None:
    if not ON_TENSORFLOW and (why := why_not_inside(model)):
        return why
    if ON_TENSORFLOW and not (_private.concat and _private.reduce_per_replica):
        return "this version of Keras runs its steps in an unknown way"
    if not is_made_by_keras(function):
        return f"the model's {VERBS[mode]}_function is not the one that Keras made"
    return None
