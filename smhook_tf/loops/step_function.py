"""`hook.wrap_step`: a `tf.function` of the user's that runs one step."""

import functools
import weakref
from typing import Any

from smhook.adapter import Mode
from smhook_tf.framework import tf
from smhook_tf.graphs.choice import Graphs, without_tape_gradients
from smhook_tf.graphs.twin import TwinGraph, code_of
from smhook_tf.loops.loop import Loop
from smhook_tf.steps.eager import watch_eagerly
from smhook_tf.steps.ending import runs_as_one
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.seen import Role, SeenTensor, updates_in, with_role
from smhook_tf.watching.watch import Watch


class StepFunction:
    """Stands for the `tf.function`: it has its attributes, and binds to an object as it does."""

    autograph_info__ = None  # keeps AutoGraph from rewriting it when a graph calls it

    def __init__(self, recording: Recording, loop: Loop, function: Any, mode: Mode | None) -> None:
        functools.update_wrapper(self, function.python_function, updated=())
        self._bound: weakref.WeakKeyDictionary[Any, StepFunction] = weakref.WeakKeyDictionary()
        self._recording, self._loop, self._function, self._mode = recording, loop, function, mode
        self._source = code_of(function)
        self._graphs: dict[object, Graphs] = {}
        self._begin = recording.recorder.guard("beginning a step", self._begin_pass)
        self._end = recording.recorder.guard("ending a step", self._end_pass)

    def __get__(self, instance: object, owner: type | None = None) -> "StepFunction":
        """TensorFlow makes a function for each object, whose input signature leaves out `self`."""
        if instance is None:
            return self
        if instance not in self._bound:
            function = self._function.__get__(instance, owner)
            self._bound[instance] = StepFunction(self._recording, self._loop, function, self._mode)
        return self._bound[instance]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recording.recorder
        if not recorder.active:
            self._graphs.clear()
            return self._function(*args, **kwargs)
        if not tf.executing_eagerly():
            if Watch.current() is not None:  # part of a larger step, which must see inside it
                return self._source.function(*args, **kwargs)
            message = "A function from wrap_step records nothing when a graph calls it."
            recorder.notice("nested step", f"{message} Wrap the outermost tf.function.")
            return self._function(*args, **kwargs)
        if tf.config.functions_run_eagerly():
            return self._run_eagerly(*args, **kwargs)
        graphs = self._graphs_for(args, kwargs)
        if not graphs.is_surveyed:
            graphs.survey(*args, **kwargs)
            self._say_if_blind(graphs.outline)
        twin, applied = self._begin(graphs) or (None, [])
        result, seen_tensors = graphs.run(twin, *args, **kwargs)
        self._end(graphs.outline, seen_tensors, applied)
        return result

    def _graphs_for(self, args: Any, kwargs: Any) -> Graphs:
        """Python arguments, such as `training=False`, can make it a different step."""
        leaves = tf.nest.flatten((args, kwargs))
        key = tuple(x for x in leaves if isinstance(x, bool | int | str | None) or callable(x))
        if key not in self._graphs:
            runs_as_one(self._recording.profiler)
            self._graphs[key] = Graphs(self._recording, self._function, self._source)
        return self._graphs[key]

    def _say_if_blind(self, outline: list[SeenTensor]) -> None:
        if all(each.hidden for each in outline):
            self._recording.recorder.notice(
                "blind step",
                "wrap_step sees no layer, tape or optimizer in this function's own graph. If it "
                "calls another tf.function, remove that one's decorator; if it loops over batches, "
                "wrap a function that takes one.",
            )

    def _mode_of(self, outline: list[SeenTensor]) -> Mode:
        trains = not outline or with_role(outline, Role.GRADIENT)
        return self._mode or (Mode.TRAIN if trains else Mode.EVAL)

    def _begin_pass(self, graphs: Graphs) -> tuple[TwinGraph | None, list[Any]]:
        loop = self._loop
        for root in graphs.roots:
            loop.register(root)
        capture = loop.begin_pass(self._mode_of(graphs.outline), graphs.updates)
        for root in graphs.roots:
            capture.model(root)
        applied = [
            optimizer
            for optimizer, variables in graphs.updates.items()
            if loop.before_update(optimizer, variables, is_compiled=True)
        ]
        return graphs.choose(capture.step.plan, needs_loss=True), applied

    def _end_pass(
        self, outline: list[SeenTensor], seen: list[SeenTensor], applied: list[Any]
    ) -> None:
        recording = self._recording
        # Gradients that are not applied here are a micro-batch's, if an optimizer will get them.
        has_optimizer = updates_in(outline) or recording.expects_optimizer
        goes_on = bool(not applied and has_optimizer and self._mode_of(outline) is Mode.TRAIN)
        if goes_on:
            seen = [each for each in seen if each.role is not Role.GRADIENT]
        self._loop.end_pass(seen, applied, goes_on)

    def _run_eagerly(self, *args: Any, **kwargs: Any) -> Any:
        if self._recording.recorder.manual:
            return self._function(*args, **kwargs)
        begin = self._recording.recorder.guard("beginning a step", self._loop.begin)
        capture = begin(self._mode or Mode.TRAIN)
        with watch_eagerly(self._recording, capture, in_fit=False, always=True) as watch:
            result = self._function(*args, **kwargs)
        seen = without_tape_gradients(watch.take())
        self._recording.recorder.correct_mode(self._mode_of(seen))
        self._end(seen, seen, list(capture.updates) if capture else [])
        return result
