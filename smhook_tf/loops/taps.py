"""`wrap_tape`, `wrap_optimizer` and `with hook.step()`: the parts of a loop, as they run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from smhook.adapter import Mode, Phase
from smhook_tf.framework import tf
from smhook_tf.graphs.choice import without_tape_gradients
from smhook_tf.loops import tape as tapes
from smhook_tf.loops.embedded import Embedded
from smhook_tf.loops.loop import Loop
from smhook_tf.steps.eager import take_weights, watch_eagerly
from smhook_tf.steps.ending import misses_data_wait
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.autograph import new_patches
from smhook_tf.watching.cluster import local_replicas, replica_index
from smhook_tf.watching.seen import Role, with_role
from smhook_tf.watching.watch import Watch, is_unwatched


class Taps:
    """The wrappers stand aside wherever the whole step is already watched, as under `fit`."""

    def __init__(self, recording: Recording, loop: Loop) -> None:
        self._recording, self._loop = recording, loop
        self._recorder = recording.recorder
        self._is_possible = keras.backend.backend() == "tensorflow"
        self._guard = functools.partial(recording.recorder.guard, "following the loop")
        self._embedded = Embedded(recording, loop)
        self._watch: Watch | None = None
        self._block = contextlib.ExitStack()
        self._block_watch: Watch | None = None
        self._open_tapes = 0
        #: How many replicas have come to the end of the pass. Eager ones take turns.
        self._arrived = 0
        self._will_update = False
        self._patches = new_patches()

    def wrap_optimizer(self, optimizer: Any) -> None:
        if optimizer in self._recording.wrapped_optimizers:
            return
        self._recording.expect_optimizer(optimizer)
        for name, around in (("apply", self._apply), ("scale_loss", self._scale_loss)):
            self._patches.wrap(optimizer, name, functools.partial(around, optimizer))

    def wrap_tape(self, tape: Any) -> None:
        if not self._stands_aside():
            tapes.follow(tape, self if tf.executing_eagerly() else self._embedded)

    def give(self, name: str, store: Callable[[Any], None], value: Any) -> None:
        """Store a value of the user's: now, or each time the graph that is being traced runs."""
        if tf.executing_eagerly() or not tf.inside_function():
            store(value)
        elif (watch := Watch.current()) is not None and not watch.is_in_inner_graph:
            watch.add(Role.GIVEN, store, None, [tf.convert_to_tensor(value)])
        elif watch is not None or not is_unwatched():
            self._recorder.notice(
                f"skipped:{name}",
                f"{name} is not stored: it was given to the hook inside a graph that is not "
                "watched. Give it outside, or wrap the tf.function with hook.wrap_step.",
            )

    def begin_block(self, mode: Mode) -> None:
        capture = self._loop.begin(mode)
        if self._is_possible:
            watching = watch_eagerly(self._recording, capture, in_fit=False, always=True)
            self._block_watch = self._block.enter_context(watching)

    def end_block(self) -> None:
        watch, capture = self.leave_block(), self._loop.capture
        if capture is not None:
            seen = without_tape_gradients(watch.take()) if watch else []
            if watch and not (seen or capture.has_passes):
                self._recorder.notice(
                    "blind block",
                    "A `with hook.step():` block ran no layer, tape or optimizer eagerly, so it "
                    "stores only what it was given. For a tf.function use hook.wrap_step, and for "
                    "train_on_batch use hook.register_model, each without the block.",
                )
            self._loop.end_pass(seen, list(capture.updates), goes_on=True)
            self._loop.complete()

    def leave_block(self) -> Watch | None:
        self._block.close()
        watch, self._block_watch = self._block_watch, None
        return watch

    def detach(self) -> None:
        self.leave_block()
        self._watch = None
        self._patches.undo()

    def _stands_aside(self) -> bool:
        is_on = self._recorder.active and self._is_possible
        return not is_on or is_unwatched() or Watch.current() is not None

    def _eager_watch(self) -> Watch:
        if self._watch is None:
            self._watch = self._recording.watch()
            self._watch.before_layer = self._before_layer
            self._watch.before_update = self._before_update
            misses_data_wait(self._recording.profiler)
        return self._watch

    # An eager tape

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        with contextlib.ExitStack() as watching:
            if not self._open_tapes and self._guard(self._begin_pass)():
                watching.enter_context(self._eager_watch().forward())
            if not (self._open_tapes or self._recording.expects_optimizer):
                patches = watching.enter_context(new_patches())
                patches.wrap(keras.optimizers.LossScaleOptimizer, "scale_loss", self._adopt_scaler)
            self._open_tapes += 1
            self._recording.profiler.enter(Phase.FORWARD)
            try:
                yield
            finally:
                self._open_tapes -= 1
                self._recording.profiler.enter(Phase.FORWARD if self._open_tapes else Phase.OTHER)

    def _adopt_scaler(self, scale: Callable[..., Any], optimizer: Any, loss: Any) -> Any:
        """Only its updates show which gradients are scaled, and which overflows are harmless."""
        self._guard(self.wrap_optimizer)(optimizer)
        return self._eager_watch().scale_loss(scale, optimizer, loss)

    def _begin_pass(self) -> bool:
        """Whether the layers are worth watching."""
        loop, watch = self._loop, self._eager_watch()
        if _is_first_replica():
            before = loop.capture
            if loop.begin_pass(Mode.TRAIN) is not before:
                watch.take()  # of a tape that was never asked for gradients
        return self._recording.writes and (loop.wants_tensors() or not loop.models)

    def _before_layer(self, layer: Any, root: Any) -> None:
        capture = self._loop.capture
        if capture is not None:
            self._loop.register(root)
            take_weights(self._recording, capture, layer, root, in_fit=False)

    def gradient(self, gradient: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._stands_aside():
            return gradient(*args, **kwargs)
        watch = self._eager_watch()
        known = len(watch.seen_tensors)
        self._recording.profiler.enter(Phase.BACKWARD)
        gradients = watch.gradient(gradient, *args, **kwargs)
        self._recording.profiler.enter(Phase.FORWARD if self._open_tapes else Phase.OTHER)
        if with_role(watch.seen_tensors[known:], Role.GRADIENT):
            self._guard(self._after_gradient)(watch)
        return gradients

    def _after_gradient(self, watch: Watch) -> None:
        capture = self._loop.capture
        if not self._recording.expects_optimizer:
            if capture is not None:  # those of no layer have not been seen until now
                capture.weights(each.owner for each in with_role(watch.seen_tensors, Role.GRADIENT))
            if self._is_last_replica():
                self._loop.end_pass(watch.take(), [], goes_on=False)
            return
        watch.seen_tensors = [
            x for x in watch.seen_tensors if x.role is not Role.GRADIENT or x.context
        ]
        # Keep no micro-batch's tensors longer than it takes to know whose step they are.
        if capture is not None and not capture.updates and local_replicas() == 1:
            self._loop.end_pass(watch.take(), [], goes_on=True)

    # An optimizer. Calls go by way of its class, where a watch over the whole step wraps them.

    def _scale_loss(self, optimizer: Any, _: object, loss: Any) -> Any:
        scale = type(optimizer).scale_loss
        if self._stands_aside():
            return scale(optimizer, loss)
        watch = self._eager_watch() if tf.executing_eagerly() else self._embedded.watch()
        return watch.scale_loss(scale, optimizer, loss) if watch else scale(optimizer, loss)

    def _apply(self, optimizer: Any, _: object, /, *args: Any, **kwargs: Any) -> Any:
        apply = type(optimizer).apply
        if self._stands_aside():
            return apply(optimizer, *args, **kwargs)
        if not tf.executing_eagerly():
            return self._embedded.apply(apply, optimizer, *args, **kwargs)
        watch = self._eager_watch()
        self._recording.profiler.enter(Phase.OPTIMIZER)
        result = watch.apply(apply, optimizer, *args, **kwargs)
        self._recording.profiler.enter(Phase.OTHER)
        self._guard(self._after_update)(watch, optimizer)
        return result

    def _before_update(self, optimizer: Any, variables: list[Any]) -> None:
        if _is_first_replica():
            self._will_update = self._loop.before_update(optimizer, variables, is_compiled=False)

    def _after_update(self, watch: Watch, optimizer: Any) -> None:
        if self._is_last_replica():
            updated = self._will_update
            seen = [each for each in watch.take() if updated or each.role is not Role.GRADIENT]
            self._loop.end_pass(seen, [optimizer] * updated, goes_on=not updated)

    def _is_last_replica(self) -> bool:
        self._arrived = (self._arrived + 1) % local_replicas()
        return not self._arrived


def _is_first_replica() -> bool:
    return (replica_index() or 0) % local_replicas() == 0
