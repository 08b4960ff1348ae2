"""A Ray Train worker, as seen from inside it. Ray is never imported for this.

Ray has no public way to name a `fit`, or to hear of a worker's end from the training function, so
this reads its internals. `ci/ray` tests them against the real library.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import psutil

from smhook.cluster.worker import Launch, Worker


def _context() -> Any:
    """None outside a worker."""
    module = sys.modules.get("ray.train.v2._internal.execution.context")
    return getattr(module, "_train_context", None)


def ray_worker() -> Worker | None:
    """A `fit` has one controller, and each start of its workers has one actor to meet at."""
    if (context := _context()) is None:
        return None
    launch = Launch()
    with contextlib.suppress(AttributeError):
        start = context.execution_context.synchronization_actor._actor_id.hex()
        launch = Launch((start,), None, True, context.controller_actor._actor_id.hex())
    return Worker(context.get_world_rank(), context.get_world_size(), "Ray Train", launch)


def driver_name() -> str | None:
    """The same for the workers of all the fits of one driver."""
    with contextlib.suppress(AttributeError):
        if _context() is not None:
            runtime = sys.modules["ray"].get_runtime_context()
            return f"ray-{runtime.get_session_name()}-{runtime.get_job_id()}"
    return None


@contextlib.contextmanager
def out_of_scratch_folder() -> Iterator[None]:
    """Go back, for a moment, to where Ray was started: it moves workers to a temporary folder."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError, psutil.Error):
            scratch = _context().storage_context.local_working_directory
            if os.path.samefile(scratch, "."):
                os.chdir(psutil.Process(os.getppid()).cwd())
                stack.callback(os.chdir, scratch)
        yield


def watch_end(on_return: Callable[[], None], on_shutdown: Callable[[], None]) -> None:
    """Ray kills its workers, so that no exit handler runs. These two stand in for one.

    `on_return` runs on the training function's thread, with its error still being handled, before
    Ray hears of either. `on_shutdown` has a few seconds, and the function may still be running.
    """
    if (context := _context()) is None:
        return
    runner = context.execution_context.training_thread_runner
    outcomes = runner._exc_queue

    def put(outcome: object) -> None:
        try:
            if threading.current_thread() is runner._thread:
                on_return()
        finally:
            outcomes.put(outcome)

    runner._exc_queue = SimpleNamespace(put=put, get=outcomes.get)
    for actor in sys.modules["ray._private.worker"].global_worker.actors.values():
        actor._callbacks.append(SimpleNamespace(before_worker_shutdown=on_shutdown))
