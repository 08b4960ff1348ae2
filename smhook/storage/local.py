"""A folder on a local or mounted disk."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterable, Iterator

from smhook.exceptions import StorageError
from smhook.storage.store import Store

_MOUNT_ADVICE = (
    " Files there cannot be appended to or renamed, as on a mounted bucket."
    " Give the bucket's own URL, such as s3://BUCKET/FOLDER, or a folder on a disk."
)


class LocalStore(Store):
    def __init__(self, root: str) -> None:
        self.location = self.url = os.path.abspath(os.path.expanduser(root))

    def locate(self, path: str) -> str:
        """The file's real place, which a link or ".." must not take out of the run."""
        root = os.path.realpath(self.url)
        real = os.path.realpath(os.path.join(root, path))
        if os.path.commonpath([root, real]) != root:
            raise StorageError(f"{self.url_of(path)} leads out of the run.")
        return real

    def sizes(self, folder: str, prefix: str = "") -> dict[str, int]:
        found: dict[str, int] = {}
        pending = [(self.locate(folder), f"{folder}/" if folder else "", prefix)]
        while pending:
            place, above, wanted = pending.pop()
            # A writer may remove files at any moment.
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(place) as it,
            ):
                for entry in it:
                    if not entry.name.startswith(wanted):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        pending.append((entry.path, f"{above}{entry.name}/", ""))
                    elif entry.is_file():
                        with contextlib.suppress(FileNotFoundError):
                            found[above + entry.name] = entry.stat().st_size
        return found

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        place = self.locate(path)
        if not os.path.isfile(place):
            raise FileNotFoundError(f"{self.url_of(path)} does not exist.")
        with open(place, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = min(start, size)
            file.seek(start)
            return file.read(max(0, (size if end is None else min(end, size)) - start))

    def put(self, path: str, data: bytes) -> None:
        with self._drafted(path, data) as (draft, place):
            os.replace(draft, place)

    def put_new(self, path: str, data: bytes) -> bool:
        with self._drafted(path, data) as (draft, place):
            try:
                os.link(draft, place)
            except FileExistsError:
                return os.path.samefile(draft, place)  # NFS may have repeated the request
            except OSError:  # a file system without hard links
                return super().put_new(path, data)
        return True

    @contextlib.contextmanager
    def _drafted(self, path: str, data: bytes) -> Iterator[tuple[str, str]]:
        place = self.locate(path)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        draft = f"{place}.{secrets.token_hex(4)}.tmp"
        try:
            with open(draft, "wb") as file:
                file.write(data)
            yield draft, place
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(draft)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            place = self.locate(path)
            with contextlib.suppress(FileNotFoundError):
                os.remove(place)
            with contextlib.suppress(OSError):
                if path.count("/") > 1:  # the top folders stay: another rank may be writing there
                    os.rmdir(os.path.dirname(place))

    def check_writable(self, must_delete: bool = False) -> None:
        nearest = self.url
        while not os.path.lexists(nearest):
            nearest = os.path.dirname(nearest)
        probe, advice = os.path.join(nearest, f".smhook-probe-{secrets.token_hex(8)}"), ""
        try:
            # What a writer does, and what a bucket that is mounted as a folder refuses.
            with open(f"{probe}.tmp", "xb", buffering=0) as file:
                advice = _MOUNT_ADVICE
                file.write(b"1")
                sync(file.fileno())
                file.write(b"2")
            os.replace(f"{probe}.tmp", probe)
        except OSError as error:
            cause = error.strerror if os.path.isdir(nearest) else "it is not a folder"
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                advice = ""
            message = f"{self.url} cannot be written: {nearest}: {cause}.{advice}"
            raise StorageError(message) from None
        finally:
            for place in (probe, f"{probe}.tmp"):
                with contextlib.suppress(OSError):
                    os.remove(place)


def sync(descriptor: int) -> None:
    """fsync, where the file system has it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
