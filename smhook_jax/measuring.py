"""An array's statistics in two passes, for a compiled step.

The kit's `reductions.measure` takes a reduction for each statistic, and XLA compiles each
reduction apart: that took three times as long, to compile and to run.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from smhook.adapter import Array, Spec, reductions

#: How two values are joined, and what that starts from. All other statistics are sums.
_JOINS = {
    "min": (lax.min, math.inf),
    "abs_min": (lax.min, math.inf),
    "max": (lax.max, -math.inf),
    "prod": (lax.mul, 1.0),
}


def widened(array: Any) -> Any:
    real = abs(array) if jnp.iscomplexobj(array) else array
    return real if real.dtype == jnp.float64 else real.astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=1)
def measure(array: Any, columns: tuple[str, ...]) -> Any:
    """A row for `merge`. It is of the whole array, however that is sharded."""
    x, size, wanted = widened(array), float(max(array.size, 1)), reductions.to_measure(columns)
    terms = {"min": x, "max": x, "mean": x / size, "abs_mean": abs(x) / size}
    rarer = {"nans": x != x, "infs": abs(x) == math.inf, "zeros": x == 0}
    rarer |= {"abs_min": abs(x), "prod": x}
    known = _reduced(terms | {key: y.astype(x.dtype) for key, y in rarer.items() if key in wanted})
    # Centred and scaled, so that the squares neither cancel nor overflow.
    largest = jnp.maximum(-known["min"], known["max"])
    is_finite, scale = jnp.isfinite(largest), jnp.where(largest > 0, largest, 1)
    for prefix, values in {"": x, **({"abs_": abs(x)} if "abs_std" in wanted else {})}.items():
        mean = known[f"{prefix}mean"]
        off = (values - mean) / scale
        shift, square = (each / size for each in _reduced({"1": off, "2": off * off}).values())
        known[f"{prefix}mean"] = jnp.where(is_finite, mean + shift * scale, mean)
        known[f"{prefix}std"] = jnp.sqrt(jnp.maximum(square - shift * shift, 0)) * scale
    l2 = jnp.hypot(known["mean"], known["std"]) * math.sqrt(size)
    known["l2"] = jnp.where(is_finite, l2, largest)
    return jnp.stack([known[column] for column in wanted])


def merge(rows: Any, specs: Sequence[Spec], columns: tuple[str, ...]) -> Array:
    pieces = [(index, math.prod(spec.shape)) for index, spec in enumerate(specs)]
    return reductions.merge(len(specs), pieces, np.asarray(rows), columns)


def _reduced(terms: dict[str, Any]) -> dict[str, Any]:
    """All at once; and in two rounds, since a CPU adds one by one and would lose digits."""
    values = list(terms.values())
    joins, firsts = zip(*(_JOINS.get(key, (lax.add, 0.0)) for key in terms), strict=True)
    starts = [np.array(first, values[0].dtype) for first in firsts]

    def join(some: list[Any], others: list[Any]) -> list[Any]:
        return [each(a, b) for each, a, b in zip(joins, some, others, strict=True)]

    rank = values[0].ndim
    for axes in filter(None, (range(rank // 2, rank), range(rank // 2))):
        values = lax.reduce(values, starts, join, tuple(axes))
    return dict(zip(terms, values, strict=True))
