"""Statistics of tensors on an accelerator: one graph for all of them, and one small result."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from smhook.adapter import reductions

_REDUCTIONS = reductions.Reductions(
    *(tf.reduce_min, tf.reduce_max, tf.reduce_mean, tf.math.reduce_std, tf.norm, tf.reduce_prod),
    count=functools.partial(tf.math.count_nonzero, dtype=tf.float64),
    where=tf.where,
)


def measure_on_device(tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
    """Rows for `reductions.merge`. Each tensor is one piece."""
    return _graph(tuple(tensor.dtype for tensor in tensors), columns)(*tensors)


@functools.lru_cache(maxsize=64)
def _graph(dtypes: tuple[Any, ...], columns: tuple[str, ...]) -> Any:
    """Shapes are left open, so that a batch of another size needs no new trace."""

    @functools.partial(tf.function, autograph=False)
    def measure(flat: Any) -> Any:
        return tf.stack(reductions.measure(_REDUCTIONS, flat, columns, may_overflow=True))

    def measure_all(*tensors: Any) -> Any:
        rows: list[Any] = []
        for tensor in tensors:
            # One at a time, so that there is never more than one float64 copy.
            with tf.control_dependencies(rows[-1:]):
                real = tf.abs(tf.cast(tensor, tf.complex128)) if tensor.dtype.is_complex else tensor
                rows.append(measure(tf.reshape(tf.cast(real, tf.float64), [-1])))
        return tf.stack(rows)

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    return tf.function(measure_all, autograph=False).get_concrete_function(*specs)
