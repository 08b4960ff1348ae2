"""S3 through s3fs's client, one request at a time, so that each is tried again alone."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import fsspec

from smhook._messages import install_hint
from smhook.exceptions import StorageError
from smhook.storage import loop
from smhook.storage.remote import MOST_AT_ONCE, Busy, RemoteStore, is_busy_status
from smhook.storage.store import Span

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 4
_MOST_PARTS = 9000
_PAGE_BYTES = 300_000
_MOST_DELETED_AT_ONCE = 1000
#: Making a client holds the GIL for a while, so keys that stay expired are seldom read again.
_RENEWAL_SECS = 30.0
_TRY_LATER = {
    *("SlowDown", "InternalError", "ServiceUnavailable"),
    *("RequestTimeout", "ConditionalRequestConflict", "OperationAborted"),
}
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}
_GARBLED = {"BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"}
_VERSIONS_ADVICE = (
    "The bucket keeps old versions: allow s3:ListBucketVersions and s3:DeleteObjectVersion, "
    "or use a bucket without versioning"
)


class S3Store(RemoteStore):
    def put_new(self, path: str, data: bytes) -> bool:
        whole = [(path, 0, len(data) + 1)]
        # Asked first, because an old server or botocore drops the condition without a word.
        if (found := self.read_present(whole)) != [None]:
            return found == [data]
        with self._blaming(self.url_of(path), "written"):
            try:
                self._ask("put_object", len(data), Key=self._name(path), Body=data, IfNoneMatch="*")
            except OSError as error:
                if _status(error) == 412:  # a try whose answer was lost may have created it
                    return self.read_present(whole) == [data]
                if _status(error) != 501:
                    raise
                return super().put_new(path, data)
        return True

    def put_file(self, path: str, source: str, progressed: Callable[[], None]) -> None:
        size = os.path.getsize(source)
        if size < 2 * _PART_BYTES:
            with open(source, "rb") as file:
                return self.put(path, file.read())
        with self._blaming(self.url_of(path), "written"):
            upload = {"Key": self._name(path)}
            upload["UploadId"] = self._ask("create_multipart_upload", **upload)["UploadId"]
            try:
                self._send_parts(upload, source, size, progressed)
            except Exception:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self._ask("abort_multipart_upload", **upload)
                raise

    def delete(self, paths: Iterable[str]) -> None:
        names = {self._name(path) for path in paths}
        with self._blaming(self.url, "deleted from"):
            advice = "Allow s3:DeleteObject"
            try:
                if self._delete_objects([{"Key": name} for name in sorted(names)]):
                    advice = _VERSIONS_ADVICE
                    self._delete_versions(names)
            except PermissionError as error:
                raise PermissionError(f"{str(error).rstrip('.')}. {advice}") from error

    def _send_parts(
        self, upload: dict[str, str], source: str, size: int, progressed: Callable[[], None]
    ) -> None:
        length = max(_PART_BYTES, size // _MOST_PARTS)

        async def send(start: int) -> dict[str, Any]:
            with open(source, "rb") as file:
                file.seek(start)
                data = file.read(length)
            number = {"PartNumber": start // length + 1}
            answer = await self._request("upload_part", Body=data, **upload, **number)
            progressed()
            return number | {"ETag": answer["ETag"]}

        # Giving up on one part would cost all the others.
        patient = self.limited(60.0, tries=8)
        parts = patient._each(send, range(0, size, length), lambda _: length, _PARTS_AT_ONCE)
        patient._ask("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)

    def _delete_objects(self, objects: list[dict[str, str]]) -> bool:
        """Returns whether the bucket is versioned, and so has only hidden them behind markers."""

        async def remove(first: int) -> bool:
            some = objects[first : first + _MOST_DELETED_AT_ONCE]
            try:
                answer = await self._request("delete_objects", Delete={"Objects": some})
            except OSError as error:
                if _status(error) not in (400, 405, 501) or self._is_busy(error):
                    raise
                # A server that cannot delete in bulk.
                answer = {"Deleted": [await self._request("delete_object", **x) for x in some]}
            for refusal in answer.get("Errors", ()):  # they come with the status 200
                if refusal.get("Code") not in ("NoSuchKey", "NoSuchVersion"):
                    kind = Busy if refusal.get("Code") in _TRY_LATER else PermissionError
                    raise kind(f"{refusal.get('Key')}: {refusal.get('Message')}")
            return any(each.get("DeleteMarker") for each in answer.get("Deleted", ()))

        return any(self._each(remove, range(0, len(objects), _MOST_DELETED_AT_ONCE)))

    def _delete_versions(self, names: set[str]) -> None:
        prefix = os.path.commonprefix(list(names))  # noqa: RUF071 - keys are plain strings
        pages = list(self._pages("list_object_versions", prefix, "KeyMarker", "VersionIdMarker"))
        # A latest version was written since. Markers go last, or a failure would bring files back.
        old = [x for page in pages for x in page.get("Versions", ()) if not x["IsLatest"]]
        for found in (old, [x for page in pages for x in page.get("DeleteMarkers", ())]):
            self._delete_objects(
                [{"Key": x["Key"], "VersionId": x["VersionId"]} for x in found if x["Key"] in names]
            )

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

    def _list(self, start: str) -> dict[str, int]:
        try:
            pages = list(self._pages("list_objects_v2", self._name(start), "ContinuationToken"))
        except FileNotFoundError:
            raise FileNotFoundError(f"the bucket {self._bucket} does not exist") from None
        files = (file for page in pages for file in page.get("Contents", ()))
        return {f"{self._bucket}/{file['Key']}": file["Size"] for file in files}

    def _pages(self, operation: str, prefix: str, *markers: str) -> Iterator[Any]:
        place: dict[str, str] = {}
        while True:
            yield (page := self._ask(operation, _PAGE_BYTES, Prefix=prefix, **place))
            if not page.get("IsTruncated"):
                return
            before, place = place, {x: page[f"Next{x}"] for x in markers if page.get(f"Next{x}")}
            if not place or place == before:
                raise OSError("the listing is cut short")

    async def _read(self, span: Span) -> bytes | None:
        path, start, end = span
        if end <= start:
            return b""
        try:
            last = end - 1 if end < 2**60 else ""
            answer = await self._request(
                "get_object", Key=self._name(path), Range=f"bytes={start}-{last}"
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

    async def _write(self, key: str, data: bytes) -> None:
        await self._request("put_object", Key=key.partition("/")[2], Body=data)

    def _is_busy(self, error: Exception) -> bool:
        return is_busy_status(_status(error)) or _code(error) in _TRY_LATER

    def _may_pass(self, error: Exception) -> bool:
        if _status(error) is None:
            return super()._may_pass(error) and "Credential" not in type(error).__name__
        return _code(error) in _EXPIRED | _GARBLED

    @property
    def _bucket(self) -> str:
        return self._root.partition("/")[0]

    def _name(self, path: str) -> str:
        """The key within the bucket."""
        return self._key(path).partition("/")[2]

    def _ask(self, operation: str, size: int = 0, /, **options: Any) -> Any:
        """One request, with its retries, that moves about `size` bytes."""
        return self._each(lambda x: self._request(x, **options), [operation], lambda _: size)[0]

    async def _request(self, operation: str, **options: Any) -> Any:
        client = self._fs
        try:
            return await client._call_s3(operation, Bucket=self._bucket, **options | client.req_kw)
        except OSError as error:
            # botocore renews a role's keys itself, but never reads a credentials file again.
            if _code(error) in _EXPIRED and time.monotonic() >= client.may_renew_at:
                client.may_renew_at = time.monotonic() + _RENEWAL_SECS
                await client.set_session(refresh=True)
            raise


@functools.cache
def _client(kind: Any, pid: int, settings: str) -> Any:
    """One for each process and set of AWS settings: making one takes a good part of a second."""
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    limits = {"connect_timeout": 5, "read_timeout": 20, "max_pool_connections": MOST_AT_ONCE}
    # RemoteStore tries again. botocore's retries have no deadline, only a count and a quota.
    config = limits | {"retries": {"total_max_attempts": 1}} | configured
    options = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False}
    client = kind(config_kwargs=config, **options)
    client.retries, client.may_renew_at = 1, 0.0
    return client


def _response(error: BaseException) -> dict[str, Any]:
    """S3's answer behind an error of s3fs or botocore; empty if there was none."""
    for each in (error, error.__cause__):
        if isinstance(response := getattr(each, "response", None), dict):
            return response
    return {}


def _status(error: BaseException) -> int | None:
    return int(_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None


def _code(error: BaseException) -> str:
    return str(_response(error).get("Error", {}).get("Code"))
