"""Statistics of tensors on an accelerator: one graph for all of them, and one small result."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_OF_NOTHING = {"l2": 0.0, "nans": 0.0, "infs": 0.0, "zeros": 0.0, "prod": 1.0}


def measure_on_device(tensors: Sequence[Any], columns: tuple[str, ...]) -> Any:
    """A float64 tensor with a row for each tensor, as `statistics.measure` defines it."""
    graph = _graph(tuple(tensor.dtype for tensor in tensors), columns)
    return graph(*tensors)


@functools.lru_cache(maxsize=64)
def _graph(dtypes: tuple[Any, ...], columns: tuple[str, ...]) -> Any:
    """Shapes are left open, so that a batch of another size needs no new trace."""
    measure = tf.function(lambda flat: _measure(flat, columns), autograph=False)

    def measure_all(*tensors: Any) -> Any:
        rows: list[Any] = []
        for tensor in tensors:
            # One at a time, so that there is never more than one float64 copy.
            with tf.control_dependencies(rows[-1:]):
                values = (
                    tf.abs(tf.cast(tensor, tf.complex128)) if tensor.dtype.is_complex else tensor
                )
                rows.append(measure(tf.reshape(tf.cast(values, tf.float64), [-1])))
        return tf.stack(rows)

    specs = [tf.TensorSpec(None, dtype) for dtype in dtypes]
    return tf.function(measure_all, autograph=False).get_concrete_function(*specs)


def _measure(values: Any, columns: tuple[str, ...]) -> Any:
    def count(where: Any) -> Any:
        return tf.math.count_nonzero(where, dtype=tf.float64)

    nans = count(tf.math.is_nan(values))
    # Whether min and max pass a NaN on depends on the device.
    poison = tf.where(nans > 0, tf.constant(math.nan, tf.float64), 0)
    magnitudes = tf.abs(values)
    largest = tf.reduce_max(magnitudes)
    # Squares of float64 values can leave its range.
    is_extreme = (
        tf.math.is_finite(largest) & (largest > 0) & ((largest > 1e140) | (largest < 1e-140))
    )
    scale = tf.where(is_extreme, largest, 1)
    scaled = values / scale
    formulas = {
        "min": lambda: tf.reduce_min(values) + poison,
        "max": lambda: tf.reduce_max(values) + poison,
        "mean": lambda: tf.reduce_mean(scaled) * scale,
        "std": lambda: tf.math.reduce_std(scaled) * scale,
        "l2": lambda: tf.norm(scaled) * scale,
        "nans": lambda: nans,
        "infs": lambda: count(tf.math.is_inf(values)),
        "abs_mean": lambda: tf.reduce_mean(tf.abs(scaled)) * scale,
        "zeros": lambda: count(values == 0),
        "abs_min": lambda: tf.reduce_min(magnitudes) + poison,
        "abs_std": lambda: tf.math.reduce_std(tf.abs(scaled)) * scale,
        "prod": lambda: tf.reduce_prod(values),
    }
    row = tf.stack([formulas[column]() for column in columns])
    of_nothing = tf.constant([_OF_NOTHING.get(column, math.nan) for column in columns], tf.float64)
    return tf.where(tf.size(values, tf.int64) > 0, row, of_nothing)
