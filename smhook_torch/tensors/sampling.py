"""Cheap statistics of a large layer output, for `health`.

All values are read for the extremes and the norm, so no NaN, infinity or outlier is missed, and
a sparse output never passes for zeros. The rest is estimated from evenly spread values.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from smhook.adapter import Array, Floats
from smhook_torch.tensors import devices
from smhook_torch.tensors.plain import by_stride

_VALUES = 1 << 13
_NORMS = 1 << 10
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
#: Between these, squares and their sums neither overflow nor vanish in float32.
_SAFE_LOW, _SAFE_HIGH = 1e-12, 1e14


class Sample(NamedTuple):
    """It stands in for its tensor in `TorchBackend.describe` and `reduce`."""

    dtype: torch.dtype
    shape: torch.Size
    values: Tensor
    #: Of the whole tensor: its least value, its greatest, and the norms of its equal parts.
    summary: tuple[Tensor, Tensor, Tensor]


def sample_of(tensor: Tensor) -> Sample | None:
    """Of a plain tensor without a graph. None unless it is of floats that fill their memory."""
    if tensor.layout is not torch.strided or tensor.dtype not in _FLOATS or tensor.is_meta:
        return None
    if not (ordered := by_stride(tensor)).is_contiguous():
        return None
    flat, size = ordered.view(-1), tensor.numel()
    # With no factor in common with any axis, the stride comes to every channel and position.
    stride = next(x for x in itertools.count(size // _VALUES or 1) if math.gcd(x, size) == 1)
    parts = flat.view(math.gcd(size, _NORMS), -1)
    norms = torch.linalg.vector_norm(parts, dim=1, dtype=devices.single_or_double(flat))
    low, high = flat.aminmax()
    return Sample(tensor.dtype, tensor.shape, flat[::stride].clone(), (low, high, norms))


def estimate(
    samples: Array, of_values: Floats, of_summaries: Floats, columns: tuple[str, ...]
) -> Floats:
    """A row of `health`'s columns for each sample, from its values' row and its summary's three.

    `samples` has the size of each one's tensor, and of its values.
    """
    size, taken = samples.T
    known = dict(zip(columns, of_values.T, strict=True))
    low, high, norm = (
        of_summaries[place::3, columns.index(column)]
        for place, column in enumerate(("min", "max", "l2"))
    )
    with np.errstate(all="ignore"):
        largest, has_nan = np.maximum(-low, high), np.isnan(norm)
        is_safe = (largest > _SAFE_LOW) & (largest < _SAFE_HIGH)
        l2 = np.where(is_safe, norm, np.maximum(known["l2"] * np.sqrt(size / taken), largest))
        # The norm holds the outliers that a sample lacks, but cancels against a large mean.
        rms, mean = l2 / np.sqrt(size), known["mean"]
        std = np.where(abs(mean) < 0.7 * rms, rms * np.sqrt(1 - (mean / rms) ** 2), known["std"])
        has_inf = np.isinf(largest)
        infinite = np.where(np.isinf(low), low, 0) + np.where(np.isinf(high), high, 0)
        zeros, nans, infs = (np.rint(known[x] * size / taken) for x in ("zeros", "nans", "infs"))
        values = {
            "min": low,
            "max": high,
            "mean": np.where(has_inf, infinite, mean),
            "std": np.where(has_inf, math.nan, std),
            "l2": l2,
            "abs_mean": np.maximum(known["abs_mean"], l2 / size),
        }
    whole = {column: np.where(has_nan, math.nan, each) for column, each in values.items()}
    whole["zeros"] = np.minimum(zeros, size - (largest != 0))
    whole["nans"], whole["infs"] = np.maximum(nans, has_nan), np.maximum(infs, has_inf)
    return np.stack([whole[column] for column in columns], 1)
