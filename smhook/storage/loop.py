"""The thread on which requests to object stores run."""

import asyncio
import concurrent.futures
import functools
import os
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class _Loop(asyncio.SelectorEventLoop):
    """Works at exit too. Python's thread pools are shut down before `atexit` handlers run,
    and asyncio would use one to look up a host name."""

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., T], *args: Any
    ) -> "asyncio.Future[T]":
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def work() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(func(*args))
                except Exception as error:
                    result.set_exception(error)

        try:
            threading.Thread(target=work, name="smhook-lookup", daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread at exit
            work()
        return asyncio.wrap_future(result, loop=self)


@functools.cache
def _loop_of(pid: int) -> _Loop:
    # A forked child shares an epoll set, and could take its parent's sockets out of it at exit.
    loop = _Loop(getattr(selectors, "PollSelector", selectors.DefaultSelector)())
    # Callers get every error. What is left is "unclosed session", of clients kept until exit.
    loop.set_exception_handler(lambda loop, context: None)
    threading.Thread(target=loop.run_forever, name="smhook-requests", daemon=True).start()
    return loop


_starting = threading.RLock()


def run(coroutine: Coroutine[Any, Any, T], deadline: Callable[[], float] | None = None) -> T:
    """The coroutine's result. It is cancelled once the monotonic clock passes `deadline()`."""
    with _starting:
        loop = _loop_of(os.getpid())
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        while deadline and not concurrent.futures.wait([future], 0.5).done:
            if time.monotonic() > deadline():
                raise TimeoutError("it does not answer")
        return future.result()
    finally:
        future.cancel()
