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
from smhook.exceptions import StorageError, StoreBusy
from smhook.storage import loop
from smhook.storage.store import Span, Store

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound="RemoteStore")

MOST_AT_ONCE = 32
#: A transfer is given time for its bytes at this rate, beyond the time for an answer.
_SLOWEST_BYTES_PER_SEC = 50_000
_UPLOAD_SILENCE_SECS = 300.0
_SET_UP_SECS = 8.0
_LONGEST_PAUSE_SECS = 2.0


class Busy(OSError):
    """The store asks to be tried later."""


def is_busy_status(status: object) -> bool:
    return isinstance(status, int) and (status in (408, 429) or (status >= 500 and status != 501))


class RemoteStore(Store):
    """Failures come as StorageError, naming the URL; a missing file as FileNotFoundError."""

    def __init__(self, url: str) -> None:
        self.location = url
        # Messages, and so runs, must not show a password.
        self.url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url).rstrip("/")
        self._answer_secs, self._tries, self._busy_secs = 20.0, 5, 20.0
        scheme = url.partition("://")[0].partition("::")[0]
        if scheme not in (known := {*fsspec.available_protocols(), *fsspec.registry}):
            hint = nearest(scheme, known)
            raise StorageError(f"{self.url} has the unknown scheme {scheme!r}. {hint}")
        with self._blaming(self.url, "opened"):
            self._pid, (self._fs, root) = os.getpid(), self._connect()
        self._root = root.rstrip("/") + "/"

    def limited(self: S, answer_secs: float, tries: int, busy_secs: float | None = None) -> S:
        store = copy.copy(self)
        store._answer_secs, store._tries = answer_secs, tries
        store._busy_secs = answer_secs if busy_secs is None else busy_secs
        return store

    def sizes(self, folder: str, prefix: str = "") -> dict[str, int]:
        start = f"{folder}/{prefix}" if folder else prefix
        with self._blaming(self.url, "listed"):
            found = self._list(start)
        return {
            name.removeprefix(self._root): size
            for name, size in found.items()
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

        async def send() -> None:
            await self._make_parent(key := self._key(path))
            await self._call("put_file", source, key, callback=progress)

        with self._blaming(self.url_of(path), "written"):
            loop.run(self._retrying(send, None), lambda: progress.at + silence * self._tries)

    def delete(self, paths: Iterable[str]) -> None:
        with self._blaming(self.url, "deleted from"):
            self._each(self._remove, [self._key(path) for path in paths])

    def check_writable(self, must_delete: bool = False) -> None:
        probe = f".smhook-probe-{secrets.token_hex(8)}"
        quick = self.limited(_SET_UP_SECS, tries=4)
        # Listed first, because some servers create a missing bucket at the first write.
        with self._blaming(self.url, "opened"):
            quick._list(probe)
        with self._blaming(self.url, "written"):
            quick._each(lambda key: quick._write(key, b""), [self._key(probe)])
        try:
            quick.delete([probe])
        except StorageError as error:
            if not must_delete:  # recording alone needs no right to delete
                return
            if not isinstance(error.__cause__, PermissionError):
                raise
            raise StorageError(f"{error} Or leave out overwrite and max_bytes.") from error

    # What differs between stores

    def _connect(self) -> tuple[Any, str]:
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        scheme = self.location.partition("://")[0]
        if "::" not in scheme and fsspec.get_filesystem_class(scheme).async_impl:
            options["asynchronous"] = True
        connecting = asyncio.to_thread(fsspec.url_to_fs, self.location, **options)
        system, root = loop.run(connecting, self._deadline())
        return system, root

    def _list(self, start: str) -> dict[str, int]:
        """Key and size of at least the files whose paths begin with `start`."""
        try:
            (found,) = self._each(
                lambda folder: self._call("find", folder, detail=True),
                [self._key(posixpath.dirname(start))],
                lambda _: 3_000_000,
            )
        except FileNotFoundError:
            return {}
        return {name: int(file["size"]) for name, file in found.items()}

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

    async def _remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            await self._call("rm_file", key)

    async def _make_parent(self, key: str) -> None:
        # The asynchronous ones are object stores, where this could create a bucket.
        if not self._fs.async_impl:
            await self._call("makedirs", posixpath.dirname(key), exist_ok=True)

    def _is_busy(self, error: Exception) -> bool:
        """Whether the store answered, and asked to be tried later."""
        return any(is_busy_status(getattr(error, x, 0)) for x in ("status", "status_code", "code"))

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
        at_once: int = MOST_AT_ONCE,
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
            most = at_once if self._fs.async_impl else 1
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
        """Throttling is tried again until a deadline, and other failures a few times."""
        began, failures, pause = time.monotonic(), 0, 0.1
        busy_until: float | None = None
        while True:
            try:
                return await asyncio.wait_for(request(), secs)
            except Exception as error:
                now = time.monotonic()
                if isinstance(error, Busy) or self._is_busy(error):
                    busy_until = busy_until or now + self._busy_secs
                    is_over = now >= busy_until
                elif self._may_pass(error):
                    failures += 1
                    is_over = failures >= self._tries or now - began >= self._answer_secs
                else:
                    raise
                if is_over and busy_until:
                    raise Busy(str(error) or "it is busy") from error
                if is_over:
                    raise
            pause = min(2 * pause, _LONGEST_PAUSE_SECS)
            wait = pause * secrets.SystemRandom().uniform(0.25, 1.0)
            await asyncio.sleep(min(wait, busy_until - now) if busy_until else wait)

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
            kind = StoreBusy if isinstance(error, Busy) else StorageError
            raise kind(f"{url} cannot be {action}: {cause}.") from error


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
