"""Small samples of large tensors, by slicing alone, so that any framework's graph can take them.

Sampling a sample changes nothing. A size that is not known yet (None) counts as large.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_UNITS = 128
_EXAMPLES = 64
_POSITIONS = 16
_BATCH_VALUES = 256
_ROWS = 1024
_MATRICES = 10


def sample_units(output: Any, unit_axis: int) -> Any:
    """Some units of an activation, for some examples and at some positions."""
    return output[unit_slices(tuple(output.shape), unit_axis)]


def unit_slices(shape: Sequence[int | None], unit_axis: int) -> tuple[slice, ...]:
    unit_axis %= len(shape)
    positions = [axis for axis in range(1, len(shape)) if axis != unit_axis]
    limits = dict.fromkeys(positions, _each(_POSITIONS, positions))
    limits |= {0: _EXAMPLES // 2 if positions else _EXAMPLES, unit_axis: _UNITS}
    return tuple(_spread(size, limits[axis]) for axis, size in enumerate(shape))


def sample_batch(batch: Any) -> Any:
    """Enough values of a model's input to tell one batch from another."""
    shape = tuple(batch.shape)
    if not shape:
        return batch
    most = _each(_BATCH_VALUES, shape[1:])
    return batch[(_spread(shape[0], 16), *(_spread(size, most) for size in shape[1:]))]


def sample_examples(batch: Any) -> Any:
    """Enough values of many examples to tell each from all others."""
    shape = tuple(batch.shape)
    most = _each(_UNITS, shape[1:])
    return batch[(_spread(shape[0], _ROWS), *(_spread(size, most) for size in shape[1:]))]


def sample_rows(rows: Any) -> Any:
    """The same examples of labels and of predictions."""
    return rows[_spread(rows.shape[0], _ROWS)]


def sample_matrix(weights: Any) -> Any:
    """Some hundred values, to tell whether they are still the same weights."""
    most = 16 if len(weights.shape) <= 2 else 8
    return weights[tuple(_spread(size, most) for size in weights.shape)]


def some_matrices(matrices: Sequence[T]) -> list[T]:
    """The first, the last and some between."""
    last = len(matrices) - 1
    places = {place * last // (_MATRICES - 1) for place in range(_MATRICES)}
    return [matrices[place] for place in sorted(places)] if matrices else []


def _each(total: int, axes: Sequence[object]) -> int:
    return max(2, int(total ** (1 / max(len(axes), 1))))


def _spread(size: int | None, most: int) -> slice:
    if size is None or size <= most:
        return slice(0, most if size is None else size)
    stride = size // most
    start = stride // 2  # away from the border, where padding is
    return slice(start, start + stride * (most - 1) + 1, stride)
