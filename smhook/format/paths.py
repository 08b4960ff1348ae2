"""The names of a run's files."""

import re
from typing import NamedTuple

RUN_FILE = "run.json"
CLAIM_FILE = "claim.lock"
ATTEMPTS, STEPS, TENSORS, FILES = "attempts", "steps", "tensors", "files"
TENSORBOARD = "tensorboard"

_WRITER = r"(?P<attempt>\d{6,})-(?P<worker>worker_\d+)-[0-9a-f]+"
_SEGMENT = re.compile(
    rf"(?P<stream>{STEPS}|{TENSORS})/(?P<writer>{_WRITER})/(?P<start>\d{{16}})"
    r"\.(?P<extension>tfrecord|index)"
)


class SegmentName(NamedTuple):
    stream: str
    writer: str
    attempt: int
    worker: str
    start: int
    is_index: bool


def writer_name(attempt: int, worker: str, token: str) -> str:
    return f"{attempt:06}-{worker}-{token}"


def segment(stream: str, writer: str, start: int) -> str:
    """The file that holds a stream's bytes from offset `start`."""
    return f"{stream}/{writer}/{start:016}.tfrecord"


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
        *(match["stream"], match["writer"], int(match["attempt"]), match["worker"]),
        *(int(match["start"]), match["extension"] == "index"),
    )
