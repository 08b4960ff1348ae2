"""All that one worker wrote in one attempt, whatever the format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from smhook.exceptions import DamagedData
from smhook.format.index import ROW
from smhook.format.records import Detail, Layout
from smhook.values.info import TensorInfo
from smhook.values.position import Position
from smhook.values.statistics import Array, Floats
from smhook.values.step import Note

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Header:
    world_size: int = 1
    chief: str = "worker_0"
    all_workers: bool = False
    start: Position = field(default_factory=Position)
    framework: Mapping[str, str] = field(default_factory=dict)
    process: Mapping[str, Any] = field(default_factory=dict)
    wall_time: float = 0.0
    #: The names of the training, of the program's start, and the launcher's of the job.
    training: str = ""
    launch: str = ""
    job: str = ""
    #: Whether it began after the last step that it found, and so repeats none.
    carries_on: bool = False


#: The outcome of an attempt whose model turned out to belong to the training before it.
VOID = "void"


@dataclass(frozen=True)
class Ending:
    outcome: str
    detail: str | None = None
    wall_time: float = 0.0
    #: Where the job was: `mode`, `step`, `global_step`, `phase`, `layer` and `line`, as known.
    place: Mapping[str, Any] = field(default_factory=dict)


class Journal(ABC):
    """A table with a row for each commit, in step order. Late values give a step a second row."""

    def __init__(self, name: str, attempt: int, worker: str) -> None:
        self.name = name
        self.attempt = attempt
        self.worker = worker
        self.header: Header | None = None
        self.ending: Ending | None = None
        self.progress = Position()
        self.last_written = 0.0
        self.infos: dict[str, TensorInfo] = {}
        self.layouts: dict[int, Layout] = {}
        self.notes: list[Note] = []
        #: One line for each place that could not be read.
        self.damage: list[str] = []
        self.rows: Array = np.empty(0, ROW)
        #: The scalars of all rows, end to end, and where each row's begin.
        self.scalars: Floats = np.empty(0)
        self.scalar_starts: Integers = np.empty(0, np.int64)

    @property
    def settings(self) -> Header:
        """The header, or the defaults if it was lost."""
        return self.header or Header()

    @property
    def passed(self) -> int:
        """The first global step that this worker may not have finished."""
        after_rows = int(self.rows["global_step"][-1]) + 1 if len(self.rows) else 0
        return max(after_rows, self.progress.global_step, self.settings.start.global_step)

    @property
    def is_void(self) -> bool:
        return self.ending is not None and self.ending.outcome == VOID

    def layout(self, row: int) -> Layout:
        return self.layouts[int(self.rows["layout"][row])]

    @abstractmethod
    def details(self, rows: Sequence[int]) -> Iterator[Detail]:
        """Statistics and shapes of these rows, which are in ascending order."""

    def damaged(self, rows: Sequence[int]) -> list[int]:
        """Those of the rows for which `details` raises DamagedData."""
        found = []
        for row in rows:
            try:
                next(self.details([row]))
            except DamagedData:
                found.append(row)
        return found

    def statistics(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        """These rows in groups of one layout, each row with all its blocks' values end to end."""
        for place, detail in enumerate(self.details(rows.tolist())):
            values = np.concatenate([block.values.ravel() for block in detail.blocks])
            yield rows[place : place + 1], values[np.newaxis]

    @abstractmethod
    def tensor(self, row: int, name: str) -> Array:
        """One of the row's whole tensors."""

    def evicted(self) -> Array:
        """`is_evicted` for every row."""
        return np.zeros(len(self.rows), bool)

    def is_evicted(self, row: int) -> bool:
        """Whether `max_bytes` has removed the row's whole tensors."""
        return False

    def attachment(self, name: str) -> bytes:
        raise FileNotFoundError(name)
