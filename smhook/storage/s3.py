"""S3 through s3fs, with as few requests as it allows."""

import functools
import os
from collections.abc import Iterable
from typing import Any

import fsspec
from fsspec.callbacks import Callback

from smhook._messages import install_hint
from smhook.exceptions import StorageError
from smhook.storage import loop
from smhook.storage.remote import MOST_AT_ONCE, RemoteStore
from smhook.storage.store import Span

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 9000
_MOST_DELETED_AT_ONCE = 1000


class S3Store(RemoteStore):
    def put_new(self, path: str, data: bytes) -> bool:
        async def create(key: str) -> bool | None:
            try:
                await self._request("put_object", key, Body=data, IfNoneMatch="*")
            except Exception as error:
                if _status(error) == 412:
                    return False
                if _status(error) in (400, 501) or "IfNoneMatch" in str(error):
                    return None  # the server, or botocore, is older than conditional writes
                raise
            return True

        with self._blaming(self.url_of(path), "written"):
            (is_new,) = self._each(create, [self._key(path)])
        if is_new is None:
            return super().put_new(path, data)
        # A try whose answer was lost may have created it.
        return is_new or self.read_present([(path, 0, len(data) + 1)]) == [data]

    def delete(self, paths: Iterable[str]) -> None:
        keys = [self._key(path).partition("/")[2] for path in paths]
        step = _MOST_DELETED_AT_ONCE

        async def remove(first: int) -> None:
            objects = {"Objects": [{"Key": key} for key in keys[first:][:step]], "Quiet": True}
            bucket = self._root.partition("/")[0]
            try:
                answer = await self._call(
                    "call_s3", "delete_objects", Bucket=bucket, Delete=objects
                )
            except OSError as error:
                if _status(error) not in (400, 405, 501):
                    raise
                for key in keys[first:][:step]:  # a server that cannot delete in bulk
                    await self._remove(f"{bucket}/{key}")
                return
            for refusal in answer.get("Errors", ()):
                if refusal.get("Code") != "NoSuchKey":
                    raise PermissionError(f"{refusal.get('Key')}: {refusal.get('Message')}")

        with self._blaming(self.url, "deleted from"):
            self._each(remove, range(0, len(keys), step))

    def _connect(self) -> tuple[Any, str]:
        root = self.location.partition("://")[2]
        if not root.partition("/")[0]:
            raise StorageError(f"{self.location} names no bucket: write s3://BUCKET/FOLDER.")
        try:
            import s3fs
        except ImportError:
            raise StorageError(f"{self.url}: {install_hint('s3fs', 's3')}") from None
        settings = sorted(x for x in os.environ.items() if x[0].startswith("AWS_"))
        client = _client(s3fs.S3FileSystem, os.getpid(), repr((settings, fsspec.config.conf)))
        loop.run(client.set_session(), self._deadline())
        return client, root

    async def _list(self, start: str) -> Any:
        # With a prefix, s3fs does not go on to look for a file of the folder's name.
        try:
            return await self._call("find", self._root, prefix=start, detail=True)
        except FileNotFoundError:
            bucket = self._root.partition("/")[0]
            raise FileNotFoundError(f"the bucket {bucket} does not exist") from None

    async def _read(self, span: Span) -> bytes | None:
        path, start, end = span
        if end <= start:
            return b""
        try:
            last = end - 1 if end < 2**60 else ""
            answer = await self._request(
                "get_object", self._key(path), Range=f"bytes={start}-{last}"
            )
        except FileNotFoundError:
            return None
        except OSError as error:
            if _status(error) == 416:  # the file ends before `start`
                return b""
            raise
        try:
            return bytes(await answer["Body"].read())
        finally:
            answer["Body"].close()

    async def _upload(self, key: str, source: str, progress: Callback) -> None:
        part = max(_PART_BYTES, os.path.getsize(source) // _MOST_PARTS)
        options = {"callback": progress, "chunksize": part, "max_concurrency": _PARTS_AT_ONCE}
        await self._call("put_file", source, key, **options)

    def _may_pass(self, error: Exception) -> bool:
        status = _status(error)
        if status is None:
            return super()._may_pass(error) and "Credential" not in type(error).__name__
        return (
            status >= 500 or status in (408, 409, 429) or "RequestTimeout" in repr(error.__cause__)
        )

    async def _request(self, operation: str, key: str, **options: Any) -> Any:
        bucket, _, key = key.partition("/")
        options |= self._fs.req_kw
        return await self._call("call_s3", operation, Bucket=bucket, Key=key, **options)


@functools.cache
def _client(kind: Any, pid: int, settings: str) -> Any:
    """One for each process and set of AWS settings: making one takes a good part of a second."""
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    limits = {"connect_timeout": 5, "read_timeout": 20, "max_pool_connections": MOST_AT_ONCE}
    # RemoteStore tries again; three layers of retries would multiply the waits.
    config = limits | {"retries": {"total_max_attempts": 1}} | configured
    options = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
    client = kind(config_kwargs=config, **options)
    client.retries = 1
    return client


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of s3fs or botocore."""
    for each in (error, error.__cause__, error.__context__):
        if isinstance(response := getattr(each, "response", None), dict):
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
    return None
