"""Small histograms of a sample of a tensor's values, and the note that holds some."""

import base64
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.values.statistics import Array, Floats
from smhook.values.step import Note

NOTE = "histograms"
BINS = 32
_VALUES = 512


class Histogram(NamedTuple):
    """As `numpy.histogram` gives, of the finite values."""

    counts: Array
    edges: Floats


def sample(flat: Any, size: int) -> Any:
    """A stride with no factor in common with the size comes to all rows and all columns."""
    if size <= _VALUES:
        return flat
    return flat[:: next(x for x in itertools.count(-(-size // _VALUES)) if math.gcd(x, size) == 1)]


def to_note(names: Sequence[str], samples: Sequence[Array]) -> dict[str, Any]:
    """All are binned at once, which costs a tenth of binning each."""
    sizes = [len(each) for each in samples]
    values = np.concatenate(samples, dtype=np.float64, casting="unsafe")
    starts, rows = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(sizes)), sizes)
    is_finite = np.isfinite(values)
    values[~is_finite] = np.nan
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    with np.errstate(all="ignore"):
        shares = (values - low[rows]) / np.where(high > low, high - low, 1)[rows]
        bins = (shares * BINS).astype(np.int64).clip(0, BINS - 1)
        ranges = np.stack([low, high], 1).astype("<f4")
    counts = np.bincount((rows * BINS + bins)[is_finite], minlength=len(sizes) * BINS)
    return {"names": list(names), "ranges": _text(ranges), "counts": _text(counts.astype("<u2"))}


def from_notes(
    notes: Iterable[Note], only: str | None = None
) -> Iterator[tuple[Note, str, Histogram]]:
    for note in (x for x in notes if x.kind == NOTE):
        try:
            names = list(note.data["names"])
            ranges = _array(note.data["ranges"], "<f4").reshape(len(names), 2).tolist()
            counts = _array(note.data["counts"], "<u2").reshape(len(names), BINS).astype(np.int64)
        except (LookupError, TypeError, ValueError):
            continue
        for name, (low, high), row in zip(names, ranges, counts, strict=True):
            if only in (None, name) and row.any() and math.isfinite(high - low):
                edges = low + (high - low) / BINS * np.arange(BINS + 1)
                yield note, name, Histogram(row, edges)


def _text(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> Array:
    return np.frombuffer(base64.b64decode(text), dtype)
