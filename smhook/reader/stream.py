"""Reading a stream by offset, whichever segments hold it."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from smhook.format import frames, paths
from smhook.format.index import Index
from smhook.storage import Store
from smhook.storage.store import Span

SCAN_BYTES = 16 << 20
_WORTH_READING_THROUGH = 256 << 10
_BATCH_BYTES = 32 << 20


class Segment(NamedTuple):
    start: int
    end: int
    path: str


def without_overlaps(segments: Iterable[Segment]) -> list[Segment]:
    """A merged segment stands for the pieces that it covers, which may not be deleted yet.
    Any other ends where the next begins: what lies beyond is left from a failed write."""
    kept: list[Segment] = []
    for segment in sorted(segments, key=lambda x: (x.start, -x.end)):
        if kept and segment.start < kept[-1].end:
            if segment.end <= kept[-1].end and paths.is_merged(kept[-1].path):
                continue
            kept[-1] = kept[-1]._replace(end=segment.start)
        kept.append(segment)
    return [segment for segment in kept if segment.end > segment.start]


class StepStream:
    def __init__(self, store: Store, writer: str) -> None:
        self._store = store
        self._writer = writer
        self._segments: list[Segment] = []
        self._starts: list[int] = []
        #: Pieces that were fetched together with other workers'. Each serves once.
        self.read_ahead: dict[Span, bytes | None] = {}

    @property
    def end(self) -> int:
        return self._segments[-1].end if self._segments else 0

    def set_segments(self, segments: Iterable[Segment]) -> None:
        self._segments = without_overlaps(segments)
        self._starts = [segment.start for segment in self._segments]

    def list_again(self) -> None:
        listed = self._store.sizes(f"{paths.STEPS}/{self._writer}")
        self.set_segments(
            Segment(name.start, name.start + size, path)
            for path, size in listed.items()
            if (name := paths.parse_segment(path)) and not name.is_index
        )

    def is_unbroken(self, start: int, end: int) -> bool:
        return sum(stop - first for _, first, stop in self.pieces(start, end)) == end - start

    def place(self, offset: int) -> tuple[str, int]:
        """A file's URL and the offset in it, for a message."""
        place = bisect.bisect_right(self._starts, offset) - 1
        if place < 0:
            return self._store.url_of(paths.segment(paths.STEPS, self._writer, 0)), offset
        start, _, path = self._segments[place]
        return self._store.url_of(path), offset - start

    def scan(self, index: Index, limit: int) -> bool:
        """Add some more of the records before `limit` to the index; False if there are none."""
        start, size = index.end, SCAN_BYTES
        while start < limit:
            data = self.read(start, min(limit, start + size))
            index.scan(data)
            if index.end > start:
                return True
            if len(data) < size:
                return self._pass_over_cut(index, data, limit)
            size *= 4
        return False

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

    def pieces(self, start: int, end: int) -> Iterator[Span]:
        """The stretches of files that hold these bytes, up to the first hole."""
        place = bisect.bisect_right(self._starts, start) - 1
        while 0 <= place < len(self._segments) and start < end:
            base, stop, path = self._segments[place]
            if not base <= start < stop:
                return
            yield path, start - base, min(stop, end) - base
            start, place = stop, place + 1

    def _pass_over_cut(self, index: Index, rest: bytes, limit: int) -> bool:
        """A record is unfinished. If anything sound follows, it is damage and no mere tail."""
        start, found = index.end, frames.next_sound(rest)
        later = [at for at in self._starts if at >= start + max(len(rest), 1)][:1]
        later += [limit] if limit < self.end else []
        later += [] if found is None else [start + found]
        if later:
            index.damage.append((start, "it is cut short, or its length is wrong"))
            index.end = min(later)
        return bool(later)

    def _read_groups(self, groups: list[list[tuple[int, int]]]) -> Iterator[memoryview]:
        outer = [(group[0][0], group[-1][1]) for group in groups]
        for group, (base, _), data in zip(groups, outer, self._read_all(outer), strict=True):
            for start, end in group:
                if end - base <= len(data):
                    yield memoryview(data)[start - base : end - base]
                else:  # there is a hole in the group
                    yield memoryview(self.read(start, end))

    def _read_all(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        for tries_left in (3, 2, 1, 0):
            pieces = [list(self.pieces(*span)) for span in spans]
            wanted = [piece for each in pieces for piece in each]
            found = {x: self.read_ahead.pop(x) for x in wanted if x in self.read_ahead}
            rest = [piece for piece in wanted if piece not in found]
            found.update(zip(rest, self._store.read_present(rest), strict=True))
            if None not in found.values() or not tries_left:
                break
            self.list_again()  # they were merged into a larger segment since the listing
        return [_joined(each, found) for each in pieces]


def _joined(pieces: list[Span], found: dict[Span, bytes | None]) -> bytes:
    """Up to the first piece that is missing or short."""
    parts = []
    for piece in pieces:
        parts.append(data := found[piece] or b"")
        if len(data) < piece[2] - piece[1]:
            break
    return b"".join(parts)
