"""Merging a stream's small objects in tiers, so that their count does not follow time."""

from collections.abc import Callable
from typing import NamedTuple

from smhook.format import paths
from smhook.storage import Store

_FAN_IN = 16
#: An object of this size is left alone. It also bounds the memory held here.
LARGE_BYTES = 8 << 20
_WORTH_TIDYING = 4


class _Piece(NamedTuple):
    path: str
    tier: int
    data: bytes


class Merger:
    """Objects never change: a merged one gets a new name, and then its pieces are deleted.

    A request that fails, or that arrives late, can therefore leave only a redundant copy.
    """

    def __init__(
        self, store: Store, count: Callable[[str, int], None], notice: Callable[[str, str], None]
    ) -> None:
        self._store = store
        self._notice = notice
        self._count = count
        self._pieces: list[_Piece] = []

    def add(self, path: str, data: bytes | None) -> None:
        """Take note of the stream's next object; None for a large one. Never raises."""
        if data is None:
            self._seal()
            return
        self._pieces.append(_Piece(path, 0, data))
        if sum(len(piece.data) for piece in self._pieces) >= LARGE_BYTES:
            self._seal()
        while self._pieces:
            tier = self._pieces[-1].tier
            peers = sum(piece.tier <= tier for piece in self._pieces)
            if peers < _FAN_IN or not self._merge_last(peers, tier + 1):
                break

    def finish(self) -> None:
        if len(self._pieces) >= _WORTH_TIDYING:
            self._seal()

    def _seal(self) -> None:
        if len(self._pieces) > 1:
            self._merge_last(len(self._pieces), 0)
        self._pieces.clear()

    def _merge_last(self, count: int, tier: int) -> bool:
        pieces = self._pieces[-count:]
        data = b"".join(piece.data for piece in pieces)
        path = paths.merged(pieces[0].path, len(data))
        try:
            self._store.put(path, data)
        except OSError:
            return False
        self._pieces[-count:] = [_Piece(path, tier, data)]
        self._count(path, len(data))
        try:
            self._store.delete([piece.path for piece in pieces])
        except OSError as error:
            if isinstance(error.__cause__, PermissionError):
                self._notice("merging", f"{error} Steps are recorded, but merging frees no space.")
            return True
        for piece in pieces:
            self._count(piece.path, 0)
        return True
