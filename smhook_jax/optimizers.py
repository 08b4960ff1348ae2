"""Marking what goes into an Optax optimizer, and what comes out."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import get_opaque_trace_state

from smhook.adapter import Function, Kind, Recorder, Signals, names, naming
from smhook_jax import _private
from smhook_jax.marks import COUNT, IS_UPDATE, Label, Mark, Role, is_numeric

_ARGUMENTS = ("updates", "state", "params")
Shapes = frozenset[tuple[int, ...]]


@dataclass
class Claim:
    """Who will record the outermost `update` that is running, and as which optimizer."""

    optimizers: "Optimizers | None" = None
    key: object = None


class _Thread(threading.local):
    claim: Claim | None = None


_thread = _Thread()


@contextlib.contextmanager
def outermost() -> Iterator[tuple[Claim, bool]]:
    """A transformation inside another is only a part of one update."""
    outer = _thread.claim
    _thread.claim = claim = outer or Claim()
    try:
        yield claim, outer is None
    finally:
        _thread.claim = outer


def is_in_update() -> bool:
    return _thread.claim is not None


def follow(update: Function, stake: Callable[[Claim], None], owner: Any = None) -> Function:
    """`update`, recorded if it is outermost and `stake`, or that of one inside it, claims it."""
    takes_mean = getattr(owner or getattr(update, "__self__", None), _private.TAKES_MEAN, True)

    def followed(*args: Any, **extra: Any) -> Any:
        with outermost() as (claim, is_outermost):
            result = update(*args, **extra)
            stake(claim)
        if is_outermost and claim.optimizers is not None:
            given = dict(zip(_ARGUMENTS, args, strict=False)) | extra
            mark = claim.optimizers.recorder.guard("marking an update", claim.optimizers.mark)
            gradients, state, params = map(given.get, _ARGUMENTS)
            mark(claim.key or update, gradients, state, params, result[0], result[1], takes_mean)
        return result

    return followed


def around_accumulation(update: Function, multi_steps: Any, /, *args: Any, **extra: Any) -> Any:
    """Only `MultiSteps` knows which of its inner optimizer's results it applies."""
    followed = follow(update.__get__(multi_steps), lambda claim: None, multi_steps)
    return followed(*args, **extra)


def shapes_of(tree: Any) -> Shapes:
    return frozenset(leaf.shape for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape"))


class Optimizers:
    """Those of one hook, numbered in the order of their first updates."""

    recorder: Recorder

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        #: Whether one has been given a fresh state in mid-run; and whether an update is hidden.
        self.has_fresh_state = self.has_missed = False
        #: For each one, the shapes in each model that it is known to train.
        self._shapes: dict[object, set[Shapes]] = {}
        #: What was last differentiated, and in which trace: `update` need not be given it.
        self.differentiated: tuple[Any, Any] = (None, None)

    def wrap(self, transformation: Any) -> Any:
        key = transformation.update
        self._shapes.setdefault(key, set())

        def init(params: Any) -> Any:
            self.initialised(key, params)
            return transformation.init(params)

        def stake(claim: Claim) -> None:
            claim.optimizers, claim.key = self, key

        update = follow(transformation.update, stake)
        if isinstance(transformation, optax.GradientTransformation):
            return transformation._replace(init=init, update=update)
        wrapped = copy.copy(transformation)  # a MultiSteps has more methods
        wrapped.init, wrapped.update = init, update
        return wrapped

    def initialised(self, key: object, params: Any) -> None:
        self._note(key, shapes_of(params))
        if self.recorder.started:
            self._numbers, self.has_fresh_state = {}, True

    def may_train(self, tree: Any) -> bool:
        """False for a gradient that is taken of something else, such as an input."""
        shapes = shapes_of(tree)
        return any(not known or any(x <= shapes for x in known) for known in self._shapes.values())

    def _note(self, key: object, shapes: Shapes) -> None:
        self._shapes.setdefault(key, set()).add(shapes)

    def missed(self, mark: Mark) -> None:
        what = "An update" if mark.role is Role.UPDATE else mark.labels[0].name
        self.has_missed |= mark.role is Role.UPDATE
        if self.recorder.active:
            self.recorder.notice(
                f"missed:{what}",
                f"{what} is not recorded: it is in a function that is compiled ahead of time, "
                "or in a lax.while_loop under vmap.",
            )

    def mark(
        self,
        key: object,
        gradients: Any,
        state: Any,
        params: Any,
        updates: Any,
        new_state: Any,
        takes_mean: bool,
    ) -> None:
        self._note(key, shapes := shapes_of(gradients))
        number = self._numbers.setdefault((key, shapes), len(self._numbers))
        (trace, differentiated), self.differentiated = self.differentiated, (None, None)
        if params is None and trace == get_opaque_trace_state():
            params = differentiated
        signals = {
            Signals.name_of_rate(number): _named(new_state, names.LEARNING_RATE),
            COUNT: _named(state, "count"),
        }
        if before := _part(state, optax.MultiStepsState):
            after = _part(new_state, optax.MultiStepsState)
            signals[IS_UPDATE] = after.gradient_step != before.gradient_step
            gradients = _accumulated(gradients, before, takes_mean)
        if guarded := _part(new_state, optax.ApplyIfFiniteState):
            signals[names.UPDATE_SKIPPED] = ~guarded.last_finite
        found = [(Label(Kind.SIGNAL, name), x) for name, x in signals.items() if x is not None]
        found += _labelled(params)
        for kind, tree in ((Kind.GRADIENT, gradients), (Kind.UPDATE, updates)):
            found += [(label._replace(kind=kind), x) for label, x in _labelled(tree)]
        found += [(Label(Kind.OPTIMIZER, label.name), x) for label, x in _labelled(state)]
        labels, values = zip(*found, strict=True)
        Mark(Role.UPDATE, labels, self, number).on(values)


def _part(state: Any, kind: type) -> Any:
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return next((part for part in parts if isinstance(part, kind)), None)


def _named(state: Any, name: str) -> Any:
    """The first number of that name. `optax.inject_hyperparams` puts the rate in the state."""
    found = (x for label, x in _labelled(state) if label.name.rpartition("/")[2] == name)
    return next((x for x in found if x.shape == ()), None)


def _accumulated(gradients: Any, state: Any, takes_mean: bool) -> Any:
    def add(new: Any, held: Any) -> Any:
        return held + (new - held) / (state.mini_step + 1) if takes_mean else held + new

    is_alike = jax.tree.structure(gradients) == jax.tree.structure(state.acc_grads)
    return jax.tree.map(add, gradients, state.acc_grads) if is_alike else gradients


def _labelled(
    node: Any, path: tuple[str, ...] = (), holder: str | None = None
) -> list[tuple[Label, Any]]:
    """Each array in a pytree, by its path. Its layer's type is that of the node that holds it."""
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    if len(children) == 1 and not children[0][0]:
        is_on_host = isinstance(node, np.ndarray) and node.dtype != jax.dtypes.float0
        if not is_numeric(value := jnp.asarray(node) if is_on_host else node):
            return []
        *layer, own = path or ("parameters",)
        kind = Kind.BIAS if own == "b" else naming.kind_of_parameter(own)
        return [(Label(kind, "/".join([*layer, own]), ".".join(layer), holder), value)]
    found = []
    for keys, child in children:
        key = jax.tree_util.keystr(keys, simple=True)
        if key == "value" and len(children) == 1:  # one of Flax's boxes around an array
            found += _labelled(child, path, holder)
        else:
            is_collection = key == "params" and not path  # of a Linen model
            found += _labelled(child, path if is_collection else (*path, key), type(node).__name__)
    return found
