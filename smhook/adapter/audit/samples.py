"""Whether one sample's output depends on the others in its batch.

Rows that mix are a fault only if they are samples, and not a graph's nodes or a sequence's steps.
"""

import functools
import math
from collections.abc import Mapping, Sequence

from smhook.adapter.audit.future import NextToken
from smhook.adapter.audit.rerun import LEAK, Cut, Point, Rerun, Shape, Source, Verdict, summed_to
from smhook.values.statistics import Array


def judge_samples(
    rerun: Rerun, sources: Sequence[Source], labels: Mapping[Source, NextToken]
) -> Verdict:
    verdicts = []
    for source in sources:
        if verdict := _judge(rerun, source, labels.get(source)):
            verdicts.append(verdict)
            if verdict.get("share"):
                break
    unfit = {"reason": "the model's output has no row for each of several samples"}
    return max(verdicts, key=lambda x: (x.get("share", 0), "reason" in x), default=unfit)


def _judge(rerun: Rerun, source: Source, label: NextToken | None) -> Verdict | None:
    shape = source.shape
    axes = [x for x in range(min(max(len(shape) - 1, 1), 2)) if not label or x != label.axis]
    known = [x for x in axes if label or shape[x] in rerun.batch_sizes]
    axes = (known[:1] if rerun.is_batch_first else known) or axes
    if shape[0] == 1 or not axes:
        return None
    # The output's last axis has classes, which may be as many as the samples.
    leading = max(len(rerun.output.shape) - 1, 1)
    shares = {x: _leak(rerun, source, x, rerun.output, leading) for x in axes if shape[x] > 1}
    mixed = [axis for axis, share in shares.items() if share > LEAK]
    apart = [axis for axis, share in shares.items() if share <= LEAK]
    if not mixed or 0 in apart:
        return {"share": 0} if apart else None
    if apart:
        return {"reason": "the model mixes its input's first axis, which may be that of time"}
    axis, rows = mixed[0], shape[mixed[0]]
    leak = functools.partial(_leak, rerun, source, axis)
    origin = rerun.origin(leak)
    before = next((x.shape for x in rerun.behind(origin)[::-1] if leak(x) <= LEAK), shape)
    # A layer that is given steps beside rows, and runs across the rows all the same.
    has_steps = len(before) > 2 and min(before[:2]) > 1 and rows in before[:2]
    purpose = _purpose(rerun, source, origin, before, rows)
    if not (purpose or known or (has_steps and not rerun.batch_sizes)):
        purpose = "and they may be the parts of one sample, such as a sequence's steps"
    if purpose:
        return {"reason": f"{origin.layer} mixes the input's rows, {purpose}"}
    return {"share": shares[axis], "rows": rows, **origin.blamed()}


def _leak(rerun: Rerun, source: Source, axis: int, point: Point, axes: int = 8) -> float:
    def share_of_others(gradient: Array) -> float:
        """Beside the largest, since a model may sort its batch."""
        rows = summed_to(gradient, axis)
        return float(1 - rows.max() / rows.sum())

    size, beside = source.shape[axis], math.prod(source.shape[1 - axis : 2 - axis])
    return rerun.leak(point, Cut((size,), size // 2, beside), source, share_of_others, axes)


def _purpose(rerun: Rerun, source: Source, origin: Point, before: Shape, rows: int) -> str | None:
    """What it is for, if mixing is meant. `before` is the last shape in which rows were apart."""
    square, output = (rows, rows), rerun.output
    has_adjacency = source.shape[:2] != square and any(x[:2] == square for x in rerun.input_shapes)
    if has_adjacency or origin.layer in rerun.routers:
        return "by an index or a fixed matrix, as in a graph"
    path = [*rerun.behind(output), output]
    is_last = not any(each.is_learnt for each in path[path.index(origin) :])
    if (is_last and output.shape != before) or (origin is output and output.shape == square):
        return "to compare them, as for a contrastive loss"
    if len(before) > 1 and origin.shape == (before[0], before[1] + 1, *before[2:]):
        return "to add a statistic of the batch, as in a GAN's critic"
    return None
