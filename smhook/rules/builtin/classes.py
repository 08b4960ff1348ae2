"""A classifier's labels and mistakes."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.looks import FIRST_LOOKS, WATCHFUL
from smhook.capture.open_step import OpenStep
from smhook.model.mode import Mode
from smhook.rules.builtin.shapes import MISLED
from smhook.rules.confusion import MOST_CLASSES, confusion_matrix
from smhook.rules.context import is_training, noted, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Count, Pattern, Share
from smhook.rules.probe import FedProbe, on_host
from smhook.rules.rule import NetworkRule, Rule
from smhook.rules.table import is_chosen
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.samples import sample_rows
from smhook.values.statistics import Array
from smhook.values.step import Step

_FEWEST_SAMPLES = 100
_MOST_DOUBTS = 16  # a pair that stays mixed must not use up the looks of all rules
_NO_LABELS = "the labels may be a network's own choices, and not data"
#: Looks before a verdict inside the job: data may be sorted, and models learn. Where looks are
#: rare, half as many do for the first one, from the step given.
_IMBALANCE_SETTLED, _CONFUSION_SETTLED = (40, 1000), (80, 6400)


class ClassesProbe(FedProbe):
    """What a classification loss compared, an example a row. Anything else is passed over."""

    def __init__(self) -> None:
        super().__init__()
        self._classes: dict[Mode, tuple[int, Array]] = {}
        self.has_training = False

    def __call__(self, step: OpenStep, labels: Any, scores: Any) -> None:
        shapes = tuple(labels.shape), tuple(scores.shape)
        if any(not 1 <= len(x) <= 2 or max(x[1:], default=1) > MOST_CLASSES for x in shapes):
            return

        def count(labels: Array, scores: Array) -> None:
            matrix = confusion_matrix(labels, scores)
            if matrix is None:
                return
            self.has_training |= step.mode is Mode.TRAIN
            batches, total = self._classes.pop(step.mode, (0, matrix * 0))
            total = total + matrix if total.shape == matrix.shape else matrix
            if self.is_turn(step.mode):
                step.note(names.CLASSES, counts=total.tolist(), batches=batches + 1)
            else:
                self._classes[step.mode] = (batches + 1, total)

        on_host(step, [sample_rows(labels), sample_rows(scores)], count)


def _bounds(count: float, total: float, deviations: float = 2.3) -> tuple[float, float]:
    """Wilson's interval for a share."""
    if not total:
        return 0.0, 1.0
    z2 = deviations**2
    half = math.sqrt(z2 * (count * (total - count) / total + z2 / 4))
    return (count + z2 / 2 - half) / (total + z2), (count + z2 / 2 + half) / (total + z2)


def _first(step: Step, kind: Kind, collection: str | None, pattern: str | None) -> Array | None:
    for name in step.tensors:
        info = step.infos[name]
        is_wanted = is_chosen(info, [collection] if collection else [], pattern)
        if is_wanted if pattern or collection else info.kind is kind:
            return step.tensors[name]
    return None


class _Counts:
    """Confusion matrices of the latest steps."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, Array]] = deque(maxlen=64)
        self.last: Step | None = None
        self.looks = 0
        self._was_due = False

    def add(self, step: Step, matrix: Array) -> None:
        if self._recent and self._recent[-1][1].shape != matrix.shape:
            self._recent.clear()
        self._recent.append((step.global_step, matrix))
        self.last = place_of(step)
        self.looks += 1

    def is_due(self, step: Step, looks: int, latest_step: int) -> bool:
        is_late = not self._was_due and 2 * self.looks >= looks and step.mode_step >= latest_step
        is_due = is_late or self.looks % looks == 0
        self._was_due |= is_due
        return is_due

    def since(self, global_step: float) -> Array:
        empty = 0 * self._recent[-1][1]
        return sum((matrix for at, matrix in self._recent if at >= global_step), empty)

    def later_half(self) -> Array:
        """What a model got wrong early on says nothing about it."""
        return self.since(self._recent[-1][0] / 2)


def _noted_counts(step: Step) -> Array | None:
    return next((np.array(data["counts"]) for data in noted(step, names.CLASSES)), None)


@dataclass(kw_only=True, eq=False)
class SortedClasses(NetworkRule):
    """A batch holds one class, then the next ones do too, and later ones another."""

    needs = "`health` on 10 training steps of a classifier, with at least 8 examples in each"
    every_step = False
    explains = ("class_imbalance", "data_shift", *MISLED)

    def start(self) -> None:
        #: Each look's place, and the class of nine tenths of its batch if there is one.
        self._looks: deque[tuple[Step, int | None]] = deque(maxlen=32)

    def observe(self, step: Step) -> Finding | None:
        notes = noted(step, names.CLASSES) if is_training(step) else []
        # A critic gets each of its classes in a pass of its own.
        if len(notes) != 1 or (labels := np.sum(notes[0]["counts"], axis=1)).sum() < 8:
            return None
        is_pure = labels.max() >= 0.9 * labels.sum()
        self._looks.append((place_of(step), int(labels.argmax()) if is_pure else None))
        classes = [each for _, each in self._looks if each is not None]
        stays = sum(old == new for old, new in itertools.pairwise(classes))
        is_pure = len(classes) >= 0.75 * len(self._looks) and stays >= 0.7 * (len(classes) - 1)
        # While there is only one, it may be the commonest by far, or the first of several.
        self.has_data = len(self._looks) >= FIRST_LOOKS and not (is_pure and len(set(classes)) < 2)
        self.skip_reason = self.context.loss_moves
        if not (self.has_data and is_pure) or self.skip_reason:
            return None
        return self.finding(
            self._looks[0][0],
            f"The training data comes sorted by class. On {len(classes)} of {len(self._looks)} "
            "saved steps the batch held nearly only one: first "
            f"{', then '.join(map(str, list(dict.fromkeys(classes))[:3]))}. So the model forgets "
            "each class while it learns the next.",
            "Shuffle the whole training set in each epoch. A small shuffle buffer is not enough.",
        )


@dataclass(kw_only=True, eq=False)
class ClassImbalance(Rule):
    """Some classes are far rarer than others in the training labels."""

    threshold_imbalance: Count = 10
    threshold_misprediction: Share = 0.3
    samples: Count = 500
    argmax: bool = False
    labels_regex: Pattern | None = None
    predictions_regex: Pattern | None = None

    needs = "a classifier's labels: 100 or more, of at most 32 classes"
    every_step = False
    explains = ("confusion",)

    def start(self) -> None:
        self._counts = _Counts()
        self._has_predictions = True

    def observe(self, step: Step) -> Finding | None:
        matrix = self._matrix(step) if is_training(step) else None
        if matrix is None:
            return None
        self._counts.add(step, matrix)
        is_due = self._counts.is_due(step, *_IMBALANCE_SETTLED)
        return self.conclude() if is_due and self._counts.since(0).sum() >= self.samples else None

    def _matrix(self, step: Step) -> Array | None:
        if not self.labels_regex and (counts := _noted_counts(step)) is not None:
            return counts
        labels = _first(step, Kind.LABEL, None, self.labels_regex)
        if labels is None or not labels.size:
            return None
        scores = _first(step, Kind.PREDICTION, None, self.predictions_regex)
        if self.argmax and labels.ndim > 1 and labels.shape[-1] > 1:
            labels = labels.argmax(axis=-1)
        self._has_predictions = scores is not None
        if scores is None and labels.ndim == 1 and 0 <= labels.max() < MOST_CLASSES:
            scores = np.zeros((len(labels), MOST_CLASSES))
        return None if scores is None else confusion_matrix(labels, scores)

    def conclude(self) -> Finding | None:
        self.skip_reason = self.context.loss_moves and _NO_LABELS
        if self._counts.last is None or self.skip_reason:
            return None
        labels = self._counts.since(0).sum(axis=1)
        total = int(labels.sum())
        if total < min(self.samples, _FEWEST_SAMPLES):
            return None
        self.has_data = True
        common = int(labels.argmax())
        others = [k for k in range(len(labels)) if k != common]
        present = [k for k in others if labels[k]]
        # A head may have many more outputs than the data has classes.
        if present and (2 * len(present) <= len(others) or not self._has_predictions):
            others = present
        rare = min(others, key=lambda k: labels[k])
        most, least = int(labels[common]), int(labels[rare])
        ratio = 1 / _bounds(least, most + least, 1.5)[1] - 1
        if ratio <= self.threshold_imbalance:
            return None
        message = f"Of {total} training labels, class {common} has {most} and class {rare} {least}."
        row = self._counts.later_half()[rare]
        is_coping = False
        if self._has_predictions and row.sum():
            missed = 1 - row[rare] / row.sum()
            message += f" The model lately missed {missed:.0%} of class {rare}."
            is_coping = missed <= self.threshold_misprediction and row.sum() >= 5
        return self.finding(
            self._counts.last,
            message,
            "Weight the classes or resample them, and judge the model by each class's recall.",
            severity="info"
            if is_coping and most < 3 * self.threshold_imbalance * least
            else "warning",
        )


@dataclass(kw_only=True, eq=False)
class Confusion(Rule):
    """A model that tells most classes apart takes one for another."""

    category_no: Count | None = None
    labels: Pattern | None = None
    predictions: Pattern | None = None
    labels_collection: str | None = None
    predictions_collection: str | None = None
    min_diag: Share | None = None
    max_off_diag: Share | None = None

    needs = "a classifier's labels and predictions: 100 or more in the later half of the run"
    every_step = False

    def start(self) -> None:
        self._counts = {Mode.TRAIN: _Counts(), Mode.EVAL: _Counts()}
        self._doubts = 0

    def observe(self, step: Step) -> Iterator[Finding]:
        labels = _first(step, Kind.LABEL, self.labels_collection, self.labels)
        scores = _first(step, Kind.PREDICTION, self.predictions_collection, self.predictions)
        if labels is None or scores is None:
            matrix = _noted_counts(step)
        else:
            matrix = confusion_matrix(labels, scores, self.category_no or MOST_CLASSES)
        if matrix is not None:
            counts = self._counts[Mode.TRAIN if is_training(step) else Mode.EVAL]
            counts.add(step, matrix)
            if counts.is_due(step, *_CONFUSION_SETTLED):
                yield from self._judge(counts)
            elif self._is_in_doubt(counts):
                self._doubts += 1
                self.context.look_again(step, WATCHFUL)

    def _is_in_doubt(self, counts: _Counts) -> bool:
        may_ask = counts.looks > FIRST_LOOKS and self._doubts < _MOST_DOUBTS
        return may_ask and _has_a_mixed_pair(counts.later_half())

    def conclude(self) -> Iterator[Finding]:
        trained = self._counts[Mode.TRAIN].last
        for counts in self._counts.values():
            if counts.last and 2 * counts.last.global_step >= (
                trained.global_step if trained else 0
            ):
                yield from self._judge(counts)

    def _judge(self, counts: _Counts) -> Iterator[Finding]:
        matrix = counts.later_half()
        if self.context.loss_moves:
            self.skip_reason = _NO_LABELS
            return
        if counts.last is None or matrix.sum() < _FEWEST_SAMPLES:
            return
        totals = matrix.sum(axis=1)
        is_literal = self.min_diag is not None or self.max_off_diag is not None
        classes = np.flatnonzero(totals).tolist()
        pairs = itertools.combinations(classes, 2)
        self.has_data |= is_literal or any(_knows_the_rest(matrix, *pair) for pair in pairs)
        if self.has_data:
            self.skip_reason = None
        elif len(classes) < 3:
            self.skip_reason = "with under three classes, no pair can stand out"
        else:
            self.skip_reason = "the model does not tell most classes apart yet"
        for actual in sorted(classes, key=lambda k: matrix[k, k] / totals[k]):
            row, total = matrix[actual], totals[actual]
            mistaken = int(np.where(np.arange(len(row)) == actual, -1, row).argmax())
            if self._is_confused(matrix, actual, mistaken):
                yield self.finding(
                    counts.last,
                    f"Of {total} examples of class {actual}, {row[actual]} were predicted as such "
                    f"and {row[mistaken]} as class {mistaken}.",
                    "Check the labels of both classes, and that training and evaluation number "
                    "the classes alike.",
                )

    def _is_confused(self, matrix: Array, actual: int, mistaken: int) -> bool:
        totals = matrix.sum(axis=1)
        right, wrong, total = matrix[actual, actual], matrix[actual, mistaken], totals[actual]
        if self.min_diag is not None or self.max_off_diag is not None:
            limit = 1.0 if self.max_off_diag is None else self.max_off_diag
            return bool(right < (self.min_diag or 0) * total or wrong > limit * total)
        others = [k for k in np.flatnonzero(totals) if k not in (actual, mistaken)]
        if not _knows_the_rest(matrix, actual, mistaken):
            return False
        is_common = total > 0.5 * np.median(totals[others])
        is_mixed_up = _bounds(right, total)[1] < 0.65 and _bounds(wrong, total)[0] > 0.3
        either_way = (wrong + matrix[mistaken, actual], total + totals[mistaken])
        is_mixed_up |= wrong > 0.25 * total and _bounds(*either_way)[0] > 0.25
        return bool(is_common and is_mixed_up)


def _has_a_mixed_pair(matrix: Array) -> bool:
    """The first sign, on too few examples to be sure: two classes swap, and the rest are known."""
    totals = matrix.sum(axis=1)
    swapped = np.triu(matrix + matrix.T, 1)
    is_mixed = (swapped >= 4) & (swapped > 0.25 * np.add.outer(totals, totals))
    return any(_knows_the_rest(matrix, *pair) for pair in np.argwhere(is_mixed).tolist())


def _knows_the_rest(matrix: Array, *pair: int) -> bool:
    others = [k for k in range(len(matrix)) if k not in pair]
    return bool(matrix[others, others].sum() > 0.85 * matrix[others].sum())
