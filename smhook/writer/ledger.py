"""The files that a writer has put on a disk: syncing them, and noticing when one is gone."""

import contextlib
import os
import pathlib
from collections.abc import Callable

from smhook.format import paths
from smhook.storage import LocalStore
from smhook.storage.local import sync
from smhook.writer.spool import in_sending_order


class Ledger:
    def __init__(self, folder: LocalStore) -> None:
        self._root = pathlib.Path(folder.url)
        self._sizes: dict[str, int] = {}
        #: How much of each file is new since the last sync.
        self._unsynced: dict[str, int] = {}
        self._new_entries_in: set[pathlib.Path] = set()
        self._has_synced = False

    def appended(self, path: str, size: int) -> None:
        if path not in self._sizes:
            self._new_entries_in.update(self._root / x for x in pathlib.Path(path).parents)
        self._unsynced[path] = self._unsynced.get(path, 0) + size - self._sizes.get(path, 0)
        self._sizes[path] = size

    def put(self, path: str, size: int) -> None:
        self.removed(path)
        self.appended(path, size)

    def removed(self, path: str) -> None:
        self._sizes.pop(path, None)
        self._unsynced.pop(path, None)

    def sync(self, checks_all: bool, beginning: Callable[[int], None]) -> None:
        """Raises the first OSError, having synced what it can. `beginning` is told each size."""
        unsynced, self._unsynced = self._unsynced, {}
        folders, self._new_entries_in = self._new_entries_in, set()
        errors = []
        for path in in_sending_order(self._sizes if checks_all else unsynced):
            try:
                if path in unsynced:
                    beginning(unsynced[path])
                    _sync(self._root / path, os.O_WRONLY)
                # A file that was swapped for a copy misses what has been appended since.
                if os.path.getsize(self._root / path) < self._sizes[path]:
                    raise OSError(f"{self._root / path} was replaced or cut short")
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        for folder in folders:
            # Windows opens no folder, and max_bytes removes those that it has emptied.
            with contextlib.suppress(PermissionError, FileNotFoundError):
                _sync(folder, os.O_RDONLY)
        if unsynced and not self._has_synced:
            self._has_synced = True
            # These were made on the training thread, which never waits for the disk.
            for place in (self._root / paths.RUN_FILE, *self._root.resolve().parents):
                with contextlib.suppress(OSError):
                    _sync(place, os.O_RDONLY)


def _sync(place: pathlib.Path, flags: int) -> None:
    descriptor = os.open(place, flags)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)
