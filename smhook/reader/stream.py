"""Reading a stream by offset, whichever segments hold it."""

import bisect
from collections.abc import Iterator, Sequence

from smhook.format import paths
from smhook.storage import Store
from smhook.storage.store import Span

_WORTH_READING_THROUGH = 256 << 10
_BATCH_BYTES = 32 << 20


class StepStream:
    """Segments may overlap while small ones are being merged; then the later one is right."""

    def __init__(self, store: Store, writer: str) -> None:
        self._store = store
        self._writer = writer
        self._starts: list[int] = []
        self._ends: list[int] = []
        self.read_ahead: dict[Span, bytes | None] = {}

    @property
    def end(self) -> int:
        return max(self._ends, default=0)

    def set_segments(self, sizes: dict[int, int]) -> None:
        self._starts = sorted(sizes)
        self._ends = [start + sizes[start] for start in self._starts]

    def next_start(self, offset: int) -> int | None:
        """The start of the first segment after `offset`."""
        place = bisect.bisect_right(self._starts, offset)
        return self._starts[place] if place < len(self._starts) else None

    def place(self, offset: int) -> str:
        """File and offset in it, for a message."""
        start = self._starts[max(0, bisect.bisect_right(self._starts, offset) - 1)]
        return f"{self._store.url_of(self._path(start))} at offset {offset - start}"

    def read(self, start: int, end: int) -> bytes:
        """The bytes from `start` to `end`, or as far as segments cover them without a hole."""
        return self._read_all([(start, end)])[0]

    def read_records(self, spans: Sequence[tuple[int, int]]) -> Iterator[memoryview]:
        """The bytes of each of these ascending spans. Near ones share a request."""
        groups: list[list[tuple[int, int]]] = []
        size = 0
        for start, end in spans:
            if size >= _BATCH_BYTES:
                yield from self._read_groups(groups)
                groups, size = [], 0
            if groups and 0 <= start - groups[-1][-1][1] <= _WORTH_READING_THROUGH:
                size += end - groups[-1][-1][1]
                groups[-1].append((start, end))
            else:
                size += end - start
                groups.append([(start, end)])
        yield from self._read_groups(groups)

    def _read_groups(self, groups: list[list[tuple[int, int]]]) -> Iterator[memoryview]:
        outer = [(group[0][0], group[-1][1]) for group in groups]
        for group, (base, _), data in zip(groups, outer, self._read_all(outer), strict=True):
            for start, end in group:
                yield memoryview(data)[start - base : end - base]

    def _read_all(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        for tries_left in (2, 1, 0):
            pieces = [list(self.pieces(*span)) for span in spans]
            try:
                data = iter(self._store.read_many([span for each in pieces for span in each]))
                break
            except FileNotFoundError:  # merged into a larger segment since the listing
                if not tries_left:
                    raise
                self._list_again()
        return [b"".join([next(data) for _ in each]) for each in pieces]

    def pieces(self, start: int, end: int) -> Iterator[Span]:
        while start < end:
            place = bisect.bisect_right(self._starts, start) - 1
            following = self._starts[place + 1] if place + 1 < len(self._starts) else end
            while place >= 0 and self._ends[place] <= start:
                place -= 1
            if place < 0:
                return
            base, stop = self._starts[place], min(end, self._ends[place], following)
            yield self._path(base), start - base, stop - base
            start = stop

    def _list_again(self) -> None:
        listed = self._store.sizes(f"{paths.STEPS}/{self._writer}")
        names = ((paths.parse_segment(path), size) for path, size in listed.items())
        self.set_segments({name.start: size for name, size in names if name and not name.is_index})

    def _path(self, start: int) -> str:
        return paths.segment(paths.STEPS, self._writer, start)
