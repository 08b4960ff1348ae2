"""Watching a step that runs op by op, where variables can be read as it goes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from smhook_tf.capture import Shared, StepCapture
from smhook_tf.names import own_variables
from smhook_tf.watch import Watch, unwatched


def take_weights(shared: Shared, capture: StepCapture, layer: Any, root: Any, in_fit: bool) -> None:
    """Before a layer runs. It may have been built only a moment ago."""
    if not in_fit:
        capture.model(root)
    if root in capture.models:
        if not all(map(shared.names.knows, own_variables(layer))):
            shared.names.survey(root)
        capture.weights(own_variables(layer))


@contextlib.contextmanager
def watch_eagerly(
    shared: Shared, capture: StepCapture | None, in_fit: bool, always: bool = False
) -> Iterator[Watch]:
    """Watch the block, unless its step saves nothing and `always` is false."""
    watch = shared.watch()
    if capture is not None:
        if not (always or shared.traces_incidents or (shared.writes and capture.step.plan.kinds)):
            with unwatched():
                yield watch
            return
        watch.before_layer = functools.partial(take_weights, shared, capture, in_fit=in_fit)
        watch.before_update = functools.partial(capture.before_update, is_compiled=False)
    with watch.everything():
        yield watch
