"""Local disk and object stores behind one small interface."""

import os

from smhook.storage.local import LocalStore
from smhook.storage.store import Store

__all__ = ["LocalStore", "Store", "open_store"]


def open_store(location: str | os.PathLike[str]) -> Store:
    """The store at a path or URL. Nothing is read or made yet."""
    url = os.fspath(location)
    if url.startswith("file://") or "://" not in url:
        return LocalStore(url.removeprefix("file://"))
    # Imported late, because fsspec is slow to import.
    from smhook.storage.remote import RemoteStore
    from smhook.storage.s3 import S3Store

    return S3Store(url) if url.startswith(("s3://", "s3a://")) else RemoteStore(url)
