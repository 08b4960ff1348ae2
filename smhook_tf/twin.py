"""A second graph of a step, traced from the same Python, that also returns what it saw."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from smhook_tf.sightings import Sighting
from smhook_tf.watch import Watch


@dataclass(frozen=True)
class Source:
    """A step's Python function, and how the user's graph was made from it."""

    function: Callable[..., Any]
    jit_compile: bool = False
    input_signature: Any = None


def source_of(function: Any) -> Source:
    """A `tf.function` is opened, since nothing can be taken out of a graph inside a graph."""
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        return Source(function)
    python = function.python_function

    def converted(*args: Any, **kwargs: Any) -> Any:
        autograph = tf.__internal__.autograph
        convert = tf.autograph.experimental.do_not_convert
        if function._autograph:
            unspecified = type(autograph.control_status_ctx())
            status = type(autograph.control_status_ctx().status).ENABLED
            return autograph.tf_convert(python, unspecified(status), user_requested=True)(
                *args, **kwargs
            )
        return convert(python)(*args, **kwargs)

    body = tf.__internal__.decorator.make_decorator(python, converted)
    return Source(body, bool(function._jit_compile), function.input_signature)


class Twin:
    """`choose` gets the sightings of each trace, and says which the graph should return."""

    def __init__(
        self,
        source: Source,
        choose: Callable[[list[Sighting]], Sequence[bool]],
        follows_gradients: bool = False,
    ) -> None:
        #: For each trace, what it saw without the tensors, and the positions of those returned.
        self.traces: list[tuple[list[Sighting], list[int]]] = []

        def traced(*args: Any, **kwargs: Any) -> Any:
            watch = Watch(follows_gradients)
            with watch.everything():
                result = source.function(*args, **kwargs)
            seen = watch.take()
            chosen = zip(seen, choose(seen), strict=True)
            kept = [i for i, (each, keep) in enumerate(chosen) if keep and each.value is not None]
            self.traces.append(([each.holding(None) for each in seen], kept))
            # TensorFlow picks among the traces by the arguments, so each says which it is.
            return result, len(self.traces) - 1, [seen[index].value for index in kept]

        if source.input_signature is not None:
            traced = tf.__internal__.decorator.make_decorator(source.function, traced)
        self._function = tf.function(
            traced,
            input_signature=source.input_signature,
            autograph=False,
            jit_compile=source.jit_compile or None,
            reduce_retracing=True,
        )

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        """Make the graph without running it. This builds a model that was not built yet."""
        return self._function.get_concrete_function(*args, **kwargs).graph

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, list[Sighting]]:
        result, trace, values = self._function(*args, **kwargs)
        seen, kept = self.traces[int(trace)]
        sightings = list(seen)
        for index, value in zip(kept, values, strict=True):
            sightings[index] = seen[index].holding(value)
        return result, sightings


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
