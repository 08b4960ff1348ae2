"""Compares what a model is validated on with what it is trained on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.model.mode import Mode
from smhook.rules.builtin.examples import (
    Examples,
    bits_of,
    compare_scales,
    is_serial,
    recoded_column,
)
from smhook.rules.confusion import MOST_CLASSES
from smhook.rules.probe import FedProbe, on_host
from smhook.values import names
from smhook.values.samples import sample_examples
from smhook.values.statistics import Array

_MOST_CHECKSUMS, _MOST_BATCHES, _MOST_KEPT, _MOST_POOLS = 1 << 16, 48, 24, 8
#: So many batches of evaluation are judged for their scale, which takes longest.
_MOST_SCALED = 12
_MOST_TABLE_ROWS, _BLOCKS = 2048, 8


class Sheet(NamedTuple):
    """Some rows of a whole set, in their order."""

    features: Array
    labels: Array | None
    #: How many the set has.
    rows: int
    columns: Sequence[str]


class _Pool:
    """What one model has been fed."""

    def __init__(self) -> None:
        self.training: list[Examples] = []
        self.trained: set[int] = set()
        #: Examples that came again. Without any, augmentation or size would hide an overlap.
        self.recurred = 0
        #: Each batch of evaluation: the steps of training before it, its own step, its checksums.
        self.evaluated: list[tuple[int, int, list[int]]] = []
        #: What the script calls validation is kept apart from what else it evaluates.
        self.sets = {False: self.evaluated, True: []}
        self.scaled = 0
        self.bits: float | None = None
        #: Inputs and labels of training's first batches, and of the first validation's.
        self.labelled: dict[Mode, list[tuple[Array, Array]]] = {Mode.TRAIN: [], Mode.EVAL: []}

    def train(self, batch: Examples) -> None:
        self.recurred += len(self.trained.intersection(batch.checksums))
        if len(self.trained) < _MOST_CHECKSUMS:
            self.trained.update(batch.checksums)
        if self.scaled < _MOST_SCALED:
            is_full = len(self.training) >= _MOST_KEPT
            self.training = [*self.training[:: 2 if is_full else 1], batch]

    def evaluate(self, step: OpenStep, batch: Examples) -> dict[str, Any]:
        self.evaluated.append((step.global_step - step.mode_step, step.mode_step, batch.checksums))
        if not self.training:
            return {}
        if self.scaled >= _MOST_SCALED or not self.trained.isdisjoint(batch.checksums):
            return self.overlap(batch)
        self.scaled += 1
        return self.overlap(batch) | {"scale": compare_scales(self.training, batch)}

    def overlap(self, batch: Examples) -> dict[str, Any]:
        """Of all evaluation so far. `twins` are examples that came twice in one validation."""
        self.bits = self.bits or bits_of(self.training[:10])
        at, looked = Counter(x[0] for x in self.evaluated).most_common(1)[0]
        steps = [step for before, step, _ in self.evaluated if before == at]
        together = [x for before, _, sums in self.evaluated if before == at for x in sums]
        seen = {x for _, _, sums in self.evaluated for x in sums}
        return {
            "rows": len(seen),
            "shared": len(seen & self.trained),
            "trained": len(self.trained),
            "recurred": self.recurred,
            "clean_batches": sum(self.trained.isdisjoint(x[2]) for x in self.evaluated),
            "unbroken": looked if steps[-1] - steps[0] < looked else 0,
            "together": len(together),
            "twins": len(together) - len(set(together)),
            "bits": self.bits,
            "are_tokens": not any(batch.is_real),
            "is_serial": bool(len(batch) >= 8 and is_serial(batch.inputs[0]).mean() > 0.9),
        }


class ValidationProbe(FedProbe):
    """A model's inputs, in training and in evaluation."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: dict[object, _Pool] = {}
        #: The latest step's first batch and first labels, which may come in either order.
        self._batch: tuple[int, _Pool, Examples, str | None] | None = None
        self._labels: tuple[int, Array] | None = None

    def __call__(
        self,
        step: OpenStep,
        inputs: Sequence[Any],
        model: object = None,
        line: Callable[[], str | None] = lambda: None,
        *,
        may_learn: bool = True,
        exact: Mapping[str, int] | None = None,
        **known: Any,
    ) -> None:
        """Each input has a row for each example. Only the inputs of one `model` are compared.

        What may be `known` in evaluation: `examples`, the size of the training set; `batches`, the
        length of this set; and `is_declared`, if the script calls it validation. `exact` has the
        `trained` examples, this set's `rows` and those `shared`, where their indices tell.
        """
        if not inputs or step.mode not in (Mode.TRAIN, Mode.EVAL):
            return
        inputs, rows = inputs[:4], inputs[0].shape[0]
        key = (model, *(len(each.shape) for each in inputs))
        is_full = key not in self._pools and len(self._pools) >= _MOST_POOLS
        if is_full or not self.is_turn((key, step.mode)):
            return
        pool = self._pools.setdefault(key, _Pool())
        evaluated = pool.sets[bool(known.get("is_declared"))]
        if step.mode is Mode.EVAL and len(evaluated) >= _MOST_BATCHES:
            return
        place = line() if step.mode is Mode.EVAL else None

        def add(*samples: Array) -> None:
            batch = Examples(samples)
            if step.mode is Mode.TRAIN and may_learn:
                pool.train(batch)
            elif step.mode is Mode.EVAL:
                pool.evaluated = evaluated
                with np.errstate(all="ignore"):
                    facts = pool.evaluate(step, batch)
                if facts and exact:
                    facts |= {**exact, "is_exact": True}
                if facts:
                    step.note(names.VALIDATION, **facts, **known, line=place, batch_rows=rows)
            else:
                return
            self._batch = (step.global_step, pool, batch, place)
            self._pair(step)

        on_host(step, [sample_examples(each) for each in inputs], add)

    def labels(self, step: OpenStep, labels: Array) -> None:
        if self._labels is None or self._labels[0] != step.global_step:
            self._labels = (step.global_step, labels)
            self._pair(step)

    def _pair(self, step: OpenStep) -> None:
        if not (self._batch and self._labels and self._batch[0] == self._labels[0]):
            return
        (_, pool, batch, line), labels, self._batch = self._batch, self._labels[1], None
        pairs = pool.labelled[step.mode]
        is_again = step.mode is Mode.EVAL and pool.evaluated[0][0] != pool.evaluated[-1][0]
        if labels.size != len(batch) or len(pairs) >= _MOST_KEPT or (is_again and pairs):
            return
        before = sum(len(each) for _, each in pairs)
        pairs.append((np.hstack(batch.inputs), labels.reshape(-1)))
        if step.mode is Mode.EVAL and any(before < x <= before + len(batch) for x in (96, 256)):
            both = list(pool.labelled.values())
            if both[0] and len({x.shape[1] for each in both for x, _ in each}) == 1:
                training, held = ([*map(np.concatenate, zip(*x, strict=True))] for x in both)
                if codes := recoded_column(*training, *held):
                    step.note(names.VALIDATION_SETS, sets=[{"codes": codes}], line=line)

    def sheets(
        self,
        step: OpenStep,
        training: Sheet,
        held: dict[str, Sheet],
        classifies: bool,
        **facts: Any,
    ) -> None:
        """Whole sets that a fit was given, by name. The training set itself is not among them."""
        pool, sets = _Pool(), []
        stride = -(-len(training.features) // _MOST_TABLE_ROWS)
        some = training.features[::stride]
        pool.training = [Examples([x]) for x in np.array_split(some, _BLOCKS) if len(x)]
        pool.trained = set(Examples([training.features]).checksums)
        for name, sheet in held.items():
            if sheet.features.shape[1:] != some.shape[1:]:
                continue
            batch = Examples([sheet.features])
            pool.evaluated = [(0, 0, batch.checksums)]
            with np.errstate(all="ignore"):
                found = {"scale": compare_scales(pool.training, batch), **pool.overlap(batch)}
            if training.labels is not None and sheet.labels is not None:
                labels = (training.labels, sheet.labels)
                found["codes"] = recoded_column(
                    some, labels[0][::stride], sheet.features, labels[1]
                )
                classes = np.union1d(*labels)
                if len(classes) <= MOST_CLASSES and classifies:
                    counts = ((x[:, None] == classes).sum(axis=0).tolist() for x in labels)
                    found["classes"] = [classes.tolist(), *counts]
            for part in filter(None, (found["scale"], found.get("codes"))):
                part["column"] = training.columns[part["column"]]
            sets.append(found | {"name": name, "batch_rows": sheet.rows, "examples": training.rows})
        if sets:
            step.note(names.VALIDATION_SETS, sets=sets, **facts)
