"""Watching a step that runs op by op, where variables can be read as it goes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from smhook_tf.steps.capture import StepCapture
from smhook_tf.steps.names import own_variables
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.watch import Watch, unwatched


def take_weights(
    recording: Recording, capture: StepCapture, layer: Any, root: Any, in_fit: bool
) -> None:
    """Before a layer runs. It may have been built only a moment ago."""
    if not in_fit:
        capture.model(root)
    if root in capture.models:
        if not all(map(recording.names.knows, own_variables(layer))):
            recording.names.survey(root)
        capture.weights(own_variables(layer))


@contextlib.contextmanager
def watch_eagerly(
    recording: Recording, capture: StepCapture | None, in_fit: bool, always: bool = False
) -> Iterator[Watch]:
    """Watch the block, unless its step saves nothing and `always` is false."""
    watch = recording.watch()
    if capture is not None:
        saves = recording.writes and capture.step.plan.kinds
        if not (always or saves or recording.traces_incidents):
            with unwatched():
                yield watch
            return
        watch.before_layer = functools.partial(take_weights, recording, capture, in_fit=in_fit)
        watch.before_update = functools.partial(capture.before_update, is_compiled=False)
    with watch.everything():
        yield watch
