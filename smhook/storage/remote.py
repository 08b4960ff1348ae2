"""Object stores and other remote file systems, through fsspec."""

import asyncio
import contextlib
import copy
import functools
import os
import posixpath
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import fsspec
from fsspec.callbacks import Callback

from smhook._messages import nearest
from smhook.exceptions import StorageError
from smhook.storage import loop
from smhook.storage.store import Span, Store

T = TypeVar("T")
R = TypeVar("R")

MOST_AT_ONCE = 32
#: A transfer is given time for its bytes at this rate, beyond the time for an answer.
_SLOWEST_BYTES_PER_SEC = 50_000
_UPLOAD_SILENCE_SECS = 300.0
_SET_UP_SECS = 8.0


class RemoteStore(Store):
    """Failures come as StorageError, naming the URL; a missing file as FileNotFoundError."""

    def __init__(self, url: str) -> None:
        self.location = url
        # Messages, and so runs, must not show a password.
        self.url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url).rstrip("/")
        self._answer_secs, self._tries = 20.0, 5
        scheme = url.partition("://")[0].partition("::")[0]
        if scheme not in (known := {*fsspec.available_protocols(), *fsspec.registry}):
            hint = nearest(scheme, known)
            raise StorageError(f"{self.url} has the unknown scheme {scheme!r}. {hint}")
        with self._blaming(self.url, "opened"):
            self._pid, (self._fs, root) = os.getpid(), self._connect()
        self._root = root.rstrip("/") + "/"

    def limited(self, answer_secs: float, tries: int) -> "RemoteStore":
        store = copy.copy(self)
        store._answer_secs, store._tries = answer_secs, tries
        return store

    def sizes(self, folder: str, prefix: str = "") -> dict[str, int]:
        start = f"{folder}/{prefix}" if folder else prefix
        with self._blaming(self.url, "listed"):
            (found,) = self._each(self._list, [start], lambda _: 3_000_000)
        return {
            name.removeprefix(self._root): int(file["size"])
            for name, file in found.items()
            if name.startswith(self._root + start) and not name.endswith("/")
        }

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        return self.read_many([(path, start, 2**62 if end is None else end)])[0]

    def read_present(self, spans: Sequence[Span]) -> list[bytes | None]:
        with self._blaming(self.url_of(spans[0][0]) if len(spans) == 1 else self.url, "read"):
            return self._each(self._read, spans, _expected_bytes)

    def put(self, path: str, data: bytes) -> None:
        with self._blaming(self.url_of(path), "written"):
            self._each(lambda key: self._write(key, data), [self._key(path)], lambda _: len(data))

    def put_file(self, path: str, source: str, progressed: Callable[[], None]) -> None:
        progress = _Progress(progressed)
        size = os.path.getsize(source)
        silence = min(self._answer_secs + size / _SLOWEST_BYTES_PER_SEC, _UPLOAD_SILENCE_SECS)
        with self._blaming(self.url_of(path), "written"):
            upload = self._retrying(lambda: self._upload(self._key(path), source, progress), None)
            loop.run(upload, lambda: progress.at + silence * self._tries)

    def delete(self, paths: Iterable[str]) -> None:
        with self._blaming(self.url, "deleted from"):
            self._each(self._remove, [self._key(path) for path in paths])

    def check_writable(self) -> None:
        probe = f".smhook-probe-{secrets.token_hex(8)}"
        quick = self.limited(_SET_UP_SECS, tries=3)
        # Listed first, because some servers create a missing bucket at the first write.
        with self._blaming(self.url, "opened"):
            quick._each(quick._list, [f"{probe}/"])
        with self._blaming(self.url, "written"):
            quick._each(lambda key: quick._write(key, b""), [self._key(probe)])
        with contextlib.suppress(StorageError):  # recording needs no right to delete
            quick.delete([probe])

    # What differs between stores

    def _connect(self) -> tuple[Any, str]:
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        scheme = self.location.partition("://")[0]
        if "::" not in scheme and fsspec.get_filesystem_class(scheme).async_impl:
            options["asynchronous"] = True

        async def connect() -> tuple[Any, str]:
            system, root = await asyncio.to_thread(fsspec.url_to_fs, self.location, **options)
            return system, root

        return loop.run(connect(), self._deadline())

    async def _list(self, start: str) -> Any:
        """At least the files whose paths begin with `start`."""
        try:
            return await self._call("find", self._key(posixpath.dirname(start)), detail=True)
        except FileNotFoundError:
            return {}

    async def _read(self, span: Span) -> bytes | None:
        path, start, end = span
        key = self._key(path)
        try:
            if end - start > 2**30:  # a file system may allocate all that is asked for
                end = min(end, (await self._call("info", key))["size"])
            if end <= start:
                return b""
            return bytes(await self._call("cat_file", key, start=start, end=end))
        except FileNotFoundError:
            return None

    async def _write(self, key: str, data: bytes) -> None:
        await self._make_parent(key)
        await self._call("pipe_file", key, data)

    async def _upload(self, key: str, source: str, progress: Callback) -> None:
        await self._make_parent(key)
        await self._call("put_file", source, key, callback=progress)

    async def _remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self._call("rm_file", key)

    async def _make_parent(self, key: str) -> None:
        # The asynchronous ones are object stores, where this could create a bucket.
        if not self._fs.async_impl:
            await self._call("makedirs", posixpath.dirname(key), exist_ok=True)

    def _may_pass(self, error: Exception) -> bool:
        """Whether trying again can help."""
        return not isinstance(error, PermissionError | FileNotFoundError | FileExistsError)

    # Requests

    def _key(self, path: str) -> str:
        if ".." in path.split("/"):
            raise StorageError(f"{self.url_of(path)} leads out of the run.")
        return self._root + path

    async def _call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        if getattr(self._fs, "asynchronous", False):
            return await getattr(self._fs, f"_{method}")(*arguments, **options)
        return await asyncio.to_thread(getattr(self._fs, method), *arguments, **options)

    def _each(
        self,
        request: Callable[[T], Awaitable[R]],
        items: Sequence[T],
        bytes_of: Callable[[T], int] = lambda _: 0,
    ) -> list[R]:
        """One request for each item, many at a time. The first to fail for good ends them all."""
        if self._pid != os.getpid():  # a forked child cannot use its parent's connections
            self._pid, (self._fs, _) = os.getpid(), self._connect()
        results: dict[int, R] = {}
        waiting = iter(enumerate(items))

        async def work() -> None:
            for place, item in waiting:
                secs = self._answer_secs + bytes_of(item) / _SLOWEST_BYTES_PER_SEC
                results[place] = await self._retrying(functools.partial(request, item), secs)

        async def work_together() -> None:
            # A blocking client may not be safe for threads.
            most = MOST_AT_ONCE if self._fs.async_impl else 1
            tasks = [asyncio.ensure_future(work()) for _ in range(min(most, len(items)))]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        if items:
            loop.run(work_together())
        return [results[place] for place in range(len(items))]

    async def _retrying(self, request: Callable[[], Awaitable[R]], secs: float | None) -> R:
        began, failures = time.monotonic(), 0
        while True:
            try:
                return await asyncio.wait_for(request(), secs)
            except Exception as error:
                failures += 1
                is_late = time.monotonic() - began >= self._answer_secs
                if failures >= self._tries or is_late or not self._may_pass(error):
                    raise
            await asyncio.sleep(secrets.SystemRandom().uniform(0.05, 0.15) * 2**failures)

    def _deadline(self) -> Callable[[], float]:
        deadline = time.monotonic() + 2 * self._answer_secs
        return lambda: deadline

    @contextlib.contextmanager
    def _blaming(self, url: str, action: str) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Exception as error:
            is_silent = isinstance(error, TimeoutError | asyncio.TimeoutError)
            cause = "it does not answer" if is_silent else str(error) or type(error).__name__
            cause = " ".join(cause.replace(self.location, self.url).split()).rstrip(".")
            raise StorageError(f"{url} cannot be {action}: {cause}.") from error


class _Progress(Callback):  # type: ignore[misc]
    def __init__(self, progressed: Callable[[], None]) -> None:
        super().__init__()
        self.at = time.monotonic()
        self._progressed = progressed

    def relative_update(self, inc: int = 1) -> None:
        self.at = time.monotonic()
        self._progressed()


def _expected_bytes(span: Span) -> int:
    _, start, end = span
    return end - start if end - start < 2**60 else 3_000_000
