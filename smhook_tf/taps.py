"""`wrap_tape`, `wrap_optimizer` and `with hook.step()`: the parts of a loop, as they run."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from smhook.adapter import Kind
from smhook.model.mode import Mode
from smhook_tf.capture import Shared
from smhook_tf.cluster import local_replicas, replica_index
from smhook_tf.eager import take_weights, watch_eagerly
from smhook_tf.embedded import Embedded
from smhook_tf.graphs import INNER_KINDS, without_tape_gradients
from smhook_tf.loop import Loop
from smhook_tf.patching import Undo, wrap_method
from smhook_tf.profiling import Phase, Phases
from smhook_tf.sightings import Role
from smhook_tf.watch import Watch, is_unwatched


class Taps:
    """The wrappers stand aside wherever the whole step is already watched, as under `fit`."""

    def __init__(self, shared: Shared, loop: Loop, phases: Phases) -> None:
        self._shared, self._loop, self._phases = shared, loop, phases
        self._recorder = shared.recorder
        self._guard = functools.partial(shared.recorder.guard, "following the loop")
        self._embedded = Embedded(shared, loop)
        self._watch: Watch | None = None
        self._forward = contextlib.ExitStack()
        self._block = contextlib.ExitStack()
        self._block_watch: Watch | None = None
        self._open_tapes = 0
        self._arrived = 0
        self._will_update = False
        self._undo: list[Undo] = []

    def wrap_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self._shared.wrapped_optimizers:
            self._shared.wrapped_optimizers.append(optimizer)
            for name, around in (("apply", self._apply), ("scale_loss", self._scale_loss)):
                self._undo.append(wrap_method(optimizer, name, functools.partial(around, optimizer)))

    def wrap_tape(self, tape: Any) -> None:
        if self._stands_aside() or "gradient" in vars(tape):
            return
        if not tf.executing_eagerly():
            self._embedded.wrap_tape(tape)
            return
        # `with` looks its methods up on the class; these two are what they call.
        wrap_method(tape, "_push_tape", self._start_recording)
        wrap_method(tape, "_pop_tape", self._stop_recording)
        wrap_method(tape, "gradient", self._gradient)
        if tape._recording:
            self._guard(self._begin_forward)()

    def give(self, name: str, store: Callable[[Any], None], value: Any) -> None:
        """Store a value of the user's: now, or each time the graph that is being traced runs."""
        if tf.executing_eagerly():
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
        self._block.close()
        capture = self._loop.begin(mode)
        watching = watch_eagerly(self._shared, capture, in_fit=False, always=True)
        self._block_watch = self._block.enter_context(watching)

    def end_block(self) -> None:
        self._block.close()
        watch, self._block_watch = self._block_watch, None
        capture = self._loop.capture
        if watch is not None and capture is not None:
            self._loop.end_pass(without_tape_gradients(watch.take()), list(capture.updates), False)

    def detach(self) -> None:
        self._block.close()
        self._forward.close()
        self._watch = None
        while self._undo:
            self._undo.pop()()

    def _stands_aside(self) -> bool:
        return not self._recorder.active or is_unwatched() or Watch.current() is not None

    def _eager_watch(self) -> Watch:
        if self._watch is None:
            self._watch = Watch(self._shared.traces_incidents)
            self._watch.before_layer = self._guard(self._before_layer)
            self._watch.before_update = self._guard(self._before_update)
            self._phases.misses_data_wait()
        return self._watch

    # A tape

    def _start_recording(self, push: Callable[[], None]) -> None:
        push()
        self._guard(self._begin_forward)()

    def _stop_recording(self, pop: Callable[[], None]) -> None:
        pop()
        self._open_tapes = max(self._open_tapes - 1, 0)
        if not self._open_tapes:
            self._forward.close()
            self._phases.enter(Phase.OTHER)

    def _begin_forward(self) -> None:
        self._open_tapes += 1
        if self._open_tapes > 1:
            return
        watch, loop, shared = self._eager_watch(), self._loop, self._shared
        capture = loop.capture if self._arrived else None
        capture = capture or loop.begin_pass(Mode.TRAIN)
        # After an update, the pass may turn out to be the next step's.
        plans = [capture.step.plan, *[self._recorder.peek(Mode.TRAIN)] * bool(capture.updates)]
        is_wanted = any(plan.kinds & (INNER_KINDS | {Kind.BATCH, Kind.LABEL}) for plan in plans)
        if shared.writes and (is_wanted or shared.traces_incidents or not loop.models):
            self._forward.enter_context(watch.forward())
        self._phases.enter(Phase.FORWARD)

    def _before_layer(self, layer: Any, root: Any) -> None:
        capture = self._loop.capture
        if capture is not None:
            self._loop.register(root)
            take_weights(self._shared, capture, layer, root, in_fit=False)

    def _gradient(self, gradient: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._stands_aside():
            return gradient(*args, **kwargs)
        self._phases.enter(Phase.BACKWARD)
        watch = self._eager_watch()
        gradients = watch.gradient(_ignoring_self(gradient), None, *args, **kwargs)
        self._phases.enter(Phase.FORWARD if self._open_tapes else Phase.OTHER)
        self._guard(self._after_gradient)(watch)
        return gradients

    def _after_gradient(self, watch: Watch) -> None:
        if not any(each.role is Role.GRADIENT for each in watch.sightings):
            return
        if self._shared.wrapped_optimizers:
            watch.sightings = [x for x in watch.sightings if x.role is not Role.GRADIENT or x.context]
            capture = self._loop.capture
            # Keep no micro-batch's tensors longer than it takes to know whose step they are.
            if capture is not None and not capture.updates and local_replicas() == 1:
                self._loop.end_pass(watch.take(), [], goes_on=True)
        elif self._is_last_replica():
            self._loop.end_pass(watch.take(), [], goes_on=False)

    # An optimizer

    def _scale_loss(self, optimizer: Any, scale: Callable[..., Any], loss: Any) -> Any:
        watch = self._watch if tf.executing_eagerly() else self._embedded.watch()
        if self._stands_aside() or watch is None:
            return type(optimizer).scale_loss(optimizer, loss)
        return watch.scale_loss(_ignoring_self(scale), optimizer, loss)

    def _apply(self, optimizer: Any, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._stands_aside():
            # By way of the class, where the watch over the whole step has its wrapper.
            return type(optimizer).apply(optimizer, *args, **kwargs)
        if not tf.executing_eagerly():
            return self._embedded.apply(_ignoring_self(apply), optimizer, *args, **kwargs)
        watch = self._eager_watch()
        self._phases.enter(Phase.OPTIMIZER)
        result = watch.apply(_ignoring_self(apply), optimizer, *args, **kwargs)
        self._phases.enter(Phase.OTHER)
        self._guard(self._after_update)(watch, optimizer)
        return result

    def _before_update(self, optimizer: Any, variables: list[Any]) -> None:
        if self._is_first_replica():
            self._will_update = self._loop.before_update(optimizer, variables, is_compiled=False)

    def _after_update(self, watch: Watch, optimizer: Any) -> None:
        if not self._is_last_replica():
            return
        seen, updated = watch.take(), self._will_update
        if not updated:
            seen = [each for each in seen if each.role is not Role.GRADIENT]
        self._loop.end_pass(seen, [optimizer] * updated, goes_on=not updated)

    # Eager replicas take turns, each on a thread of its own

    def _is_first_replica(self) -> bool:
        return (replica_index() or 0) % local_replicas() == 0

    def _is_last_replica(self) -> bool:
        self._arrived = (self._arrived + 1) % local_replicas()
        return not self._arrived


def _ignoring_self(bound: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, /, *args, **kwargs: bound(*args, **kwargs)
