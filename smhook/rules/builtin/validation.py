"""Validation that overlaps the training data, or differs from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.looks import FIRST_LOOKS
from smhook.model.mode import Mode
from smhook.rules.context import is_training, noted, place_of
from smhook.rules.finding import Finding, Severity
from smhook.rules.rule import Rule
from smhook.values import names
from smhook.values.statistics import Array
from smhook.values.step import Step

Facts = Mapping[str, Any]

_FEWEST_SHARED, _COLUMN_ROWS = 8, 32
#: Below the first, examples meet by chance. Below the second, they may.
_FEW_BITS, _MANY_BITS = 32, 64
#: How many times larger or smaller most columns must be; those of a time series; a single one.
_RATIO, _SERIAL_RATIO, _COLUMN_RATIO = 3.5, 30, 20
_ONE_PIPELINE = (
    "Give validation the preprocessing of training, with the statistics of the training set. "
    "Leave out only the augmentation."
)


def _where(facts: Facts) -> str:
    name = f" {facts['name']!r}" if facts.get("name") else ""
    return name + (f" at {facts['line']}" if facts.get("line") else "")


def _sets_in(step: Step) -> list[Facts]:
    notes = noted(step, names.VALIDATION_SETS)
    return [each | {"line": note.get("line")} for note in notes for each in note["sets"]]


@dataclass(kw_only=True, eq=False)
class ValidationLeak(Rule):
    """The model is validated on examples that it is trained on."""

    needs = "validation inputs, and training inputs that come again unchanged"
    every_step = False

    def start(self) -> None:
        self._facts: Facts | None = None
        self._first: Step | None = None
        self._last: Step | None = None
        self._has_loss = self._has_sets = False
        #: The lengths of the loaders that it has evaluated on; None where there was no loader.
        self._lengths: set[int | None] = set()

    def observe(self, step: Step) -> Finding | None:
        if sets := [each for each in _sets_in(step) if "shared" in each]:
            self._has_sets = True
            return self._judge_sets(step, sets)
        if step.mode is not Mode.EVAL or self._has_sets:
            return None
        for facts in noted(step, names.VALIDATION):
            if facts.get("is_declared") or not (self._facts or {}).get("is_declared"):
                self._facts, self._last = facts, place_of(step)
                self._first = self._first or self._last
                self._has_loss |= self.context.validation_loss is not None
                self._lengths.add(facts.get("batches"))
            is_unsized = not (facts.get("is_declared") or facts.get("batches"))
            if is_unsized and facts["shared"] >= _FEWEST_SHARED and not facts["clean_batches"]:
                self.context.look_again(step, 1)  # a true validation may follow this set
        length = self.context.longest_validation
        return self._judge(length) if length else None

    def conclude(self) -> Finding | None:
        length, last = self.context.longest_validation, self._last
        if last is None or self._has_sets:
            return None
        # Later batches with no loss would have left no trace.
        has_seen_the_end = self._has_loss or last.mode_step < FIRST_LOOKS - 1
        return self._judge(length or (self.context.steps_since_training * has_seen_the_end))

    def _judge(self, length: int) -> Finding | None:
        """`length` is the number of batches in a validation, or 0 if that is not known."""
        facts, step = self._facts, self._first
        if facts is None or step is None:
            return None
        self.skip_reason = self.context.loss_moves
        if self.skip_reason or not self._overlaps(facts, facts["recurred"] >= _FEWEST_SHARED):
            return None
        is_one_loader = len(self._lengths) == 1 and 0 < length <= (facts.get("batches") or 0)
        is_one_set = facts.get("is_declared") or is_one_loader
        if not (is_one_set or (0 < length <= facts["unbroken"] and not facts["clean_batches"])):
            self.skip_reason = "it evaluates on training examples, but perhaps beside another set"
            return None
        size = max(length * facts["batch_rows"], facts["together"])
        if not (self._has_loss or size > self.context.batch_rows):
            self.skip_reason = "it evaluates one batch and no loss, which may be for a picture"
            return None
        if not (self._has_loss or is_one_set or facts["rows"] < 2 * size):
            self.skip_reason = "it evaluates ever new examples and no loss, perhaps to label them"
            return None
        is_all_seen = facts["unbroken"] >= length > 0 and facts["together"] > 0.8 * size
        changes = is_all_seen and facts.get("is_declared") and facts["rows"] > size + 8
        return self._report(step, facts, size, bool(changes))

    def _judge_sets(self, step: Step, sets: Sequence[Facts]) -> Finding | None:
        """A part of the training set may be watched on purpose, beside a true validation set."""
        others = [x for x in sets if x["batch_rows"] != x["examples"] or not x["shared"]]
        if others and all(self._overlaps(each, True) for each in others):
            return self._report(step, others[-1], others[-1]["batch_rows"])
        return None

    def _overlaps(self, facts: Facts, could_show: bool) -> bool:
        if facts.get("is_exact"):
            self.has_data = True
            return bool(facts["shared"] >= max(_FEWEST_SHARED, 0.02 * facts["rows"]))
        shared, twins, together = facts["shared"], facts["twins"], facts["together"]
        is_small = facts["bits"] < _FEW_BITS or twins > 0.7 * together
        # Where examples repeat within a validation, they also meet those of training.
        by_chance = (twins + 2) * facts["trained"] * facts["rows"] / together**2
        may_be_chance = facts["are_tokens"] or facts["bits"] < _MANY_BITS
        is_some = shared >= max(_FEWEST_SHARED, 0.05 * facts["rows"] * _coverage(facts))
        if is_small or (is_some and may_be_chance and shared < 3 * by_chance):
            self.skip_reason = "there are so few possible inputs that examples meet by chance"
        elif is_some and facts["is_serial"]:
            self.skip_reason = "the inputs are a series, which may repeat itself"
        else:
            self.has_data |= could_show
            return bool(is_some)
        return False

    def _report(self, step: Step, facts: Facts, size: int, changes: bool = False) -> Finding:
        rows, shared, trained = facts["rows"], facts["shared"], facts["trained"]
        examples = facts.get("examples") or trained * rows / shared
        how = "" if facts.get("is_exact") else " that were sampled"
        message = (
            f"Of {rows} validation examples{_where(facts)}, {shared} are among the {trained} "
            f"training examples{how}."
        )
        advice = "Split the data once, before shuffling or oversampling it. Remove duplicates."
        severity: Severity = "warning"
        if changes:
            message += " The validation examples change between epochs."
            advice += self.context.worded(
                "", tensorflow=" Before take and skip, shuffle with reshuffle_each_iteration=False."
            )
        elif min(size / examples, shared * examples / (rows * trained)) > 0.6:
            severity = "info"
            advice = f"If it is meant to evaluate the training set, nothing is wrong. {advice}"
        return self.finding(step, message, advice, severity=severity)


def _coverage(facts: Facts) -> float:
    """The share of the training set that was sampled; a guess if its size is not known."""
    return min(facts["trained"] / facts["examples"], 1) if facts.get("examples") else 0.4


@dataclass(kw_only=True, eq=False)
class DataShift(Rule):
    """Validation differs from training in scale, in its classes or in its category codes."""

    needs = "real-valued inputs or class labels, in training and in validation"
    every_step = False
    explains = ("overfit", "overtraining", "confusion", "class_imbalance")

    def start(self) -> None:
        #: The latest validation's first look, and what its batches showed.
        self._began: Step | None = None
        self._batches: list[Facts] = []
        self._counts: list[Array] = []
        self._trained: Array = np.zeros(0)
        self._looks = self._mixed_looks = 0
        self._is_mixed = False

    def observe(self, step: Step) -> Finding | None:
        finding, began = None, self._began
        if began and step.global_step - step.mode_step != began.global_step - began.mode_step:
            finding = self.conclude()
        for facts in _sets_in(step):
            self.has_data = True
            found = _other_scale(facts) or _other_codes(facts)
            if not found and "classes" in facts:
                classes, trained, held = map(np.array, facts["classes"])
                found = _other_classes(facts, classes, trained, held, is_whole=True)
            finding = finding or (self.finding(step, *found) if found else None)
        counts = [np.array(each["counts"]) for each in noted(step, names.CLASSES)]
        if step.mode is Mode.EVAL:
            self._began = self._began or place_of(step)
            self._batches += [x for x in noted(step, names.VALIDATION) if x.get("scale")]
            self._counts += [x for x in counts if len(x) == len(self._trained)]
        for labels in (x.sum(axis=1) for x in counts if is_training(step)):
            self._trained = labels + (self._trained if len(labels) == len(self._trained) else 0)
            self._looks += 1
            self._mixed_looks += int(np.count_nonzero(labels) > 1)
        return finding

    def conclude(self) -> Finding | None:
        """Every batch of a validation must differ: one set among several may do so on purpose."""
        began, batches, counts = self._began, self._batches, self._counts
        self._began, self._batches, self._counts = None, [], []
        self.skip_reason = self.context.loss_moves
        if began is None or self.skip_reason:
            return None
        found = None
        if len(batches) >= 8 or sum(each["batch_rows"] for each in batches) >= 16:
            self.has_data = True
            enough = min(_COLUMN_ROWS, max(each["batch_rows"] for each in batches))
            verdicts = [_other_scale(each) for each in batches if each["batch_rows"] >= enough]
            # Looks may see only the first sets of a later validation.
            self._is_mixed |= any(verdicts) and not all(verdicts)
            found = None if self._is_mixed else verdicts[0]
        # Where training's labels come sorted, the looks may have missed a class.
        if counts and not found and self._mixed_looks > 0.7 * self._looks:
            facts, matrix = batches[0] if batches else {}, np.sum(counts, axis=0)
            length = max(self.context.longest_validation, self.context.steps_since_training)
            classes = np.arange(len(matrix)), self._trained, matrix.sum(axis=1)
            found = _other_classes(facts, *classes, is_whole=len(counts) >= length)
            if not found and self.context.beats_guessing:
                found = _other_numbering(facts, matrix)
        return self.finding(began, *found) if found else None


def _other_scale(facts: Facts) -> tuple[str, str] | None:
    if not (scale := facts.get("scale")):
        return None
    old, new, is_serial = scale["training"], scale["validation"], scale["is_serial"]
    is_centred_once = not is_serial and (_is_centred(old, new) or _is_centred(new, old))
    if is_centred_once or scale["ratio"] > (_SERIAL_RATIO if is_serial else _RATIO):
        return (
            f"The validation inputs{_where(facts)} have a mean of {new['mean']:.3g} and a "
            f"deviation of {new['std']:.3g}. Those of training have {old['mean']:.3g} and "
            f"{old['std']:.3g}."
        ), _ONE_PIPELINE
    # Within one batch of a set, a column may stand out by the set's order.
    if "name" in facts or facts["batch_rows"] >= _COLUMN_ROWS:
        ratio = scale["column_ratio"]
        if abs(math.log(ratio)) > math.log(_COLUMN_RATIO):
            change = f"{ratio:.0f} times larger" if ratio > 1 else f"{1 / ratio:.0f} times smaller"
            return (
                f"Column {scale['column']} of the validation inputs{_where(facts)} is at least "
                f"{change} than in training."
            ), f"Check its unit, and the order of the columns. {_ONE_PIPELINE}"
    return None


def _is_centred(centred: Facts, plain: Facts) -> bool:
    """Whether a mean was subtracted from the one, while the other begins at 0 as pixels do.

    Noise makes values negative too, but keeps their mean.
    """
    is_lower = centred["mean"] < min(plain["mean"] - 0.3 * plain["std"], plain["mean"] / 2)
    return bool(0 <= plain["min"] < 0.02 * plain["max"] and centred["negative"] > 0.2 and is_lower)


def _other_codes(facts: Facts) -> tuple[str, str] | None:
    if not (codes := facts.get("codes")):
        return None
    return (
        f"The codes in column {codes['column']} mean something else in validation{_where(facts)}. "
        f"They explain {codes['share']:.0%} of the label in training, but their effects in the two "
        f"sets have a correlation of {codes['agreement']:.2f}."
    ), "Fit the encoder on the training set, and apply that same one to validation."


def _other_classes(
    facts: Facts, classes: Array, trained: Array, held: Array, is_whole: bool
) -> tuple[str, str] | None:
    """`is_whole` if the counts are from all of the validation, which may be sorted."""
    if trained.sum() < 100 or held.sum() < 30:
        return None
    # Where some classes are rare, others may be so rare as to have been missed.
    is_new = (trained == 0) & (trained[trained > 0].min() >= 8)
    is_lost = (held == 0) & is_whole
    if held[is_new].sum() > 0.1 * held.sum():
        odd, among, beside = is_new, held, ("validation", "training")
    elif trained[is_lost].sum() > 0.4 * trained.sum():
        odd, among, beside = is_lost, trained, ("training", "validation")
    else:
        return None
    listed = ", ".join(f"{x:g}" for x in classes[odd & (among > 0)])
    return (
        f"Validation{_where(facts)} has other classes than training. Labels {listed} are "
        f"{among[odd].sum() / among.sum():.0%} of those seen in {beside[0]}, and never came in "
        f"{beside[1]}."
    ), "Shuffle or stratify the data before splitting it. Number the classes alike in both sets."


def _other_numbering(facts: Facts, matrix: Array) -> tuple[str, str] | None:
    """The model tells the validation's classes apart, but gives most of them another's number."""
    totals, taken = matrix.sum(axis=1), matrix.argmax(axis=1)
    is_sure = (matrix.max(axis=1) > 0.7 * totals) & (totals >= 5)
    is_alone = np.bincount(taken[is_sure], minlength=len(matrix))[taken] == 1
    is_moved = is_sure & is_alone & (taken != np.arange(len(matrix)))
    if is_moved.sum() < 2 or totals[is_moved].sum() < max(0.5 * matrix.sum(), 30):
        return None
    pairs = ", ".join(f"{k} for {taken[k]}" for k in np.flatnonzero(is_moved)[:4])
    return (
        f"Validation{_where(facts)} numbers its classes otherwise than training. The model takes "
        f"{pairs}, each over 70% of the time."
    ), "Make the mapping from names to numbers once, and use it for both sets."
