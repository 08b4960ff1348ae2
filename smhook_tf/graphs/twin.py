"""A second graph of a step, traced from the same Python, that also returns what it saw."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from smhook_tf import _private
from smhook_tf.framework import tf
from smhook_tf.tensors.rounding import detour
from smhook_tf.watching.seen import SeenTensor
from smhook_tf.watching.watch import Watch


@dataclass(frozen=True)
class StepCode:
    """A step's Python function, and how the user's graph was made from it."""

    function: Callable[..., Any]
    jit_compile: bool = False
    input_signature: Any = None
    parameters: inspect.Signature | None = None

    def compile(self, function: Callable[..., Any]) -> Any:
        return tf.function(
            function,
            input_signature=self.input_signature,
            autograph=False,
            jit_compile=self.jit_compile or None,
            reduce_retracing=True,
        )

    def arguments(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """With an input signature, a twin takes its arguments by position."""
        if self.parameters is None:
            return args, kwargs
        bound = self.parameters.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args[: len(self.input_signature)], {}


def code_of(function: Any) -> StepCode:
    """A `tf.function` is opened, since nothing can be taken out of a graph inside a graph."""
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        return StepCode(function)
    ag_ctx = _private.autograph_context
    python, status = function.python_function, ag_ctx.Status.DISABLED
    signature = inspect.signature(python) if function.input_signature is not None else None
    if _private.uses_autograph(function):
        status = ag_ctx.Status.ENABLED
        python = _private.with_autograph(python, _private.autograph_options(function))

    def body(*args: Any, **kwargs: Any) -> Any:
        with ag_ctx.ControlStatusCtx(status):
            return python(*args, **kwargs)

    return StepCode(body, bool(_private.uses_xla(function)), function.input_signature, signature)


class TwinGraph:
    """`choose` gets what each trace saw, and says which the graph should return."""

    def __init__(
        self,
        source: StepCode,
        choose: Callable[[list[SeenTensor]], Sequence[bool]],
        make_watch: Callable[[], Watch],
    ) -> None:
        #: For each trace, what it saw without the tensors, and the positions of those returned.
        self.traces: list[tuple[list[SeenTensor], list[int]]] = []

        def traced(*args: Any, **kwargs: Any) -> Any:
            watch = make_watch()
            with watch.everything():
                result = source.function(*args, **kwargs)
            seen = watch.take()
            chosen = zip(seen, choose(seen), strict=True)
            kept = [i for i, (each, keep) in enumerate(chosen) if keep and each.value is not None]
            self.traces.append(([each.holding(None) for each in seen], kept))
            values = [seen[index].value for index in kept]
            # TensorFlow picks among the traces by the arguments, so each says which it is.
            return result, len(self.traces) - 1, values if source.jit_compile else detour(values)

        self._source = source
        self._function = source.compile(traced)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Make the graph without running it. This builds a model that was not built yet."""
        args, kwargs = self._source.arguments(args, kwargs)
        return self._function.get_concrete_function(*args, **kwargs).graph

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, list[SeenTensor]]:
        args, kwargs = self._source.arguments(args, kwargs)
        result, trace, values = self._function(*args, **kwargs)
        seen, kept = self.traces[int(trace)]
        seen_tensors = list(seen)
        for index, value in zip(kept, values, strict=True):
            seen_tensors[index] = seen[index].holding(value)
        return result, seen_tensors


def draws_seeded_noise(graph: Any) -> bool:
    """Whether it has seeded `tf.random` ops, whose state is each graph's own.

    Keras's layers keep their state in variables, which graphs share.
    """
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return any(
        "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i)
        for node in (*definition.node, *inner)
    )
