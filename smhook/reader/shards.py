"""Whole tensors and global statistics from the workers' shards."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from smhook.exceptions import DamagedData
from smhook.reader.steps import LazyTensors, without
from smhook.values import statistics
from smhook.values.info import Shard, Spec
from smhook.values.statistics import Array
from smhook.values.step import Block, Step

_Parts = list[tuple[Shard, Step]]


def assemble(steps: Sequence[Step]) -> Step:
    """The first worker's step with each shard replaced by the whole.

    A tensor that some shard is missing from is left out: a part is never shown as the whole.
    """
    lead = steps[0]
    sharded = {name for name in lead.specs if lead.infos[name].shard}
    if not sharded:
        return lead
    whole = without(lead, sharded)
    tensors = cast(LazyTensors, whole.tensors)
    complete = {name: parts for name in lead.specs if (parts := _parts(name, steps))}
    for name, parts in complete.items():
        shard, spec = parts[0][0], lead.specs[name]
        if shard.is_norm and not all(name in step.scalars for _, step in parts):
            continue
        whole.specs[name] = spec if shard.is_norm else Spec(spec.dtype, shard.whole_shape)
        if shard.is_norm:
            whole.scalars[name] = math.sqrt(
                sum(x.scalars[name] * x.scalars[name] for _, x in parts)
            )
        elif all(name in step.tensors for _, step in parts):
            tensors.loaders[name] = functools.partial(_stitch, name, parts)
    rows = {id(step): _rows(step) for step in steps}
    for block in lead.blocks:
        names = [
            name
            for name in block.names
            if name in complete and all(name in rows[id(step)] for _, step in complete[name])
        ]
        merged = [
            statistics.merge([rows[id(x)][name] for _, x in complete[name]]) for name in names
        ]
        values = [[_merged(column, known) for column in block.columns] for known in merged]
        shape = len(names), len(block.columns)
        whole.blocks.append(Block(tuple(names), block.columns, np.array(values).reshape(shape)))
    return whole


def _parts(name: str, steps: Sequence[Step]) -> _Parts | None:
    """One replica of each shard, if together they fill the whole."""
    found: dict[object, tuple[Shard, Step]] = {}
    size = 0
    for step in steps if steps[0].infos[name].shard else ():
        shard = step.infos[name].shard if name in step.specs else None
        if shard is not None and (key := (shard.offset, step.specs[name].shape)) not in found:
            found[key] = shard, step
            size += math.prod(step.specs[name].shape)
    parts = list(found.values())
    return parts if parts and size == math.prod(parts[0][0].whole_shape) else None


def _rows(step: Step) -> dict[str, dict[str, float]]:
    return {
        name: dict(zip(block.columns, row, strict=True), size=math.prod(step.specs[name].shape))
        for block in step.blocks
        for name, row in zip(block.names, block.values.tolist(), strict=True)
    }


def _merged(column: str, known: dict[str, float]) -> float:
    measured = {key: known[key] for key in (*statistics.MEASURED, "size") if key in known}
    value = statistics.derive(column, measured)
    return math.nan if value is None else float(value)


def _stitch(name: str, parts: _Parts) -> Array:
    arrays = [step.tensors[name] for _, step in parts]
    shape = parts[0][0].whole_shape
    try:
        if sum(array.size for array in arrays) != math.prod(shape):
            raise ValueError("their sizes do not add up")
        whole = np.empty(shape, arrays[0].dtype)
        for (shard, _), array in zip(parts, arrays, strict=True):
            place = (slice(at, at + n) for at, n in zip(shard.offset, array.shape, strict=True))
            if array.size:
                whole[tuple(place)] = array
    except ValueError as error:
        raise DamagedData(
            f"The shards of {name} do not make a tensor of {shape}: {error}"
        ) from None
    return whole
