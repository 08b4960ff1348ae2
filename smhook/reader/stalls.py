"""What each rank stores while it takes no step, and removes when it goes on."""

import contextlib
from typing import Literal, NamedTuple

import msgspec

from smhook.format import paths
from smhook.format.records import MALFORMED
from smhook.model.mode import Mode
from smhook.reader.journal import Journal
from smhook.storage import Store

_MOST_BYTES = 1 << 20

#: `busy` computes or moves data; `aside` is in a function that saves or evaluates, by its name;
#: `paused` waits for a person, in a debugger or a notebook.
Activity = Literal["idle", "busy", "aside", "paused"]


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    #: False for a library's.
    is_own: bool

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


#: The innermost frame is first.
Stack = tuple[Frame, ...]


class Stall(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's. Times are in seconds."""

    rank: int
    world_size: int
    #: When it last moved on, since the epoch.
    since: float
    #: Its usual step, its longest earlier pause, and the pause from which it stores this.
    usual: float | None = None
    longest: float = 0.0
    stored_after: float = 0.0
    #: After how long a collective gives up.
    timeout: float | None = None
    #: Its latest step, whether that is unfinished, and how many training steps it has finished.
    mode: str = Mode.TRAIN.name
    step: int = 0
    global_step: int = 0
    is_in_step: bool = False
    trained: int = 0
    #: Whether the script is past the loops that its steps came from.
    has_left_loop: bool = False
    #: `loader`, `forward`, `backward` or `update`, where the adapter can tell.
    phase: str | None = None
    activity: Activity = "idle"
    #: Whether it waits for other ranks, and its last collectives, the latest first.
    waits: bool = False
    collectives: tuple[str, ...] = ()
    #: The training thread's, and the other threads' with their names.
    stack: Stack = ()
    threads: tuple[tuple[str, Stack], ...] = ()

    @property
    def worker(self) -> str:
        return f"worker_{self.rank}"

    @property
    def line(self) -> Frame | None:
        """The innermost frame that is the user's, else the innermost."""
        return next((x for x in self.stack if x.is_own), next(iter(self.stack), None))


def read_stalls(store: Store, attempt: object) -> list[Stall]:
    """By rank. One that is damaged, or is removed meanwhile, is left out."""
    listed = store.sizes(f"{paths.STALLS}/{attempt}")
    stalls = []
    for data in store.read_present([(x, 0, _MOST_BYTES) for x in listed if not paths.is_draft(x)]):
        with contextlib.suppress(*MALFORMED):
            stalls.append(msgspec.json.decode(data or b"", type=Stall))
    return sorted((x for x in stalls if x.mode in Mode.__members__), key=lambda x: x.rank)


def stalls_beside(store: Store, journal: Journal) -> list[Stall]:
    """Those of this journal's attempt."""
    attempt = paths.attempt_of_writer(journal.name)
    return [] if attempt is None else read_stalls(store, attempt)
