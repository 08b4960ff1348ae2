"""The names of a run's files."""

import re
from typing import NamedTuple

RUN_FILE = "run.json"
CLAIM_FILE = "claim.lock"
ATTEMPTS, SEATS, STEPS, TENSORS, FILES = "attempts", "seats", "steps", "tensors", "files"
TENSORBOARD, STOP, ALERTS, STALLS = "tensorboard", "stop", "alerts", "stalls"
FOLDERS = (STEPS, TENSORS, FILES, TENSORBOARD, STOP, ALERTS, STALLS, SEATS, ATTEMPTS)

_ATTEMPT = r"(?P<generation>[0-9]{3,18})-(?P<attempt>[0-9]{6,18})"
_WRITER = rf"{_ATTEMPT}-(?P<worker>worker_[0-9]{{1,18}})-[0-9a-f]+"
_SEGMENT = re.compile(
    rf"(?P<stream>{STEPS}|{TENSORS})/(?P<writer>{_WRITER})/(?P<start>[0-9]{{16}})"
    r"(-[0-9]{16})?\.(?P<extension>tfrecord|index)"
)
_ATTEMPT_FILE = re.compile(rf"{ATTEMPTS}/{_ATTEMPT}\.json")
_OTHER_FILES = (
    re.compile(rf"{SEATS}/{_ATTEMPT}/[0-9]+"),
    re.compile(rf"{STOP}/(order\.json|(ready|[0-9a-f]+-[0-9]+)/[0-9]+)"),
    re.compile(rf"{ALERTS}/{_ATTEMPT}/[0-9a-f]{{8}}"),
    re.compile(rf"{STALLS}/{_ATTEMPT}/[0-9]+\.json"),
    re.compile(rf"{FILES}/{_WRITER}/.+"),
    re.compile(rf"{TENSORBOARD}/(.+/)?events\.out\.tfevents\.[0-9]+\.smhook-[^/]+"),
)
_OFFSETS = re.compile(r"([0-9]{16})(-[0-9]{16})?(?=(\.tfrecord)?$)")
_DRAFT = re.compile(r"\.[0-9a-f]{8}\.tmp$")


class AttemptId(NamedTuple):
    #: Each `overwrite` begins a generation. Only the newest one is part of the run.
    generation: int
    number: int

    def __str__(self) -> str:
        return f"{self.generation:03}-{self.number:06}"

    @property
    def following(self) -> "AttemptId":
        return AttemptId(self.generation, self.number + 1)


class SegmentName(NamedTuple):
    stream: str
    writer: str
    attempt: AttemptId
    worker: str
    start: int
    is_index: bool


def attempt_file(attempt: AttemptId) -> str:
    return f"{ATTEMPTS}/{attempt}.json"


def seat(attempt: AttemptId, rank: int) -> str:
    """An empty file which says that this rank has joined the attempt."""
    return f"{SEATS}/{attempt}/{rank}"


def stall(attempt: AttemptId, rank: int) -> str:
    return f"{STALLS}/{attempt}/{rank}.json"


def attempt_of_writer(writer: str) -> AttemptId | None:
    match = re.fullmatch(_WRITER, writer)
    return None if match is None else _attempt_in(match)


def writer_name(attempt: AttemptId, worker: str, token: str) -> str:
    return f"{attempt}-{worker}-{token}"


def segment(stream: str, writer: str, start: int) -> str:
    """The file that holds a stream's bytes from offset `start`."""
    return f"{stream}/{writer}/{start:016}.tfrecord"


def merged(first: str, size: int) -> str:
    """The name of `size` bytes that begin with the segment `first`: it gives their end too."""
    return _OFFSETS.sub(lambda found: f"{found[1]}-{int(found[1]) + size:016}", first)


def is_merged(path: str) -> bool:
    return (found := _OFFSETS.search(path)) is not None and found[2] is not None


def is_tensors(path: str) -> bool:
    return path.startswith(f"{TENSORS}/")


def is_draft(path: str) -> bool:
    """Whether this is a file on its way to being renamed into place."""
    return _DRAFT.search(path) is not None


def rank_in(path: str) -> int:
    """The rank that wrote one of smhook's files; 0 if its name does not say."""
    found = re.search(r"worker_([0-9]+)", path)
    return int(found[1]) if found else 0


def index(writer: str, start: int) -> str:
    return f"{STEPS}/{writer}/{start:016}.index"


def attachment(writer: str, name: str) -> str:
    if not all(re.fullmatch(r"\w[\w.+=-]*", part, re.ASCII) for part in name.split("/")):
        raise ValueError(f"{name!r} cannot name a file in a run")
    return f"{FILES}/{writer}/{name}"


def parse_segment(path: str) -> SegmentName | None:
    match = _SEGMENT.fullmatch(path)
    if match is None:
        return None
    return SegmentName(
        *(match["stream"], match["writer"], _attempt_in(match), match["worker"]),
        *(int(match["start"]), match["extension"] == "index"),
    )


def parse_attempt_file(path: str) -> AttemptId | None:
    match = _ATTEMPT_FILE.fullmatch(path)
    return None if match is None else _attempt_in(match)


def is_own(path: str) -> bool:
    """Whether an attempt wrote this file, or was killed while it did."""
    path = _DRAFT.sub("", path)
    return any(pattern.fullmatch(path) for pattern in (_SEGMENT, _ATTEMPT_FILE, *_OTHER_FILES))


def _attempt_in(match: re.Match[str]) -> AttemptId:
    return AttemptId(int(match["generation"]), int(match["attempt"]))
