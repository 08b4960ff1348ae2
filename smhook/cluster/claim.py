"""The first-process claim on a local folder, for processes that know of no group."""

import errno
import os
import sys

from smhook.format import paths


class Claim:
    """A lock that the operating system drops with its process, and that children do not inherit."""

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._file = os.open(os.path.join(folder, paths.CLAIM_FILE), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _lock(self._file)
        except OSError as error:
            # A file system without locks must not stop recording: file names never collide.
            self.is_first = error.errno not in (errno.EACCES, errno.EAGAIN)
        else:
            self.is_first = True

    def release(self) -> None:
        os.close(self._file)


if sys.platform == "win32":
    import msvcrt

    def _lock(file: int) -> None:
        msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(file: int) -> None:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
