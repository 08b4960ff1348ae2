"""The first-process claim on a local folder: a run's, or a spool's."""

import errno
import os
import sys
import threading
from collections import Counter

from smhook.format import paths

#: By process and folder. Closing any descriptor of a file drops all of a process's locks on it.
_files: dict[tuple[int, str], int] = {}
_holders: Counter[tuple[int, str]] = Counter()
_changing = threading.Lock()


class Claim:
    """A lock that the operating system drops with its process, and that children do not inherit.

    Only claims with the same `byte` keep each other out.
    """

    def __init__(self, folder: str, byte: int = 0) -> None:
        os.makedirs(folder, exist_ok=True)
        self._key = key = (os.getpid(), folder)
        self.is_first = True
        with _changing:
            if not _holders[key]:
                path = os.path.join(folder, paths.CLAIM_FILE)
                _files[key] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                try:
                    _lock(_files[key], byte)
                except OSError as error:
                    # A file system without locks must not stop recording: names never collide.
                    if error.errno in (errno.EACCES, errno.EAGAIN):
                        self.is_first = False
                        os.close(_files.pop(key))
            _holders[key] += self.is_first

    def release(self) -> None:
        with _changing:
            _holders[self._key] -= self.is_first
            if self.is_first and not _holders[self._key]:
                os.close(_files.pop(self._key))


if sys.platform == "win32":
    import msvcrt

    def _lock(file: int, byte: int) -> None:
        os.lseek(file, byte, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(file: int, byte: int) -> None:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
