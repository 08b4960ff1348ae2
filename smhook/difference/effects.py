"""How far two runs lie apart over all their steps, beside how far two seeds would."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.difference.result import Effect
from smhook.model.mode import Mode
from smhook.reader import query, tables
from smhook.reader.journal import Integers
from smhook.reader.timeline import Timeline
from smhook.values import names
from smhook.values.info import NUMBER_KINDS, Kind, TensorInfo
from smhook.values.statistics import Floats

#: A timeline, and the worker to read from it.
Source = tuple[Timeline, str | None]

_COLUMNS = ("l2", "std", "mean", "zeros", "size")
_MOST_LOOKS, _MOST_NUMBERS = 60, 4000
#: A stretch of fewer steps says more of its batches than of the run.
_FEWEST, _FIRST, _STRETCHES = 4, 10, 3
#: The factor by which a change of seed may move a norm, before the tensor's own unrest is added.
_SEEDS_MOVE = {Kind.WEIGHT: 1.25, Kind.BATCH: 1.1, Kind.LOSS: 1.25}
_OTHERS_MOVE, _RATE_MOVES = 2.5, 1.01
#: And a mean, in root mean squares. That of an output is the mean of only a few units.
_MEAN_MOVES, _OUTPUT_MEAN_MOVES = 0.5, 1.5
#: And a share of zeros or of dead units; one of labels.
_SHARE_MOVES, _LABELS_MOVE = 0.25, 0.05
#: Seeds scatter widely a loss that is below this share of the first.
_LOSS_FLOOR = 0.2
_TINY = 1e-30
_NOT_OF_THE_MODEL = (Kind.TIMING, Kind.PROBE, Kind.TABLE)
_SHARES = (names.DEAD, names.SATURATED)


class _Measure(NamedTuple):
    """Arrays are by run, step and tensor."""

    statistic: str
    values: Floats
    #: On a scale where differences compare, and the difference that a seed may make on it.
    scaled: Floats
    allowed: Floats


def effects(
    a: Source, b: Source, infos: Sequence[TensorInfo], modes: Sequence[Mode]
) -> list[Effect]:
    """Each tensor's largest effect, the largest first. One seen on too few steps has none."""
    found: list[Effect] = []
    has_labels = any(info.name == names.LABELS for info in infos)
    probes = (*_SHARES, names.LABEL_SIZE)
    infos = [x for x in infos if x.kind not in _NOT_OF_THE_MODEL or x.name.startswith(probes)]
    for mode, kind in itertools.product(modes, dict.fromkeys(info.kind for info in infos)):
        with np.errstate(all="ignore"):
            found += _of_kind((a, b), [x for x in infos if x.kind is kind], mode)
    found += _of_labels(a, b) if found and has_labels else ()
    largest: dict[str, Effect] = {}
    for effect in sorted(found, key=lambda each: -each.size):
        largest.setdefault(effect.tensor, effect)
    return list(largest.values())


def _of_kind(sides: Sequence[Source], infos: list[TensorInfo], mode: Mode) -> Iterator[Effect]:
    tensors, is_number = [info.name for info in infos], infos[0].kind in NUMBER_KINDS
    saved = [
        x.numbers(mode)[query.steps_with(x, set(tensors), worker) & x.in_mode(mode)]
        for x, worker in sides
    ]
    steps = tables.some_of(
        np.intersect1d(saved[0], saved[1]), _MOST_NUMBERS if is_number else _MOST_LOOKS
    )
    if len(steps) < _FEWEST:
        return
    columns = ("mean",) if is_number else _COLUMNS
    values, known = np.stack([_read(side, tensors, columns, mode, steps) for side in sides], 1)
    known = known.all(axis=0)
    is_bad = (known & ~np.isfinite(values))[..., 0]
    for slot in np.flatnonzero(is_bad[0].any(axis=0) != is_bad[1].any(axis=0)).tolist():
        at = int(is_bad[:, :, slot].any(axis=0).argmax())
        shown = values[:, at, slot, 0].tolist()
        yield _effect(infos[slot], mode, "value" if is_number else "l2", steps[at:], *shown, np.inf)
    values = np.where(known & np.isfinite(values).all(axis=0), values, np.nan)
    is_rate = [name.startswith(names.LEARNING_RATE) for name in tensors]
    factors = np.where(is_rate, _RATE_MOVES, _SEEDS_MOVE.get(infos[0].kind, _OTHERS_MOVE))
    measure = _of_numbers if is_number else _of_tensors
    for statistic, raw, scaled, allowed in measure(infos, values, np.log(factors)):
        for rows in _stretches(len(steps)):
            low, middle, high = _quartiles(scaled[:, rows])
            unrest = np.where(is_rate, 0, (high - low).mean(axis=0))
            sizes = abs(middle[0] - middle[1]) / (allowed + unrest)
            medians = _quartiles(raw[:, rows])[1].T.tolist()
            counts = np.isfinite(scaled[0, rows]).sum(axis=0)
            for slot in np.flatnonzero(counts >= _FEWEST).tolist():
                size = float(sizes[slot])
                yield _effect(infos[slot], mode, statistic, steps[rows], *medians[slot], size)


def _of_numbers(infos: Sequence[TensorInfo], table: Floats, allowed: Floats) -> Iterator[_Measure]:
    values, is_share = table[..., 0], [info.name.startswith(_SHARES) for info in infos]
    first = abs(_quartiles(values[:, :_FIRST])[1]).max(axis=0)
    floor = _LOSS_FLOOR * first * (infos[0].kind is Kind.LOSS) + _TINY
    # A number that is ever negative has no natural zero, so it is taken against its range.
    low, high = (each.reduce(values, axis=(0, 1)) for each in (np.fmin, np.fmax))
    scaled = np.where(low < 0, values / (high - low + _TINY), np.log(values + floor))
    yield _Measure(
        "value",
        values,
        np.where(is_share, values, scaled),
        np.where(is_share, _SHARE_MOVES, allowed),
    )


def _of_tensors(infos: Sequence[TensorInfo], table: Floats, allowed: Floats) -> Iterator[_Measure]:
    l2, std, mean, zeros, size = np.moveaxis(table, -1, 0)
    chance = np.nan_to_num(2 / np.sqrt(np.fmax.reduce(size, axis=(0, 1))))  # of few elements
    yield _Measure("l2", l2, np.log(l2 + _TINY), allowed + chance)
    yield _Measure("std", std, np.log(std + _TINY), allowed + chance)
    is_output = infos[0].kind in (Kind.OUTPUT, Kind.PREDICTION)
    moves = (_OUTPUT_MEAN_MOVES if is_output else _MEAN_MOVES) + 2 * chance
    yield _Measure("mean", mean, mean * np.sqrt(size) / (l2 + _TINY), moves)
    yield _Measure("share of zeros", zeros / size, zeros / size, _SHARE_MOVES + chance)


def _read(
    side: Source, tensors: list[str], columns: Sequence[str], mode: Mode, steps: Integers
) -> tuple[Floats, Floats]:
    timeline, worker = side
    places = np.array([timeline.place_of(step, mode) for step in steps.tolist()])
    ascending, order = np.unique(places, return_inverse=True)
    values, known = tables.read(timeline, tensors, columns, ascending, worker)
    return values[order], known[order]


def _quartiles(values: Floats) -> Floats:
    """Over the steps that are not NaN. `np.nanquantile` would loop over the tensors."""
    ordered = np.sort(values.swapaxes(0, 1), axis=0)
    at = np.multiply.outer([0.25, 0.5, 0.75], np.isfinite(ordered).sum(axis=0).clip(min=1) - 1)
    ends = [np.take_along_axis(ordered, x(at).astype(int), 0) for x in (np.floor, np.ceil)]
    return np.asarray((ends[0] + ends[1]) / 2)


def _stretches(count: int) -> list[Integers]:
    """The first steps, and the rest in up to three parts."""
    rest = np.arange(min(_FIRST, count - _FEWEST), count)
    parts = np.array_split(rest, min(_STRETCHES, len(rest) // _FEWEST))
    return [np.arange(min(_FIRST, count)), *parts]


def _of_labels(a: Source, b: Source) -> Iterator[Effect]:
    """The class whose share of the training labels moved most."""
    counts = []
    for timeline, worker in (a, b):
        notes = [x for view in query.views_of(timeline, worker)[:1] for x in view.notes]
        trained = set(timeline.global_steps[timeline.in_mode(Mode.TRAIN)].tolist())
        found = (
            x.data["counts"] for x in notes if x.kind == names.CLASSES and x.global_step in trained
        )
        rows = itertools.zip_longest(*(map(sum, matrix) for matrix in found), fillvalue=0)
        counts.append(np.array([sum(each) for each in rows]))
    if len(counts[0]) == len(counts[1]) and counts[0].any() and counts[1].any():
        x, y = (each / each.sum() for each in counts)
        error = np.sqrt(x * (1 - x) / counts[0].sum() + y * (1 - y) / counts[1].sum())
        sizes = abs(x - y) / (_LABELS_MOVE + 3 * error)
        label, last = int(sizes.argmax()), min(x.position.trained for x, _ in (a, b)) - 1
        moved = float(x[label]), float(y[label]), float(sizes[label])
        info = TensorInfo("labels", Kind.LABEL)
        yield _effect(info, Mode.TRAIN, f"share of class {label}", [0, last], *moved)


def _effect(info: TensorInfo, mode: Mode, statistic: str, steps: Any, *values: float) -> Effect:
    span = mode.name, int(steps[0]), int(steps[-1])
    return Effect(info.name, info.kind.value, info.layer, statistic, *span, *values)
