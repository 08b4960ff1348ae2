"""Finding what the script never handed to the hook."""

import contextlib
import gc
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def live_instances(kind: type[T]) -> list[T]:
    """This takes tens of milliseconds, so a job does it a few times at most."""
    kinds, pending = set(), [kind]
    while pending:
        kinds.add(each := pending.pop())
        pending += type.__subclasses__(each)
    identities = set(map(id, kinds))
    return [found for found in gc.get_objects() if id(type(found)) in identities]


def running_in(error: BaseException) -> list[Any]:
    """The objects whose methods were running when the error was raised, outermost first."""
    return [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]


class Loaders:
    """Asks the process's loaders of a type, of which `sizes` gives batch size and examples."""

    def __init__(self, kind: type[Any], sizes: Callable[[Any], tuple[int, int]]) -> None:
        self._kind, self._sizes = kind, sizes
        self._last: Callable[[], object] = lambda: None

    def counter_for(self, batch: Any) -> Callable[[int], float | None] | None:
        """The `count` for `Probes.batch`. A loader makes a new tensor each time."""
        is_new = self._last() is not batch
        # MXNet's arrays take no weak reference.
        self._last = weakref.ref(batch) if hasattr(batch, "__weakref__") else lambda: batch
        return self._count if is_new else None

    def _count(self, rows: int) -> float | None:
        counts = []
        for each in live_instances(self._kind):
            with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
                batch_size, examples = self._sizes(each)
                if rows == min(batch_size, examples):
                    counts.append(examples / rows)
        return 1 if 1 in counts else max(counts, default=None)
