"""Messages between ranks through the process group's key-value store.

Unlike a collective, it needs no other rank to take part, so a rank without a hook harms nobody.
"""

import os

import torch.distributed as dist

from smhook_torch import _private


class GroupChannel:
    """One topic's keys, shared by each rank's n-th channel on it. A store that is gone is empty."""

    period = 1

    def __init__(self, topic: str) -> None:
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self._group = dist.group.WORLD
        self._store: object = _private.group_store()
        self._prefix = f"smhook/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/"
        self._prefix += f"{self._ask('add', f'{self._prefix}channels/{self.rank}', 1)!r}/"
        self._signed: set[str] = set()

    @staticmethod
    def is_possible() -> bool:
        is_group = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        return is_group and _private.group_store is not None

    @property
    def is_open(self) -> bool:
        return self._store is not None and dist.group.WORLD is self._group

    def sign(self, key: str, is_signed: bool) -> None:
        if is_signed != (key in self._signed):
            self._signed ^= {key}
            self._ask("add", self._prefix + key, 1 if is_signed else -1)

    def count(self, key: str) -> int:
        """Once the rank that served the store has left, there is nobody to wait for."""
        count = self._ask("add", self._prefix + key, 0)
        return self.world_size if count is None else int(count)

    def put(self, key: str, text: str) -> None:
        self._ask("set", self._prefix + key, text)
        self._ask("check", [self._prefix + key])  # `set` returns before the others can see it

    def get(self, key: str) -> str | None:
        """Never waits for the key."""
        if not self._ask("check", [self._prefix + key]):
            return None
        value = self._ask("get", self._prefix + key)
        return value.decode() if isinstance(value, bytes) else None

    def _ask(self, method: str, *arguments: object) -> int | bytes | None:
        if not self.is_open:
            return None
        try:
            answer: int | bytes | None = getattr(self._store, method)(*arguments)
        except RuntimeError:  # the rank that served it has finished
            self._store = None
            return None
        return answer
