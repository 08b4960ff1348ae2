"""What is seen of a pass through a model, in a form that can be carried out of a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from smhook_tf.framework import tf
from smhook_tf.tensors.backend import dense

IN_INNER_GRAPH = "it is made in an inner graph (a loop, a condition or a nested tf.function)"
IN_RECURRENCE = "it is made once for each time step, inside a recurrent layer"


class Role(Enum):
    """What a tensor is to its `owner`, and what its `context` is."""

    INPUT = auto()  # of a layer; the context is the outermost layer being called
    OUTPUT = auto()  # likewise
    INPUT_GRADIENT = auto()  # of a layer's input, to follow a NaN backwards
    OUTPUT_GRADIENT = auto()  # of the outermost layer's output, likewise
    GRADIENT = auto()  # of a variable; the context is the optimizer that got it, if any
    REDUCED_GRADIENT = auto()  # likewise, summed over all workers
    GRADIENT_NORM = auto()  # of all that an optimizer got, which is the owner
    LOSS = auto()  # what a tape was asked to differentiate, without its loss scale
    TRACKED_LOSS = auto()  # what a metric named "loss" was fed
    COMPUTED_LOSS = auto()  # what a loss object returned
    LABELS = auto()  # given to a loss object
    SCORES = auto()  # likewise; the context is the layer that made them, if any
    GIVEN = auto()  # handed to the hook; the owner is the function that stores it


#: What is cheap enough to bring out of a graph on every step.
NUMBERS = (Role.LOSS, Role.TRACKED_LOSS, Role.COMPUTED_LOSS, Role.GRADIENT_NORM, Role.GIVEN)


@dataclass(frozen=True, slots=True, eq=False)
class SeenTensor:
    role: Role
    owner: Any
    context: Any = None
    #: None if it was not kept, or does not exist, as the gradient of an unused variable.
    value: Any = None
    #: Why the tensor cannot be had.
    hidden: str | None = None
    replica: int | None = None
    #: The `training` argument of a layer's call.
    training: bool | None = None
    #: Whether this output is also that of the outermost layer.
    is_final: bool = False
    #: Whether an attention layer was called with a causal mask.
    is_causal: bool = False
    #: Whether a loss was given a mask or weights for these labels.
    is_weighted: bool = False

    def holding(self, value: Any) -> "SeenTensor":
        return replace(self, value=value)


def with_role(seen_tensors: Sequence[SeenTensor], *roles: Role) -> list[SeenTensor]:
    return [each for each in seen_tensors if each.role in roles]


def updates_in(seen_tensors: Sequence[SeenTensor]) -> dict[Any, list[Any]]:
    """Each optimizer that was applied, with the variables that it was given."""
    updates: dict[Any, dict[int, Any]] = {}
    for each in with_role(seen_tensors, Role.GRADIENT):
        if each.context is not None:
            updates.setdefault(each.context, {})[id(each.owner)] = each.owner
    return {optimizer: list(variables.values()) for optimizer, variables in updates.items()}


def of_first_replica(seen_tensors: Sequence[SeenTensor]) -> list[SeenTensor]:
    first = min((each.replica for each in seen_tensors if each.replica is not None), default=None)
    return [each for each in seen_tensors if each.replica in (None, first)]


def merge_replicas(seen_tensors: Sequence[SeenTensor]) -> list[SeenTensor]:
    """One seen tensor for each that every replica made: batches are joined, gradients added."""
    by_replica: dict[int, list[SeenTensor]] = {}
    for each in seen_tensors:
        if each.replica is not None:
            by_replica.setdefault(each.replica, []).append(each)
    if len(by_replica) < 2:
        return list(seen_tensors)
    merged = {}
    for parts in zip(*(by_replica[replica] for replica in sorted(by_replica)), strict=True):
        values = [part.value for part in parts]
        is_whole = all(value is not None for value in values)
        combine = _COMBINE.get(parts[0].role, join_batches)
        merged[parts[0]] = parts[0].holding(combine(values) if is_whole else None)
    return [merged.get(each, each) for each in of_first_replica(seen_tensors)]


def join_batches(parts: Sequence[Any]) -> Any:
    """The replicas' shares of a batch as one; the first replica's, if they do not fit together."""
    if len(parts) == 1 or isinstance(parts[0], tf.RaggedTensor):
        return parts[0]
    parts = [dense(part) for part in parts]
    fit = parts[0].shape.rank and all(part.shape[1:] == parts[0].shape[1:] for part in parts)
    return tf.concat(parts, 0) if fit else parts[0]


def _add(parts: Sequence[Any]) -> Any:
    return tf.add_n([dense(part) for part in parts])


_COMBINE: dict[Role, Callable[[Sequence[Any]], Any]] = {
    Role.GRADIENT: _add,
    Role.LOSS: lambda parts: _add([tf.reduce_sum(part) for part in parts]),
    Role.TRACKED_LOSS: lambda parts: _add([tf.reduce_mean(part) for part in parts]) / len(parts),
    Role.COMPUTED_LOSS: lambda parts: _add(parts) if parts[0].shape == () else join_batches(parts),
    Role.GIVEN: lambda parts: parts[0],
}
