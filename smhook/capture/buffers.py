"""Reused memory for snapshots. Fresh pages cost several times the copy that fills them."""

import threading
from collections.abc import Iterable

import numpy as np

from smhook.values.statistics import Array

_WORTH_REUSING = 128 << 10


class BufferPool:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._free: dict[int, list[Array]] = {}
        self._free_bytes = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> Array:
        if size >= _WORTH_REUSING:
            with self._lock:
                if self._free.get(size):
                    self._free_bytes -= size
                    return self._free[size].pop()
        return np.empty(size, np.uint8)

    def give_back(self, buffers: Iterable[Array]) -> None:
        with self._lock:
            for buffer in buffers:
                if not _WORTH_REUSING <= buffer.size <= self._max_bytes:
                    continue
                while self._free_bytes + buffer.size > self._max_bytes:
                    oldest = next(iter(self._free))
                    self._free_bytes -= oldest * len(self._free.pop(oldest))
                self._free.setdefault(buffer.size, []).append(buffer)
                self._free_bytes += buffer.size

    def clear(self) -> None:
        with self._lock:
            self._free.clear()
            self._free_bytes = 0
