"""What TensorBoard is shown of a step: the numbers and histograms that a person reads."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from smhook.exceptions import TensorUnavailableForStep
from smhook.values import histograms, names, statistics
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Array, Floats
from smhook.values.step import Step

_BINS = 64
_PIECE = 1 << 16

#: A tag, with a number or the fields of a histogram.
Value = tuple[str, float | dict[str, Any]]


def curves(step: Step, more: Sequence[str]) -> Iterator[tuple[str, float]]:
    """The scalars but for the probes', the statistics that were asked for, and `more`."""

    def is_wanted(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in more)

    for name, value in step.scalars.items():
        is_read = step.infos[name].kind is not Kind.PROBE or name == names.TREE_DEPTH
        if (is_read or is_wanted(name)) and name != "profile/start":  # that is a time of day
            yield name, value
    asked = step.asked or {}
    for block in step.blocks:
        is_selected = step.asked is None and set(block.columns) != set(statistics.HEALTH)
        for name, row in zip(block.names, block.values.tolist(), strict=True):
            columns = block.columns if is_selected or is_wanted(name) else asked.get(name) or ()
            yield from (
                (f"{name}/{k}", x) for k, x in zip(block.columns, row, strict=True) if k in columns
            )


def of_layers(step: Step, weight_norms: dict[str, float]) -> Iterator[Value]:
    """`weight_norms` has the latest, since a step's updates may come in a later part of it."""
    measured = [step.infos[name] for block in step.blocks for name in block.names]
    weights = (x.name for x in measured if x.kind is Kind.WEIGHT)
    for name, norm in _norms(step, list(weights)):
        weight_norms[name] = norm
        yield f"weight_norm/{name}", norm
    # As in the report, a weight is enough to show a layer.
    sources = (step.infos.get(x.source or "") for x in measured)
    biases = {x.name for x in sources if x and x.kind is Kind.BIAS}
    derived = [
        x.name
        for x in measured
        if x.kind in (Kind.GRADIENT, Kind.UPDATE) and x.source not in biases
    ]
    for name, norm in _norms(step, derived):
        source = step.infos[name].source or name
        if step.infos[name].kind is Kind.GRADIENT:
            yield f"gradient_norm/{source}", norm
        elif below := weight_norms.get(source):
            yield f"update_ratio/{source}", norm / below
    for name, share in step.scalars.items():
        if name.startswith(names.DEAD):
            yield f"dead_units/{name.removeprefix(names.DEAD)}", share


def _norms(step: Step, tensors: Sequence[str]) -> Iterator[tuple[str, float]]:
    found, values = step.table(tensors, ["l2"]) if tensors else ([], np.empty(0))
    return zip(found, values.ravel().tolist(), strict=True)


def sampled(step: Step, wants: Callable[[TensorInfo], bool]) -> Iterator[Value]:
    """The histograms that `health` kept."""
    latest = {name: each for _, name, each in histograms.from_notes(step.notes)}
    for name, (counts, edges) in latest.items():
        if name in step.infos and wants(step.infos[name]):
            centres = (edges[1:] + edges[:-1]) / 2
            sums = float(counts @ centres), float(counts @ centres**2)
            is_constant = edges[0] == edges[-1]
            limits, counts = (edges[-1:], counts[:1]) if is_constant else (edges[1:], counts)
            yield name, _fields(edges[0], limits, counts, *sums)


def whole(step: Step, wants: Callable[[TensorInfo], bool]) -> Iterator[Value]:
    for name in step.tensors:
        info, is_numeric = step.infos[name], statistics.has_statistics(step.specs[name].dtype)
        if is_numeric and info.kind is not Kind.TIMING and wants(info):
            with contextlib.suppress(TensorUnavailableForStep):  # evicted under max_bytes
                yield from _histogram(name, step.tensors[name])


def _fields(
    low: float, limits: Floats, counts: Array, total: float, squares: float
) -> dict[str, Any]:
    sums = {"num": int(counts.sum()), "sum": total, "sum_squares": squares}
    buckets = {"bucket_limit": limits.tolist(), "bucket": counts.tolist()}
    return {"min": low, "max": limits[-1], **sums, **buckets}


def _histogram(name: str, array: Array) -> Iterator[Value]:
    """A histogram of the finite values, and the count of the others if there are any."""
    extents = [(x.size, float(x.min()), float(x.max())) for x in _finite_pieces(array)]
    count = sum(size for size, _, _ in extents)
    if count < array.size:
        yield f"{name}/non_finite", array.size - count
    if not count:
        return
    low, high = min(x for _, x, _ in extents), max(x for _, _, x in extents)
    with np.errstate(all="ignore"):
        # Interpolated, because high - low can overflow; equal edges merge for a narrow range.
        shares = np.linspace(0, 1, _BINS + 1)[1:]
        limits = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))
        counts, total, squares = np.zeros(limits.size, np.int64), 0.0, 0.0
        for piece in _finite_pieces(array):
            counts += np.bincount(np.searchsorted(limits, piece), minlength=limits.size)
            total += float(piece.sum())
            squares += float(np.square(piece).sum())
    yield name, _fields(low, limits, counts, total, squares)


def _finite_pieces(array: Array) -> Iterator[Floats]:
    """In pieces, since a large tensor's float64 copies would take many times its memory."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        values = (np.abs(piece) if piece.dtype.kind == "c" else piece).astype(np.float64)
        if (finite := values[np.isfinite(values)]).size:
            yield finite
