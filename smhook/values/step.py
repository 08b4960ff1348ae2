"""One worker's data for one step. Rules see this same type inside the job and from a reader."""

import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from smhook.model.mode import Mode
from smhook.values import statistics
from smhook.values.info import UNKNOWN_SHAPE, Kind, Spec, TensorInfo
from smhook.values.statistics import Array, Floats


@dataclass(frozen=True, slots=True)
class Note:
    """Something that happened, as JSON data. Readers load all notes, so keep them rare."""

    kind: str
    data: Mapping[str, Any]
    global_step: int | None = None
    wall_time: float = 0.0
    worker: str = ""
    attempt: int = 0


class Block(NamedTuple):
    """Statistics of several tensors: a row per name. With no columns, only shapes are kept."""

    names: tuple[str, ...]
    columns: tuple[str, ...]
    values: Floats

    def without(self, names: Container[str]) -> "Block":
        kept = [row for row, name in enumerate(self.names) if name not in names]
        return Block(tuple(self.names[row] for row in kept), self.columns, self.values[kept])


@dataclass(slots=True)
class Step:
    global_step: int
    mode: Mode
    mode_step: int
    wall_time: float = 0.0
    worker: str = "worker_0"
    attempt: int = 0
    #: Every tensor known so far, not only this step's.
    infos: Mapping[str, TensorInfo] = field(default_factory=dict)
    #: Dtype and shape of each name in `scalars`, `blocks` and `tensors`.
    specs: dict[str, Spec] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    #: Whole tensors. A reader loads each on access; the hook reuses their memory, so copy to keep.
    tensors: Mapping[str, Array] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    #: Where `health` runs beside a selection: the names that the selection itself asked for, each
    #: with the statistics that it asked for, if any. None if all of the step was asked for.
    asked: dict[str, tuple[str, ...] | None] | None = None
    #: The times that `save_scalar` was given, which stand for `wall_time`.
    timestamps: dict[str, float] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        """Whether it holds only numbers."""
        return not (self.blocks or self.tensors or self.notes or self.timestamps)

    def as_asked(self, names: Iterable[str] | None = None) -> "Step":
        """The step without what `health` added to a selection. It may keep only `names`."""
        if self.asked is None:
            return self
        kept = {
            x: self.asked[x] for x in (self.asked if names is None else names) if x in self.asked
        }
        blocks = [
            Block((name,), columns, block.values[[row]][:, [*map(block.columns.index, columns)]])
            for block in self.blocks
            for row, name in enumerate(block.names)
            if (columns := kept.get(name)) is not None and set(columns) <= set(block.columns)
        ]
        specs = {name: spec for name, spec in self.specs.items() if name in kept}
        scalars = {name: value for name, value in self.scalars.items() if name in kept}
        return replace(self, specs=specs, scalars=scalars, blocks=blocks)

    def names(self, *kinds: Kind) -> list[str]:
        """This step's tensors of the given kinds, or all."""
        return [name for name in self.specs if not kinds or self.infos[name].kind in kinds]

    def value(self, name: str) -> Array | None:
        """The tensor, if this step has it whole."""
        if name in self.tensors:
            return self.tensors[name]
        if name in self.scalars:
            dtype, shape = self.specs[name]
            if dtype.startswith(("bfloat", "float8")):
                import ml_dtypes  # noqa: F401  # slow to import; it teaches NumPy these names
            return np.full(shape, self.scalars[name], dtype)
        return None

    def table(self, names: Sequence[str], columns: Sequence[str]) -> tuple[list[str], Floats]:
        """Those of `names` for which all `columns` can be had, and a row of them for each.

        Stored statistics are used first, whole tensors otherwise. "size" is a column too.
        """
        rows: dict[str, Any] = {}
        wanted = set(names)
        for block in self.blocks:
            if not wanted.isdisjoint(block.names):
                rows.update(self._rows_of(block, columns))
        computed = [column for column in columns if column != "size"]
        if all(column in statistics.ALL for column in computed):
            for name in wanted.difference(rows):
                value = self.value(name)
                if value is not None and statistics.has_statistics(self.specs[name].dtype):
                    known = dict(zip(computed, statistics.measure(value, computed), strict=True))
                    rows[name] = [known.get(column, value.size) for column in columns]
        found = [name for name in names if name in rows]
        matrix = np.array([rows[name] for name in found], np.float64)
        return found, matrix.reshape(len(found), len(columns))

    def statistic(self, name: str, column: str) -> float | None:
        found, matrix = self.table([name], [column])
        return float(matrix[0, 0]) if found else None

    def _rows_of(self, block: Block, columns: Collection[str]) -> dict[str, list[float]]:
        known = dict(zip(block.columns, block.values.T, strict=True))
        if not known.keys() >= set(columns):
            shapes = [self.specs[name].shape for name in block.names]
            if UNKNOWN_SHAPE not in shapes:
                known["size"] = np.array([math.prod(shape) for shape in shapes])
        derived = [statistics.derive(column, known) for column in columns]
        if any(values is None for values in derived):
            return {}
        return dict(zip(block.names, np.array(derived).T.tolist(), strict=True))


def join_parts(parts: Sequence[Step]) -> Step:
    """One Step from several parts of it; the later part wins."""
    if len(parts) == 1:
        return parts[0]
    last = parts[-1]
    asked = {name: columns for part in parts for name, columns in (part.asked or {}).items()}
    return replace(
        last,
        specs={name: spec for part in parts for name, spec in part.specs.items()},
        scalars={name: value for part in parts for name, value in part.scalars.items()},
        blocks=[block for part in parts for block in part.blocks],
        tensors={name: value for part in parts for name, value in part.tensors.items()},
        notes=[note for part in parts for note in part.notes],
        asked=None if last.asked is None else asked,
        timestamps={name: time for part in parts for name, time in part.timestamps.items()},
    )
