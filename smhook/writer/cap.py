"""`max_bytes`: keeping a run within a size by removing its oldest whole tensors."""

from collections.abc import Callable

from smhook._messages import human_bytes
from smhook.format import paths
from smhook.storage import Store

_SEGMENTS_PER_SHARE = 8
#: For run.json and the other small files that no writer counts.
_SPARE_BYTES = 512


class SizeCap:
    """Workers that all write have equal shares, and each looks after its own rank's files of
    every attempt. So they need not talk, and the store is listed only once."""

    def __init__(self, store: Store, max_bytes: int, notice: Callable[[str, str], None]) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._notice = notice
        self._place: tuple[int, int] | None = None
        self._is_listed = False
        self._sizes: dict[str, int] = {}
        self._total = _SPARE_BYTES

    @property
    def segment_bytes(self) -> int:
        return self._share // _SEGMENTS_PER_SHARE

    @property
    def _share(self) -> int:
        return self._max_bytes // (self._place[1] if self._place else 1)

    def begin(self, rank: int, writers: int) -> None:
        """Nothing is removed until the first step has shown who writes."""
        self._place = (rank % writers, writers)

    def count(self, path: str, size: int) -> None:
        """Take note of a file's size; 0 for one that is gone."""
        self._total += size - self._sizes.pop(path, 0)
        if size:
            self._sizes[path] = size

    def enforce(self) -> list[str]:
        """Remove the oldest tensor segments beyond the share, and return their paths."""
        if self._place is None:
            return []
        if not self._is_listed:
            self._count_earlier_files(*self._place)
        excess = self._total - self._share
        if excess <= 0:
            return []
        evicted = []
        for path in sorted(filter(paths.is_tensors, self._sizes)):
            if excess > 0:
                evicted.append(path)
                excess -= self._sizes[path]
        self._remove(evicted)
        if excess > 0:
            self._notice(
                "max_bytes:exceeded",
                "The scalars and statistics alone exceed max_bytes. "
                "They are kept; whole tensors are not.",
            )
        return evicted

    def _remove(self, evicted: list[str]) -> None:
        if not evicted:
            return
        try:
            self._store.delete(evicted)
        except OSError as error:
            self._notice("max_bytes:failed", f"max_bytes cannot be held: {error}")
            raise
        for path in evicted:
            self.count(path, 0)
        self._notice(
            "max_bytes:reached",
            f"The run has reached max_bytes ({human_bytes(self._max_bytes)}): "
            "from now on its oldest whole tensors are removed.",
        )

    def _count_earlier_files(self, slot: int, writers: int) -> None:
        for folder in paths.FOLDERS:
            for path, size in self._store.sizes(folder).items():
                if paths.is_own(path) and paths.rank_in(path) % writers == slot:
                    self.count(path, size)
        self._is_listed = True
