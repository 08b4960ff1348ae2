"""Whether a model that predicts the next token can see it.

Nothing else says that a model is meant to be causal. So an encoder may read in both directions.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from smhook.adapter.audit.rerun import LEAK, Cut, Point, Rerun, Source, Verdict, summed_to
from smhook.values.statistics import Array

#: Of the labels. A row's last may be an end mark, where the input has padding.
_MOSTLY = 0.7
_FEWEST_LABELS = 8


@dataclass(frozen=True)
class NextToken:
    """A label that is the source's next value."""

    #: The axis of time, and the label's index on all axes.
    axis: int
    at: tuple[int, ...]

    @property
    def row_axis(self) -> int:
        return 0 if self.axis else 1


def next_token(source: Source, targets: list[Array]) -> NextToken | None:
    """One early in its row, where a small leak is a large share. None if labels are no such."""
    values = _as_tokens(source.values)
    for axis in reversed(range(min(values.ndim, 3))):
        tokens = np.moveaxis(values, axis, 0)
        now, later = tokens[:-1], tokens[1:]
        for labels in (x for each in targets for x in _laid_over(values, axis, _as_tokens(each))):
            labels = np.moveaxis(labels, axis, 0)[: len(now)]
            counts = np.broadcast_to((labels >= 0) | (labels.dtype.kind == "f"), now.shape)
            is_next, moves = counts & (labels == later), now != later
            if labels.shape != now.shape:  # one of several features is predicted
                counts = counts & (np.arange(now.shape[-1]) == summed_to(is_next, -1).argmax())
            # Not in padding: a row that is masked whole attends to everything.
            found = np.argwhere((is_next & counts & moves)[1:] & moves[:-1])
            is_rule = all((is_next & x).sum() > _MOSTLY * x.sum() for x in (counts, counts & moves))
            if is_rule and len(found) >= _FEWEST_LABELS:
                time, *rest = map(int, found[0])
                return NextToken(axis, (*rest[:axis], time + 1, *rest[axis:]))
    return None


def judge_future(rerun: Rerun, labels: Mapping[Source, NextToken]) -> Verdict:
    """An encoder may be given the decoder's tokens, so one causal source is enough."""
    verdicts = [_judge(rerun, source, label) for source, label in labels.items()]
    judged = [each for each in verdicts[::-1] if "share" in each]
    unfit = {"reason": "the loss's targets were not seen to be the input's next tokens"}
    return min(judged, key=lambda x: x["share"] > 0) if judged else [*verdicts, unfit][0]


def _judge(rerun: Rerun, source: Source, label: NextToken) -> Verdict:
    length, time, has_rows = source.shape[label.axis], label.at[label.axis], len(label.at) > 1
    rows = source.shape[label.row_axis] if has_rows else 1
    shape = rerun.output.shape
    # Beside its classes or features, if it has any. It may leave out the last position.
    lengths = {math.prod(shape) / (size * rows) for size in (*shape, 1, math.prod(shape[2:]))}
    cut = Cut((length,) if length in lengths else (length, length - 1), time, rows)

    def later_share(gradient: Array) -> float:
        axes = (label.axis, label.row_axis)
        row = summed_to(gradient, *axes)[:, label.at[axes[1]]] if has_rows else gradient
        return float(row[time + 1 :].sum() / row.sum()) if row.any() else math.nan

    def leak(point: Point) -> float:
        return rerun.leak(point, cut, source, later_share)

    if lengths.isdisjoint(cut.sizes) or math.isnan(share := leak(rerun.output)):
        return {"reason": "the model's output has no position for each of the input's"}
    if share <= LEAK:
        return {"share": 0}
    origin = rerun.origin(leak)
    # As a VAE's code is: one vector for a whole row.
    is_summed_up = any(
        (x.is_learnt or x is origin) and len(x.shape) == 2 and x.shape[0] == rows
        for x in (*rerun.behind(origin), origin)
    )
    return {"share": share, "position": time, "is_summed_up": is_summed_up, **origin.blamed()}


def _laid_over(values: Array, axis: int, target: Array) -> Iterator[Array]:
    """The target in each shape that gives a label to every position, or to all but the last."""
    for length in (values.shape[axis], values.shape[axis] - 1):
        whole = (*values.shape[:axis], length, *values.shape[axis + 1 :])
        for shape in {whole, (*whole[:-1], 1) if axis < 2 < len(whole) else whole}:
            if length > 2 and target.size == math.prod(shape):
                yield target.reshape(shape)
                if len(shape) == 2:
                    yield target.reshape(shape[::-1]).T


def _as_tokens(values: Array) -> Array:
    is_one_hot = values.ndim == 3 and values.shape[-1] > 1 and (values.max(-1) == 1).all()
    return values.argmax(-1) if is_one_hot and (values.sum(-1) == 1).all() else values
