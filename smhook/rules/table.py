"""A step's statistics as arrays, whether they were stored or come from whole tensors."""

import functools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from smhook.values import statistics
from smhook.values.info import UNKNOWN_SHAPE, Kind, Spec, TensorInfo
from smhook.values.statistics import HEALTH, Array, Floats
from smhook.values.step import Block, Step

_COLUMN = {name: index for index, name in enumerate(HEALTH)}
_UNMEASURED = frozenset({Kind.TABLE, Kind.PROBE, Kind.TIMING})
_SAMPLE = 4096


class Layout:
    """The tensors of a kind of step, in execution order. Most steps share one of a few."""

    def __init__(self, step: Step, names: Sequence[str]) -> None:
        infos = (step.infos[name] for name in dict.fromkeys(names))
        self.infos = sorted(infos, key=lambda info: (info.order is None, info.order or 0))
        self.names = [info.name for info in self.infos]
        self.row = {name: row for row, name in enumerate(self.names)}
        self.block_rows = [np.array([self.row[x] for x in b.names], int) for b in step.blocks]
        self.measured_rows = np.concatenate([np.empty(0, int), *self.block_rows])
        self._kinds = np.array([info.kind.value for info in self.infos], str)
        self._rows: dict[object, Array] = {}
        self._specs: list[Spec] = []
        self.read_specs(step)
        #: For each parameter's row, the row of its gradient and of its update; else -1.
        self.gradient_of, self.update_of = map(self._derived, (Kind.GRADIENT, Kind.UPDATE))
        #: The weights that connect units, as opposed to biases and norm layers' scales.
        self.matrices = np.array(
            [row for row in self.of(Kind.WEIGHT) if is_matrix(self.infos[row], self.spec(row))], int
        )

    def read_specs(self, step: Step) -> None:
        specs = list(map(step.specs.__getitem__, self.names))
        if specs != self._specs or not specs:
            self._specs = specs
            sizes = (math.nan if x.shape == UNKNOWN_SHAPE else math.prod(x.shape) for x in specs)
            self.size = np.array([*sizes, math.nan])
            self.is_half = np.array([spec.dtype == "float16" for spec in specs], bool)
            self._is_coarse = np.array([spec.dtype.endswith("float16") for spec in specs], bool)

    def spec(self, row: int) -> Spec:
        return self._specs[row]

    def of(self, *kinds: Kind) -> Array:
        """The rows of these kinds."""
        if kinds not in self._rows:
            self._rows[kinds] = np.flatnonzero(np.isin(self._kinds, [x.value for x in kinds]))
        return self._rows[kinds]

    @functools.cached_property
    def main_outputs(self) -> Array:
        """Each layer's first real-valued one. Others hand on masks, token types or biases."""
        first: dict[object, int] = {}
        for row in self.of(Kind.OUTPUT, Kind.PREDICTION):
            info = self.infos[row]
            if "float" in self.spec(row).dtype:
                first.setdefault(row if info.order is None else (info.layer, info.order), row)
        return np.array(list(first.values()), int)

    @property
    def coarse_parameters(self) -> Array:
        """The weights and biases that are kept in 16 bits."""
        rows = self.of(Kind.WEIGHT, Kind.BIAS)
        return np.asarray(rows[self._is_coarse[rows]])

    def chosen(self, collections: Sequence[str], pattern: str | None) -> Array:
        """The rows that are in one of the collections, or match the pattern."""
        key = (pattern, *collections)
        if key not in self._rows:
            mask = [is_chosen(info, collections, pattern) for info in self.infos]
            self._rows[key] = np.flatnonzero(mask)
        return self._rows[key]

    def _derived(self, kind: Kind) -> Array:
        rows = np.full(len(self.names), -1)
        for row in self.of(kind):
            info = self.infos[row]
            source = self.row.get(info.source or info.name.partition("/")[2])
            if source is not None:
                rows[source] = row
        return rows


def is_chosen(info: TensorInfo, collections: Sequence[str], pattern: str | None) -> bool:
    in_collection = any(name in info.collections for name in collections)
    return in_collection or bool(pattern and re.search(pattern, info.name))


def is_matrix(info: TensorInfo, spec: Spec) -> bool:
    return sum(size > 1 for size in spec.shape) >= 2 or (
        len(spec.shape) == 2 and "norm" not in (info.layer_type or "").lower()
    )


class Table:
    """Columns by row of `layout`. What is not known is NaN, as is all of row -1."""

    def __init__(self, step: Step, layout: Layout, whole: Sequence[str]) -> None:
        self.layout, self.names, self.size = layout, layout.names, layout.size
        values = np.full((len(HEALTH), len(layout.names) + 1), np.nan)
        if step.blocks and all(block.columns == HEALTH for block in step.blocks):
            values[:, layout.measured_rows] = np.concatenate([x.values for x in step.blocks]).T
        else:
            for block, rows in zip(step.blocks, layout.block_rows, strict=True):
                for column, numbers in _columns_of(block, self.size[rows]):
                    values[_COLUMN[column], rows] = numbers
        #: Evenly spread values of each whole tensor, by row.
        self.samples: dict[int, Floats] = {}
        for name in whole:
            row, array = layout.row[name], step.tensors[name]
            self.samples[row], values[:, row] = _measure(array)
        self.min, self.max, self.mean, self.std, self.l2, self.abs_mean = values[:6]
        self.zeros, self.nans, self.infs = values[6:]
        #: For each parameter, the l2 norm of its change in a step. `Context` fills in gaps.
        self.change: Floats = self.l2[layout.update_of]

    @functools.cached_property
    def rms(self) -> Floats:
        return np.asarray(self.l2 / np.sqrt(self.size))

    @functools.cached_property
    def abs_max(self) -> Floats:
        return np.asarray(np.maximum(np.abs(self.min), np.abs(self.max)))

    @functools.cached_property
    def typical(self) -> Floats:
        """The mean magnitude of the values that are not 0, so that sparse tensors compare."""
        filled = 1 - np.fmax(self.zeros / self.size, 0)
        mean = np.where(np.isnan(self.abs_mean), self.rms, self.abs_mean)
        return np.where(filled > 0, mean / filled, mean)

    def where(self, rows: Array, holds: Array, values: Array) -> dict[str, float]:
        """The names and values of those `rows` for which a condition holds."""
        named = map(self.names.__getitem__, rows[holds].tolist())
        return dict(zip(named, values[holds].tolist(), strict=True))


def whole_names(step: Step) -> tuple[str, ...]:
    """The whole tensors whose statistics are not stored beside them."""
    if not step.tensors:
        return ()
    stored = {x for block in step.blocks if set(block.columns) >= set(HEALTH) for x in block.names}
    return tuple(
        name
        for name in step.tensors
        if name not in stored
        and step.infos[name].kind not in _UNMEASURED
        and statistics.has_statistics(step.specs[name].dtype)
    )


def _columns_of(block: Block, size: Floats) -> Iterator[tuple[str, Array]]:
    known = dict(zip(block.columns, block.values.T, strict=True))
    yield from ((column, known[column]) for column in HEALTH if column in known)
    if "nans" not in known and block.columns:  # smdebug's reductions: only their values tell
        sound = block.values[:, ["prod" not in column for column in block.columns]]
        has_inf = np.asarray(np.isinf(sound).any(axis=1))
        yield "infs", has_inf
        yield "nans", np.isnan(sound).any(axis=1) & ~has_inf & (size != 1)


def _measure(array: Array) -> tuple[Floats, Sequence[float]]:
    """A sample and the statistics. The job waits for this, so only l2 and counts are exact."""
    flat = array.reshape(-1)
    is_float = flat.dtype in (np.float32, np.float64) and flat.size
    squares = float(np.dot(flat, flat)) if is_float else math.nan  # first, to warm the cache
    sample = flat[:: flat.size // _SAMPLE | 1]
    sample = (np.abs(sample) if flat.dtype.kind == "c" else sample).astype(np.float64)
    if math.isfinite(squares) and (squares > 1e-20 or not flat.any()):
        low, high, mean = sample.min(), sample.max(), sample.sum() / sample.size
        if low != high or sample.size == flat.size or not squares:
            centred = sample - mean
            std = math.sqrt(np.dot(centred, centred) / sample.size) if low != high else 0.0
            abs_mean = np.abs(sample).sum() / sample.size
            zeros = (1 - np.count_nonzero(sample) / sample.size) * flat.size
            return sample, (low, high, mean, std, squares**0.5, abs_mean, zeros, 0, 0)
    return sample, statistics.measure(flat, HEALTH)
