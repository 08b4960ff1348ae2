"""Fewer points for a plot, chosen so that spikes and NaNs survive."""

import base64

import numpy as np

from smhook.reader.journal import Integers
from smhook.values.statistics import Array, Floats

#: Stands for "not saved" in packed values, where NaN means that the value was NaN.
MISSING = float(np.finfo(np.float32).min)
_LARGEST = 3e38


def bucket_starts(count: int, most: int) -> Integers:
    """Where each of at most `most` nearly equal runs of `count` points begins."""
    return np.unique(np.linspace(0, count, min(count, most), endpoint=False).astype(np.int64))


def points_to_keep(values: Floats, most: int) -> Integers:
    """The ends, and each bucket's lowest, highest and first non-finite point."""
    if len(values) <= most:
        return np.arange(len(values))
    width = -(-len(values) // max(most // 2, 1))
    padded = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    finite = np.isfinite(padded)
    picks = (
        np.where(finite, padded, np.inf).argmin(axis=1),
        np.where(finite, padded, -np.inf).argmax(axis=1),
        np.where(finite.all(axis=1), -len(values) - width, finite.argmin(axis=1)),
    )
    kept = np.concatenate([np.arange(len(padded)) * width + pick for pick in picks])
    return np.unique(np.append(kept[(kept >= 0) & (kept < len(values))], [0, len(values) - 1]))


def standouts(values: Floats, known: Array, starts: Integers) -> Floats:
    """For each bucket along the first axis, the known value farthest from the bucket's mean.

    A bucket with a value that is not finite gives one too; one with no known value, MISSING.
    """
    with np.errstate(all="ignore"):
        counts = np.add.reduceat(known, starts, dtype=np.int64)
        mean = np.add.reduceat(np.where(known, values, 0.0), starts) / counts
        low = np.minimum.reduceat(np.where(known, values, np.inf), starts)
        high = np.maximum.reduceat(np.where(known, values, -np.inf), starts)
        chosen = np.where((mean - low > high - mean) | (low == -np.inf), low, high)
    return np.where(counts > 0, chosen, MISSING)


def pack(values: Floats) -> str:
    """Little-endian float32 in base64. Finite values stay finite."""
    is_clipped = np.isfinite(values) & (values != MISSING)
    narrowed = np.where(is_clipped, np.clip(values, -_LARGEST, _LARGEST), values).astype("<f4")
    return base64.b64encode(narrowed.tobytes()).decode()
