"""Naming values in a function that JAX is tracing.

A mark is an operation that returns its operands and compiles to nothing. It goes through
`grad`, `vmap`, `scan` and `remat` with the values, so it is still there in the finished program.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from smhook.adapter import Kind

#: Signals that steer the hook, and are not stored.
IS_UPDATE, COUNT = "is_update", "count"


class Role(Enum):
    LAYER = auto()
    LOSS = auto()
    UPDATE = auto()
    GIVEN = auto()  # by the user


class Label(NamedTuple):
    """What one operand is. `name` is a parameter's, also for its gradient and its update."""

    kind: Kind
    name: str = ""
    layer: str = ""
    layer_type: str | None = None
    model: str | None = None
    collections: tuple[str, ...] = ()


@dataclass(frozen=True)
class Mark:
    role: Role
    labels: tuple[Label, ...]
    #: The `Optimizers` of the hook that it is meant for. Layers and losses serve any hook.
    owner: Any = None
    optimizer: int | None = None

    def on(self, values: Sequence[Any]) -> list[Any]:
        marked: list[Any] = PRIMITIVE.bind(*values, mark=self)
        return marked


def is_numeric(value: object) -> bool:
    """A JAX array, but not a random key."""
    if not isinstance(value, jax.Array):
        return False
    return bool(jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool)


@functools.lru_cache(maxsize=4096)
def _as_a_program(mark: Mark) -> Any:
    def only_mark(*values: Any) -> None:
        mark.on(values)

    return jax.jit(only_mark)


def _outside_jit(*values: Any, mark: Mark) -> Sequence[Any]:
    _as_a_program(mark)(*values)
    return values


def _compile(context: Any, *values: Any, mark: Mark) -> Sequence[Any]:
    """The hook takes out all the marks that it reads, so it has missed this one."""
    if mark.owner is not None:
        mark.owner.missed(mark)
    return values


def _keep_if_needed(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    is_kept = any(used) or equation.params["mark"].role is not Role.LAYER
    return [is_kept] * len(used), equation if is_kept else None


PRIMITIVE = Primitive("smhook_mark")
PRIMITIVE.multiple_results = True
PRIMITIVE.def_impl(_outside_jit)
PRIMITIVE.def_abstract_eval(lambda *types, mark: types)
mlir.register_lowering(PRIMITIVE, _compile, cacheable=False)
ad.primitive_jvps[PRIMITIVE] = lambda values, tangents, mark: (mark.on(values), tangents)
ad.primitive_transposes[PRIMITIVE] = lambda cotangents, *values, mark: cotangents
batching.fancy_primitive_batchers[PRIMITIVE] = lambda _, values, axes, mark: (mark.on(values), axes)
partial_eval.dce_rules[PRIMITIVE] = _keep_if_needed
