"""The names of smdebug's files."""

import re
from typing import NamedTuple

from smhook.storage import Store

COLLECTIONS, EVENTS, INDEX = "collections", "events", "index"
END_MARKER = "training_job_end.ts"

# Unfinished files end in ".tmp", and so match none of these.
_FILES = {
    COLLECTIONS: re.compile(rf"{COLLECTIONS}/(?P<step>\d+)/(?P<worker>[^/]+)_collections\.json"),
    EVENTS: re.compile(rf"{EVENTS}/\d+/(?P<step>\d{{12}})_(?P<worker>[^/]+)\.tfevents"),
    INDEX: re.compile(rf"{INDEX}/\d+/(?P<step>\d{{12}})_(?P<worker>[^/]+)\.json"),
}


class StepKey(NamedTuple):
    global_step: int
    worker: str


class File(NamedTuple):
    path: str
    size: int


def files_in(store: Store, folder: str) -> dict[StepKey, File]:
    """Those files of a folder's listing that are smdebug's."""
    sizes = store.sizes(folder)
    matches = filter(None, map(_FILES[folder].fullmatch, sorted(sizes)))
    return {StepKey(int(x["step"]), _worker(x["worker"])): File(x[0], sizes[x[0]]) for x in matches}


def _worker(in_file_name: str) -> str:
    """TensorFlow's workers are devices, such as "/replica:0/task:0/device:GPU:0"."""
    is_device = in_file_name.startswith("_")
    return in_file_name.replace("_", "/").replace("-", ":") if is_device else in_file_name
