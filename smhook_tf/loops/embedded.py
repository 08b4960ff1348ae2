"""A wrapped tape or optimizer inside a `tf.function` that was not given to `wrap_step`.

No Python of the loop's runs as such a step does, so the graph calls the hook back.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from smhook.adapter import Mode
from smhook_tf import _private
from smhook_tf.framework import tf
from smhook_tf.graphs.choice import roots_in
from smhook_tf.loops.loop import Loop
from smhook_tf.steps.ending import runs_as_one
from smhook_tf.steps.recording import Recording
from smhook_tf.tensors.rounding import detour
from smhook_tf.watching.autograph import as_written
from smhook_tf.watching.cluster import local_replicas
from smhook_tf.watching.seen import NUMBERS, Role, SeenTensor, with_role
from smhook_tf.watching.watch import Watch, is_unwatched


class Embedded:
    def __init__(self, recording: Recording, loop: Loop) -> None:
        self._recording, self._loop = recording, loop
        self._watch: weakref.ref[Watch] | None = None

    def watch(self) -> Watch | None:
        """The watch over the graph being traced, if that graph can call back."""
        if _private.xla_context() is not None or local_replicas() > 1:
            self._recording.recorder.notice(
                "embedded",
                "Tapes and optimizers record nothing in a tf.function that XLA compiles or that "
                "runs on several devices.",
                with_hook="Wrap the function with hook.wrap_step.",
            )
            return None
        graph, watch = tf.compat.v1.get_default_graph(), self._watch() if self._watch else None
        if watch is None or watch.graph is not graph:
            watch = graph._smhook_watch = self._recording.watch()  # they go together
            self._watch = weakref.ref(watch)
            runs_as_one(self._recording.profiler)
        return watch

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        watch = self.watch()
        if watch is None:
            yield
            return
        begun = self._call_back(lambda: self._loop.begin_pass(Mode.TRAIN))
        with tf.control_dependencies([begun]), watch.forward():
            yield
        for root in roots_in(watch.seen_tensors):
            self._recording.names.survey(root)
            self._loop.register(root)

    def gradient(self, gradient: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        watch = self.watch()
        if watch is None:
            return gradient(*args, **kwargs)
        gradients = watch.gradient(gradient, *args, **kwargs)
        if with_role(watch.seen_tensors, Role.GRADIENT):
            has_optimizer = self._recording.expects_optimizer
            seen = [x for x in watch.take() if not has_optimizer or x.role is not Role.GRADIENT]
            self._send(seen, lambda values: self._loop.end_pass(values, [], has_optimizer))
        return gradients

    def apply(self, apply: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch, loop = self.watch(), self._loop
        if watch is None:
            return apply(optimizer, *args, **kwargs)
        graph = tf.compat.v1.get_default_graph()
        applied: list[Any] = []

        def before(variables: list[Any]) -> None:
            applied[:] = [optimizer] * loop.before_update(optimizer, variables, is_compiled=False)

        def after(seen: list[SeenTensor]) -> None:
            loop.end_pass(seen if applied else [], applied, goes_on=not applied)

        begun: list[Any] = []
        watch.before_update = lambda _, variables: begun.append(
            self._call_back(lambda: before(variables)).op
        )
        known = len(graph.get_operations())
        result = watch.apply(apply, optimizer, *args, **kwargs)
        added = graph.get_operations()[known:]
        later = added[added.index(begun[-1]) + 1 :] if begun else added
        updates = [op for op in later if op.op_def.is_stateful]
        for op in updates:  # only these: Grappler rounds arithmetic otherwise if it has to wait
            _private.add_control_inputs(op)(begun)
        with tf.control_dependencies(updates):
            self._send(watch.take(), after)
        return result

    def _send(
        self, seen: Sequence[SeenTensor], receive: Callable[[list[SeenTensor]], None]
    ) -> None:
        """Tensors leave their device only on a step that wants them."""
        outline = [each.holding(None) for each in seen]

        def send(roles: Sequence[Role]) -> None:
            kept = [i for i, x in enumerate(seen) if x.role in roles and x.value is not None]

            def arrive(*values: Any) -> None:
                filled = dict(zip(kept, values, strict=True))
                seen_tensors = [each.holding(filled.get(i)) for i, each in enumerate(outline)]
                receive(with_role(seen_tensors, *roles))

            self._call_back(arrive, detour([seen[index].value for index in kept], may_grow=True))

        is_wanted = self._call_back(self._loop.wants_tensors)
        tf.cond(is_wanted, lambda: send(list(Role)), lambda: send(NUMBERS))

    def _call_back(self, function: Callable[..., object], tensors: Sequence[Any] = ()) -> Any:
        guarded = self._recording.recorder.guard("following the loop", function)

        def call(*values: Any) -> bool:
            return not is_unwatched() and bool(guarded(*values))

        return tf.py_function(as_written(call), tensors, tf.bool)
