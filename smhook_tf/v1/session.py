"""The hook for graphs that a `tf.compat.v1` MonitoredSession runs."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from smhook.adapter import NUMPY, Entry, Mode, OpenStep, Spec, names
from smhook.exceptions import ConfigError
from smhook_tf.base import TensorFlowHook
from smhook_tf.steps.ending import end_step, runs_as_one
from smhook_tf.tensors.backend import decoded
from smhook_tf.v1.graph import SessionGraph
from smhook_tf.watching.autograph import new_patches

T = TypeVar("T")
v1 = tf.compat.v1


class SessionHook(TensorFlowHook, tf.compat.v1.train.SessionRunHook):
    """Give it to a MonitoredSession in `hooks`. Each `run` is a step: TRAIN if it updates.

    Tensors have the names of their ops, without ":0". docs/keras.md has the rest.
    """

    how_to_attach = "pass the hook to MonitoredSession in `hooks=[hook]`"

    def _setup(self) -> None:
        super()._setup()
        self._graph: SessionGraph | None = None
        self._optimizers: list[Any] = []
        self._applied: list[tuple[Any, Any]] = []
        self._added: list[tuple[str, Any]] = []
        self._losses: list[Any] = []
        self._patches = new_patches()
        self._step: OpenStep | None = None
        self._before: dict[Entry, Any] = {}

    def _detach(self) -> None:
        self._patches.undo()
        self._graph = None

    def wrap_optimizer(self, optimizer: T) -> T:
        """Take the loss and the gradients from this optimizer. Call it before `minimize`."""
        if not isinstance(optimizer, v1.train.Optimizer):
            raise ConfigError(
                "SessionHook.wrap_optimizer takes a tf.compat.v1.train optimizer, not "
                f"{type(optimizer).__name__}. For a Keras optimizer, use KerasHook."
            )

        def compute(original: Any, /, loss: Any, *args: Any, **kwargs: Any) -> Any:
            self._losses.append(loss)
            return original(loss, *args, **kwargs)

        def apply(
            original: Any, /, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any
        ) -> Any:
            pairs = list(grads_and_vars)
            self._applied += pairs
            return original(pairs, *args, **kwargs)

        if self.recorder.active and optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            self._patches.wrap(optimizer, "compute_gradients", compute)
            self._patches.wrap(optimizer, "apply_gradients", apply)
        return optimizer

    def add_to_collection(self, collection_name: str, variable: Any) -> None:
        """Save a tensor or variable of the graph with this collection."""
        if not isinstance(variable, tf.Tensor | tf.Variable):
            raise ConfigError(
                f"add_to_collection takes a tensor or a variable, not {type(variable).__name__}."
            )
        self._added.append((collection_name, variable))
        self.recorder.selection.select(collection_name)

    def set_gradients(self, gradients: Any = None, gradients_and_variables: Any = None) -> None:
        """smdebug's way to name the gradients, for an optimizer that cannot be wrapped."""
        self._applied += gradients_and_variables or ()
        self._added += [("gradients", each) for each in gradients or ()]

    # The session's events

    def begin(self) -> None:
        self._graph = self.recorder.guard("reading the graph", SessionGraph)(
            self.recorder, self._optimizers, self._applied, self._losses, self._added
        )
        runs_as_one(self._profiler)

    def before_run(self, run_context: Any) -> Any:
        fetches = self.recorder.guard("beginning a step", self._begin_step)(run_context)
        return v1.train.SessionRunArgs(fetches) if fetches else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.recorder.guard("ending a step", self._end_step)(run_context, run_values.results or {})

    def end(self, session: Any) -> None:
        self._abandon()
        self.recorder.guard("ending a step", self.recorder.end_step)()
        self.flush()

    def _begin_step(self, context: Any) -> dict[str, Any] | None:
        self._abandon()
        graph, arguments = self._graph, context.original_args
        run = graph and graph.run_of(arguments.fetches, arguments.feed_dict)
        if graph is None or not run:
            return None
        step = self._step = self.recorder.begin_step(Mode.TRAIN if run.updated else Mode.EVAL)
        # Fetched beside the update, a variable could be read on either side of it.
        changing = [x for x in run.updated if step.plan.request(graph.update_of[x])]
        wanted = {*step.plan.wanted(list(graph.variables)), *changing}
        values = self._read(context, [x for x in graph.variables if x in wanted])
        step.capture(values, values.values())
        self._before = {entry: values[entry].copy() for entry in changing}
        for entry, rate in graph.fixed_rates.items() if run.updated else ():
            step.scalar(entry, rate)
        return {entry.name: run.tensors[entry] for entry in step.plan.wanted(list(run.tensors))}

    def _end_step(self, context: Any, results: dict[str, Any]) -> None:
        step, self._step = self._step, None
        if step is None or self._graph is None:
            return
        entries = self.recorder.catalog.entries
        losses = results.pop(names.LOSS, None)
        if losses is not None and step.recorded_loss is None:
            total = sum(float(np.sum(each, dtype=np.float64)) for each in losses)
            step.scalar(entries[names.LOSS], total, Spec(np.result_type(*losses).name, ()))
        step.capture([entries[name] for name in results], map(_dense, results.values()), NUMPY)
        after = self._read(context, list(self._before))
        updates = [self._graph.update_of[entry] for entry in after]
        step.capture(updates, [value - self._before[entry] for entry, value in after.items()])
        if end_step(self.recorder) is not None:
            context.request_stop()

    def _read(self, context: Any, entries: Sequence[Entry]) -> dict[Entry, Any]:
        if not entries or self._graph is None:
            return {}
        values = context.session.run([self._graph.variables[entry] for entry in entries])
        return dict(zip(entries, values, strict=True))

    def _abandon(self) -> None:
        """Forget a run that raised, as the one that finds the data exhausted does."""
        if self._step is not None and self._step is self.recorder.step:
            self.recorder.discard_step()
        self._step = None


def _dense(value: Any) -> Any:
    if isinstance(value, bytes) or getattr(value, "dtype", None) == np.object_:
        return decoded(value)
    if not hasattr(value, "dense_shape"):
        return value
    whole = np.zeros(value.dense_shape, value.values.dtype)
    is_sliced = value.indices.ndim == 1
    np.add.at(whole, value.indices if is_sliced else tuple(value.indices.T), value.values)
    return whole


#: tf.estimator is gone; smdebug's name for its hook is kept.
EstimatorHook = SessionHook
