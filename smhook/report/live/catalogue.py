"""The runs under a folder or a prefix. Only these can be served."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator

from smhook.format import paths
from smhook.report.live.served import Served
from smhook.storage import LocalStore, Store

#: The file that makes a folder a run: smhook's, or smdebug's.
_MARKER = re.compile(
    rf"((?P<run>.+)/)?({re.escape(paths.RUN_FILE)}|collections/\d+/[^/]+_collections\.json)"
)
_REST_SECS = 3.0
#: A large tree is searched less often: this many times as long as the search took.
_REST_PER_SEARCH = 20


class Catalogue:
    def __init__(self, root: Store) -> None:
        self.root = root
        self._runs: dict[str, Served] = {}
        self._due = 0.0
        self._lock = threading.Lock()

    def runs(self) -> dict[str, Served]:
        """By the keys that stand for them in URLs, so that no path is ever taken from one."""
        with self._lock:
            if (began := time.monotonic()) >= self._due:
                names = {_key(name): name for name in sorted(set(_run_names(self.root)))}
                old = self._runs
                self._runs = {k: old.get(k) or Served(self.root, x) for k, x in names.items()}
                took = time.monotonic() - began
                self._due = began + max(_REST_SECS, _REST_PER_SEARCH * took)
            return self._runs

    def find(self, key: str) -> Served | None:
        """An open page causes no search."""
        return self._runs.get(key) or self.runs().get(key)


def _key(name: str) -> str:
    return hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:12]


def _run_names(root: Store) -> Iterator[str]:
    """Relative to the root, which is itself ""."""
    for path in _local_files(root.url) if isinstance(root, LocalStore) else root.sizes(""):
        # A key in a bucket may hold "..", and some servers would follow it.
        if (found := _MARKER.fullmatch(path)) and ".." not in path.split("/"):
            yield found["run"] or ""


def _local_files(root: str) -> Iterator[str]:
    """It passes over links, hidden folders, those that it may not read, and runs' own."""
    for folder, folders, files in os.walk(root):
        own = paths.FOLDERS if paths.RUN_FILE in files else ()
        folders[:] = [x for x in folders if not x.startswith(".") and x not in own]
        for name in (x for x in files if x.endswith(".json")):
            yield os.path.relpath(os.path.join(folder, name), root).replace(os.sep, "/")
