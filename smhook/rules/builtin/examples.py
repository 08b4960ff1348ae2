"""Samples of examples, and what tells those of validation from those of training.

They stay in the job's memory. Only the counts and ratios that come of them are stored.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from smhook.rules.confusion import MOST_CLASSES
from smhook.values.statistics import Array, Floats

_FEWEST_VALUES = 16
_MOST_CODES, _MOST_CODED_COLUMNS = 64, 32


class Examples:
    """Consecutive examples: for each input, an array with a row for each."""

    def __init__(self, inputs: Sequence[Array]) -> None:
        self.is_real = [each.dtype.kind not in "iub" for each in inputs]
        with np.errstate(all="ignore"):
            self.inputs = [each.reshape(len(each), -1).astype(np.float32) for each in inputs]

    def __len__(self) -> int:
        return len(self.inputs[0])

    @functools.cached_property
    def checksums(self) -> list[int]:
        """One for each example. Zeros at a row's end, such as padding, do not change it."""
        sums = np.zeros(len(self), np.uint64)
        for each in self.inputs:
            factors = np.full(each.shape[1], 0x9E3779B97F4A7C15, np.uint64).cumprod()
            sums = sums * np.uint64(0xD6E8FEB86659FD93) + each.view(np.uint32) @ factors
        return list(sums.tolist())

    @functools.cached_property
    def sizes(self) -> list[Floats]:
        """For each input, two logarithms of each column's size; NaN where it has only zeros.

        An outlier moves only the root mean square, and noise on zeros only the geometric mean.
        """
        found = []
        for each in self.inputs:
            sizes = np.where(np.isfinite(each), np.abs(each), 0).astype(np.float64)
            counts = np.count_nonzero(sizes, axis=0)
            geometric = np.log(np.where(sizes > 0, sizes, 1)).sum(axis=0) / counts
            quadratic = np.log((sizes**2).mean(axis=0)) / 2
            found.append(np.where(counts > 0, [geometric, quadratic], np.nan))
        return found


def bits_of(batches: Sequence[Examples]) -> float:
    """How much tells one example from another, if the columns were independent."""
    bits = 0.0
    distinct = list(
        {x: at for at, x in enumerate(c for b in batches for c in b.checksums)}.values()
    )
    for inputs in zip(*(each.inputs for each in batches), strict=True):
        width = min(each.shape[1] for each in inputs)
        values = np.concatenate([each[:, :width] for each in inputs])[distinct[:256]].view(
            np.uint32
        )
        shifts = {1 + (len(values) - 1) * n // 5 for n in range(5)}
        equal = np.mean([(values == np.roll(values, n, axis=0)).mean(axis=0) for n in shifts], 0)
        bits -= np.log2(np.maximum(equal, 2**-20 if len(values) >= 64 else 1 / len(values))).sum()
    return float(bits)


def is_serial(values: Array) -> Array:
    """For each column, whether a row is close to the one before, as in a time series."""
    values = np.nan_to_num(values.astype(np.float64))
    steps = np.diff(values, axis=0)
    return np.asarray((steps**2).sum(axis=0) < len(steps) * values.var(axis=0))


def compare_scales(training: Sequence[Examples], batch: Examples) -> dict[str, Any] | None:
    """Of the first real-valued input. A ratio is to the nearest of training's batches."""
    pairs = zip(training[0].is_real, batch.is_real, strict=True)
    at = next((place for place, pair in enumerate(pairs) if any(pair)), 0)
    values = batch.inputs[at]
    alike = [each for each in training if each.inputs[at].shape[1] == values.shape[1]]
    if not (alike and (batch.is_real[at] or training[0].is_real[at])):
        return None
    known, own = np.array([each.sizes[at] for each in alike]), batch.sizes[at]
    gaps = own - np.clip(own, np.fmin.reduce(known), np.fmax.reduce(known))
    gaps = np.median([*gaps, np.zeros(values.shape[1])], axis=0)  # the lesser, if they agree
    if not (is_known := np.isfinite(gaps)).any():
        return None
    serial, trained = is_serial(values), np.concatenate([each.inputs[at] for each in alike])
    is_plain = is_known & ~serial & ((np.abs(values) > 0).sum(axis=0) >= _FEWEST_VALUES)
    is_plain &= np.fmin.reduce(values) < np.fmax.reduce(values)
    column = int(np.where(is_plain, np.abs(gaps), 0).argmax())
    return {
        "ratio": math.exp(np.median(np.abs(gaps[is_known]))),
        "column": column,
        "column_ratio": math.exp(gaps[column]) if is_plain[column] else 1.0,
        "is_serial": bool(len(values) >= 8 and serial[is_known].mean() > 0.5),
        "training": _describe(trained),
        "validation": _describe(values),
    }


def _describe(values: Array) -> dict[str, float]:
    values = values[np.isfinite(values)].astype(np.float64)
    known = (values.mean(), values.std(), values.min(), values.max(), (values < 0).mean())
    return dict(zip(("mean", "std", "min", "max", "negative"), map(float, known), strict=True))


@np.errstate(all="ignore")
def recoded_column(
    training: Array, training_labels: Array, held: Array, held_labels: Array
) -> dict[str, Any]:
    """A column of codes from 0 up, which predicts the labels in both sets, but in other ways."""
    is_coded = np.ones(training.shape[1], bool)
    for each in map(np.nan_to_num, (training, held)):
        is_coded &= (each == each.round()).all(axis=0) & (each.min(axis=0) >= -1)
        is_coded &= (each.min(axis=0) <= 0) & (each.max(axis=0) < _MOST_CODES - 1)
    if not (is_coded.any() and (targets := _targets(training_labels, held_labels))):
        return {}
    for column in np.flatnonzero(is_coded & ~is_serial(held))[:_MOST_CODED_COLUMNS].tolist():
        old, old_counts, old_share = _effects(training[:, column], targets[0])
        new, counts, share = _effects(held[:, column], targets[1])
        if not min(old_share, share) > 0.05 or max(old_share, share) > 3 * min(old_share, share):
            continue
        weights = np.nan_to_num(counts * old_counts / (counts + old_counts))[:, None]
        agreement = (weights * old * new).sum()
        agreement /= np.sqrt((weights * old**2).sum() * (weights * new**2).sum())
        # By chance, this is about the number of codes.
        surprise = (weights * (old - new) ** 2).sum() / max(1 - min(old_share, share), 0.05)
        if agreement < 0.7 and surprise > 3 * np.count_nonzero(weights) + 25:
            return {"column": column, "agreement": float(agreement), "share": old_share}
    return {}


def _targets(*labels: Array) -> list[Floats]:
    """Standardised, with a column for each class. None where the sets' labels are unlike."""
    targets = [each.astype(np.float64)[:, None] for each in labels]
    if len(labels[1]) < _FEWEST_VALUES or is_serial(targets[1]).any():
        return []
    if len(classes := np.union1d(*labels)) <= MOST_CLASSES:
        targets = [(each == classes).astype(np.float64) for each in targets]
        if np.abs(targets[0].mean(axis=0) - targets[1].mean(axis=0)).sum() > 0.5:
            return []
    return [(x - x.mean(axis=0)) / np.sqrt(x.var(axis=0).sum()) for x in targets]


def _effects(codes: Array, targets: Array) -> tuple[Floats, Array, float]:
    """Each code's mean target, standardised; its count; and the share of variance explained."""
    codes = np.nan_to_num(codes, nan=-1).astype(np.int64) + 1
    counts = np.bincount(codes, minlength=_MOST_CODES)
    sums = np.array([np.bincount(codes, each, _MOST_CODES) for each in targets.T]).T
    means = sums / np.maximum(counts, 1)[:, None]
    explained = (means * sums).sum() - np.count_nonzero(counts) + 1
    return means, counts, float(explained / len(codes))
