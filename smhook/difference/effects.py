"""How far two runs lie apart over all their steps, beside how far two seeds would."""

import itertools
import warnings
from collections.abc import Iterator, Sequence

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
_SEEDS_MOVE = {Kind.WEIGHT: 1.25, Kind.BATCH: 1.1, Kind.LOSS: 1.2, Kind.GRADIENT: 2.5}
_OTHERS_MOVE, _RATE_MOVES = 2.0, 1.01
#: And a mean, as a share of the root mean square; a share of zeros, of dead units or of labels.
_MEAN_MOVES, _SHARE_MOVES, _LABELS_MOVE = 0.5, 0.25, 0.05
_TINY = 1e-30
_NOT_OF_THE_MODEL = (Kind.TIMING, Kind.PROBE, Kind.TABLE)
_OF_THE_MODEL = (names.DEAD, names.SATURATED, names.LABEL_SIZE)


def effects(
    a: Source, b: Source, infos: Sequence[TensorInfo], modes: Sequence[Mode]
) -> list[Effect]:
    """Each tensor's largest effect, the largest first. One seen on too few steps has none."""
    infos = [
        x for x in infos if x.kind not in _NOT_OF_THE_MODEL or x.name.startswith(_OF_THE_MODEL)
    ]
    found = (
        list(_of_labels(a, b)) if any(x.name == names.LABELS for x in a[0].infos.values()) else []
    )
    for mode, kind in itertools.product(modes, dict.fromkeys(info.kind for info in infos)):
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # of stretches in which a tensor has no value
            found += _of_kind(a, b, [x for x in infos if x.kind is kind], mode)
    largest: dict[str, Effect] = {}
    for effect in sorted(found, key=lambda each: -each.size):
        largest.setdefault(effect.tensor, effect)
    return list(largest.values())


def _of_kind(a: Source, b: Source, infos: list[TensorInfo], mode: Mode) -> Iterator[Effect]:
    kind, tensors = infos[0].kind, [info.name for info in infos]
    is_number = kind in NUMBER_KINDS
    saved = [query.steps_with(x, set(tensors), worker) & x.in_mode(mode) for x, worker in (a, b)]
    numbers = [x.numbers(mode)[mask] for (x, _), mask in zip((a, b), saved, strict=True)]
    steps = tables.some_of(np.intersect1d(*numbers), _MOST_NUMBERS if is_number else _MOST_LOOKS)
    if len(steps) < _FEWEST:
        return
    columns = ("mean",) if is_number else _COLUMNS
    read = [_read(side, tensors, columns, mode, steps) for side in (a, b)]
    known = read[0][1] & read[1][1]
    is_bad = [
        (both & ~np.isfinite(values))[..., 0]
        for (values, _), both in zip(read, [known] * 2, strict=True)
    ]
    for slot in np.flatnonzero(is_bad[0].any(axis=0) != is_bad[1].any(axis=0)).tolist():
        at = int((is_bad[0] | is_bad[1])[:, slot].argmax())
        shown = (float(values[at, slot, 0]) for values, _ in read)
        span = (int(steps[at]), int(steps[-1]))
        yield _effect(infos[slot], mode, "value" if is_number else "l2", span, *shown, np.inf)
    sides = [np.where(known & np.isfinite(values), values, np.nan) for values, _ in read]
    measures = [
        dict(_measures(infos, dict(zip(columns, x.transpose(2, 0, 1), strict=True)))) for x in sides
    ]
    for statistic, (shown, scaled, allowed) in measures[0].items():
        shown_b, scaled_b, _ = measures[1][statistic]
        for rows in _stretches(len(steps)):
            (low, middle, high), (low_b, middle_b, high_b) = (
                _quartiles(x[rows]) for x in (scaled, scaled_b)
            )
            counts = np.isfinite(scaled[rows] + scaled_b[rows]).sum(axis=0)
            unrest = (high - low + high_b - low_b) / 2
            unrest[[name.startswith(names.LEARNING_RATE) for name in tensors]] = 0
            sizes = np.where(counts >= _FEWEST, abs(middle - middle_b) / (allowed + unrest), np.nan)
            medians = [_quartiles(x[rows])[1].tolist() for x in (shown, shown_b)]
            span = (int(steps[rows][0]), int(steps[rows][-1]))
            for info, x, y, size in zip(infos, *medians, sizes.tolist(), strict=True):
                if size >= 0:
                    yield _effect(info, mode, statistic, span, x, y, size)


def _read(
    side: Source, tensors: list[str], columns: Sequence[str], mode: Mode, steps: Integers
) -> tuple[Floats, Floats]:
    timeline, worker = side
    places = np.array([timeline.place_of(step, mode) for step in steps.tolist()])
    ascending, order = np.unique(places, return_inverse=True)
    values, known = tables.read(timeline, tensors, columns, ascending, worker)
    return values[order], known[order]


def _measures(
    infos: Sequence[TensorInfo], known: dict[str, Floats]
) -> Iterator[tuple[str, tuple[Floats, Floats, Floats]]]:
    """By statistic: its values, those on a scale where differences compare, and seeds' share."""
    kind = infos[0].kind
    factors = [
        _RATE_MOVES
        if x.name.startswith(names.LEARNING_RATE)
        else _SEEDS_MOVE.get(kind, _OTHERS_MOVE)
        for x in infos
    ]
    if "l2" not in known:
        values = known["mean"]
        is_share = np.array([x.name.startswith((names.DEAD, names.SATURATED)) for x in infos])
        # A number that changes sign is judged by its own unrest.
        is_signed = (values < 0).any(axis=0)
        logs = np.where(is_signed, np.arcsinh(values), np.log(np.maximum(values, _TINY)))
        allowed = np.where(is_share, _SHARE_MOVES, np.log(factors))
        yield "value", (values, np.where(is_share, values, logs), allowed)
        return
    size = known["size"]
    chance = 2 / np.sqrt(np.nanmax(size, axis=0))  # few elements are a small sample
    for column in ("l2", "std"):
        logs = np.log(np.maximum(known[column], _TINY))
        yield column, (known[column], logs, np.log(factors) + chance)
    centre = known["mean"] * np.sqrt(size) / np.maximum(known["l2"], _TINY)
    yield "mean", (known["mean"], centre, _MEAN_MOVES + 2 * chance)
    zeros = known["zeros"] / size
    yield "share of zeros", (zeros, zeros, _SHARE_MOVES + chance)


def _quartiles(values: Floats) -> Floats:
    """Along the first axis, of those that are not NaN. `np.nanquantile` loops over the rest."""
    ordered, last = np.sort(values, axis=0), np.isfinite(values).sum(axis=0).clip(min=1) - 1
    at = np.outer([0.25, 0.5, 0.75], last)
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
        yield _effect(info, Mode.TRAIN, f"share of class {label}", (0, last), *moved)


def _effect(
    info: TensorInfo, mode: Mode, statistic: str, span: tuple[int, int], *values: float
) -> Effect:
    return Effect(info.name, info.kind.value, info.layer, statistic, mode.name, *span, *values)
