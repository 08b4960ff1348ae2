"""Evidence that a batch which keeps coming is not all of the data."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any


class Loaders:
    """Asks the process's loaders of a type, of which `sizes` gives batch size and examples."""

    def __init__(self, kind: type, sizes: Callable[[Any], tuple[int, int]]) -> None:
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
        for each in gc.get_objects():
            if issubclass(type(each), self._kind):
                with contextlib.suppress(AttributeError, TypeError, NotImplementedError):
                    batch_size, examples = self._sizes(each)
                    if rows == min(batch_size, examples):
                        counts.append(examples / rows)
        return 1 if 1 in counts else max(counts, default=None)
