"""Standing in for the function that `fit`, `evaluate` or `predict` calls for each batch."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from smhook.adapter import Kind, Mode, Phase
from smhook_tf import _private, optimizers
from smhook_tf.fit.audit import rerun
from smhook_tf.fit.running_loss import EmptiedMean, loss_tracker
from smhook_tf.framework import tf
from smhook_tf.graphs.choice import INNER_KINDS, Graphs, without_tape_gradients
from smhook_tf.graphs.twin import StepCode, TwinGraph, code_of
from smhook_tf.steps.capture import StepCapture
from smhook_tf.steps.eager import watch_eagerly
from smhook_tf.steps.ending import end_step, runs_as_one
from smhook_tf.steps.recording import Recording
from smhook_tf.tensors.backend import tensors_in
from smhook_tf.watching.autograph import as_written
from smhook_tf.watching.seen import Role, SeenTensor, join_batches, with_role
from smhook_tf.watching.watch import unwatched

#: Keras's word for each mode, as in `train_step` and `test_function`.
VERBS = {Mode.TRAIN: "train", Mode.EVAL: "test", Mode.PREDICT: "predict"}


def is_made_by_keras(function: Any) -> bool:
    python = getattr(function, "python_function", function)
    return str(getattr(python, "__module__", "")).startswith("keras.")


class Runner:
    """Takes the batches of one call one at a time, and runs each on the graph that it needs."""

    def __init__(self, recording: Recording, model: Any, mode: Mode, function: Any) -> None:
        runs_as_one(recording.profiler, sees_batches=True)
        self._recording = recording
        self._recorder = recording.recorder
        self._model, self._mode, self._function = model, mode, function
        #: How many batches an epoch has, where Keras knows.
        self.batches: int | None = None
        self._is_plain = mode is Mode.PREDICT or runs_plain_steps(model, mode)
        self._mean = None
        if self._is_plain and mode is not Mode.PREDICT and _private.model_strategy(model) is None:
            self._mean = EmptiedMean(loss_tracker(model), lambda x: self._graphs.run(None, x)[0])
        source = self._source()
        self._graphs = Graphs(recording, self._own_graph(source), source, model)
        self._carried_losses: list[float] = []
        self._is_built = False
        self._trainable: list[Any] | None = None
        self._begin = self._recorder.guard("beginning a step", self._begin_step)
        self._end = self._recorder.guard("ending a step", self._end_step)

    def __call__(self, data: Any) -> Any:
        if not self._recorder.active:
            return self._function(data)
        if self._mode is Mode.PREDICT:
            self._recording.profiler.enter(Phase.OTHER)
            outputs = [self._run_step(batch) for batch in data]
            if len(outputs) == 1:
                return outputs[0]
            return keras.tree.map_structure(lambda *parts: _private.concat(list(parts)), *outputs)
        steps = self._model.steps_per_execution
        if steps > 1 and self._recorder.guard("planning", self._block_is_quiet)(steps):
            return self._run_block(data)
        logs = self._run_step(self._next_batch(data))
        for _ in range(steps - 1):
            if self._mode is Mode.TRAIN and self._recorder.stop_reason is not None:
                break
            try:
                batch = self._next_batch(data)
            except StopIteration:
                break
            logs = self._run_step(batch)
        return logs

    def _next_batch(self, iterator: Iterator[Any]) -> Any:
        self._recording.profiler.enter(Phase.DATA_WAIT)
        try:
            return next(iterator)
        finally:
            self._recording.profiler.enter(Phase.OTHER)

    def _run_step(self, batch: Any) -> Any:
        batch = _without_optionals(batch)
        is_eager = self._model.run_eagerly or tf.config.functions_run_eagerly()
        if not is_eager and not self._graphs.is_surveyed and self._needs_survey():
            self._graphs.survey(batch)
        capture = self._begin(is_eager)
        twin = None if is_eager else self._choose_graph(capture, batch)
        loss, seen_tensors = None, []
        if is_eager:
            with watch_eagerly(self._recording, capture, in_fit=True) as watch:
                result = self._function(self._as_data(batch))
            seen_tensors = without_tape_gradients(watch.take())
        elif twin is None and self._mean and (not capture or Kind.LOSS in capture.step.plan.kinds):
            result, loss = self._mean.around(batch, self._graphs.may_be_nested)
        else:
            result, seen_tensors = self._graphs.run(twin, batch)
        self._end(capture, batch, result, seen_tensors, loss)
        return result

    def _choose_graph(self, capture: StepCapture | None, batch: Any) -> TwinGraph | None:
        graphs, plan = self._graphs, capture.step.plan if capture else None
        if plan and plan.kinds & INNER_KINDS and not graphs.is_surveyed:
            graphs.survey(batch)  # the configuration was edited as this step began
        return graphs.choose(plan, needs_loss=self._mean is None and self._mode is not Mode.PREDICT)

    def _needs_survey(self) -> bool:
        recorder, model = self._recorder, self._model
        recorder.guard("opening the run", recorder.ensure_started)()
        if not self._recording.writes:
            return False
        if self._mode is not Mode.PREDICT and (not self._mean or model.steps_per_execution > 1):
            return True
        selected = map(recorder.catalog.possible_kinds, recorder.selection.names())
        needs_graph = any(kinds & (INNER_KINDS | {Kind.OPTIMIZER}) for kinds in selected)
        if needs_graph or self._recording.traces_incidents:
            return True
        # Weights that the first step will make have to exist before it, to be stored.
        if not self._is_built:
            self._is_built = all(layer.built for layer in _private.flatten_layers(model)())
        return not self._is_built

    def _begin_step(self, is_eager: bool) -> StepCapture | None:
        """No capture for a batch whose gradients Keras only accumulates: it is part of a step."""
        updates = self._updates(is_eager)
        if updates and not any(map(optimizers.will_update, updates)):
            return None
        capture = StepCapture(self._recording, self._mode)
        capture.model(self._model)
        for optimizer, variables in updates.items() if not is_eager or self._is_plain else ():
            if variables:
                capture.before_update(optimizer, variables, is_compiled=not is_eager)
        return capture

    def _updates(self, is_eager: bool) -> Mapping[Any, Sequence[Any]]:
        """The optimizers that the step applies, and to which variables."""
        model = self._model
        if self._mode is not Mode.TRAIN or self._graphs.updates:
            return self._graphs.updates
        if self._trainable is None or is_eager:
            self._trainable = model.trainable_variables if model.built else []
        if self._is_plain:
            return {model.optimizer: self._trainable}
        assumed = self._recording.wrapped_optimizers or filter(None, [model.optimizer])
        return {each: _private.trainable_variables(each) for each in assumed}

    def _end_step(
        self,
        capture: StepCapture | None,
        batch: Any,
        result: Any,
        seen_tensors: list[SeenTensor],
        loss: float | None,
    ) -> None:
        if capture is None:
            self._carry(seen_tensors, loss)
            return
        kinds, add_batch = capture.step.plan.kinds, None
        if self._recording.writes and (kinds or seen_tensors):
            capture.add(seen_tensors, roots_are_models=False)
            if loss is not None:
                capture.add_loss(loss)
            if self._mode is not Mode.PREDICT and isinstance(result, Mapping):
                self._read_logs(capture, result)
            for carried in self._carried_losses if capture.loss is not None else ():
                capture.add_loss(carried)
            for optimizer in capture.updates:
                capture.after_update(optimizer)
            if kinds & {Kind.BATCH, Kind.LABEL}:
                self._add_batch(capture, batch)
            else:
                add_batch = functools.partial(self._add_batch, capture, batch)
            if seen_tensors:
                self._say_what_was_not_seen(capture, seen_tensors)
                if (audit := self._recording.audit).is_due(capture.step):
                    given = (self._model, self._recording.names, batch, self.batches)
                    audit.run(capture.step, functools.partial(rerun, *given))
        self._carried_losses.clear()
        capture.finish(add_batch)
        if end_step(self._recorder) is not None:
            self._model.stop_training = True

    def _carry(self, seen_tensors: list[SeenTensor], loss: float | None) -> None:
        seen = [x.value for x in with_role(seen_tensors, Role.LOSS) if x.value is not None]
        losses = [optimizers.number(tf.reduce_sum(value)) for value in seen]
        self._carried_losses += losses if loss is None else [loss]

    def _read_logs(self, capture: StepCapture, logs: Mapping[str, Any]) -> None:
        capture.metrics(logs)
        if capture.loss is not None or Kind.LOSS not in capture.step.plan.kinds:
            return
        if "loss" in logs:
            capture.add_loss(optimizers.number(tf.reduce_mean(logs["loss"])))
        if self._mode is Mode.TRAIN and capture.step.recorded_loss is None:
            outcome = "`loss` is what train_step reports" if "loss" in logs else "none is stored"
            message = f"The loss that was differentiated could not be seen, so {outcome}."
            self._recorder.notice("unseen loss", message, quiet="loss" in logs, unseen=[Kind.LOSS])

    def _say_what_was_not_seen(self, capture: StepCapture, seen_tensors: list[SeenTensor]) -> None:
        outline = self._graphs.outline or seen_tensors
        is_wanted = self._mode is Mode.TRAIN and Kind.GRADIENT in capture.step.plan.kinds
        if is_wanted and not with_role(outline, Role.GRADIENT):
            self._recorder.notice(
                "unseen gradients",
                "No gradients are stored: train_step gave none to a Keras optimizer, or did so "
                "inside a tf.function of its own.",
                unseen=[Kind.GRADIENT],
            )

    def _add_batch(self, capture: StepCapture, batch: Any) -> None:
        shares = []
        batch = keras.tree.map_structure(_as_tensor, batch)
        for share in self._model.distribute_strategy.experimental_local_results(batch):
            is_pair = isinstance(share, tuple | list) and 2 <= len(share) <= 3
            inputs, labels = share[:2] if is_pair else (share, [])
            shares.append((tensors_in(inputs), tensors_in(labels)))
        sides = (zip(*side, strict=True) for side in zip(*shares, strict=True))
        inputs, labels = ([*map(join_batches, side)] for side in sides)
        capture.batch(self._model, inputs, labels, self.batches)

    # Several steps in one call of the user's function

    def _block_is_quiet(self, steps: int) -> bool:
        """Whether it saves nothing, and the optimizer's counter will tell how long it was."""
        graphs, model = self._graphs, self._model
        if self._mode is not Mode.TRAIN or not self._is_plain or self._recording.profiler.on:
            return False
        if not graphs.is_surveyed or graphs.is_noisy or self._recording.traces_incidents:
            return False
        if optimizers.innermost(model.optimizer) is not model.optimizer:
            return False
        plans = (self._recorder.peek(self._mode, ahead) for ahead in range(steps))
        return not self._recorder.settings.may_stop and not any(plan.kinds for plan in plans)

    def _run_block(self, iterator: Any) -> Any:
        optimizer = self._model.optimizer
        batches = optimizers.batches_per_update(optimizer)
        before = optimizers.iterations(optimizer)
        with unwatched():
            logs = self._function(iterator)
        count = optimizers.iterations(optimizer) // batches - before // batches
        self._carried_losses.clear()
        self._recorder.guard("counting steps", self._count_steps)(count)
        return logs

    def _count_steps(self, count: int) -> None:
        for _ in range(count):
            self._recorder.begin_step(self._mode)
            self._recorder.finish_step()

    # The graphs

    def _as_data(self, batch: Any) -> Any:
        return [batch] if self._mode is Mode.PREDICT else iter([batch])

    def _own_graph(self, source: StepCode) -> Any:
        """Early Keras 3 compiles the fetching of a batch into the step, and cannot be given one."""
        is_graph = isinstance(self._function, tf.types.experimental.PolymorphicFunction)
        if is_graph and self._mode is not Mode.PREDICT:
            return source.compile(source.function)
        return lambda batch: self._function(self._as_data(batch))

    def _source(self) -> StepCode:
        model = self._model
        step = code_of(getattr(model, f"{VERBS[self._mode]}_step"))
        reduction = "concat" if self._mode is Mode.PREDICT else "auto"
        run = functools.partial(
            _run_on_replicas, model.distribute_strategy, step.function, reduction
        )
        return StepCode(run, bool(model.jit_compile) or step.jit_compile)


@as_written
def _run_on_replicas(strategy: Any, step: Callable[..., Any], reduction: str, batch: Any) -> Any:
    return _private.reduce_per_replica(
        strategy.run(step, args=(batch,)), strategy, reduction=reduction
    )


def runs_plain_steps(model: Any, mode: Mode) -> bool:
    """Whether the step, and the logs that it makes from the loss, are Keras's own."""
    methods = (f"{VERBS[mode]}_step", "compute_metrics", "get_metrics_result")
    is_stock = all(
        getattr(getattr(model, name), "__func__", None) is getattr(keras.Model, name)
        for name in methods
    )
    return is_stock and loss_tracker(model) is getattr(model, _private.LOSS_TRACKER, False)


def _as_tensor(leaf: Any) -> Any:
    """`train_on_batch` passes the script's own arrays on, which it may then refill."""
    return tf.constant(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf


def _without_optionals(batch: Any) -> Any:
    """tf.data carries an absent input as an empty Optional, which Keras turns into None."""
    if not any(isinstance(leaf, tf.experimental.Optional) for leaf in tf.nest.flatten(batch)):
        return batch
    return tf.nest.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, batch
    )
