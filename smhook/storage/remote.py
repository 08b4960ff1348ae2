"""S3 and other object stores, through fsspec."""

from collections.abc import Iterable

import fsspec

from smhook._messages import install_hint, nearest
from smhook.exceptions import StorageError
from smhook.storage.store import Store


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        scheme = url.partition("://")[0]
        if scheme not in fsspec.available_protocols():
            hint = nearest(scheme, fsspec.available_protocols())
            raise StorageError(f"{url} has the unknown scheme {scheme!r}. {hint}")
        try:
            self._fs, root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError as error:
            cause = install_hint("s3fs", "s3") if scheme == "s3" else error
            raise StorageError(f"{url} cannot be opened: {cause}") from None
        self._root = root.rstrip("/") + "/"

    def sizes(self, folder: str) -> dict[str, int]:
        found = self._fs.find(self._root + folder, detail=True)
        return {name.removeprefix(self._root): file["size"] for name, file in found.items()}

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        return bytes(self._fs.cat_file(self._root + path, start=start, end=end))

    def put(self, path: str, data: bytes) -> None:
        self._fs.pipe_file(self._root + path, data)

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._fs.rm_file(self._root + path)

    def check_writable(self) -> None:
        raise StorageError(f"{self.url} cannot be written: only local folders can.")
