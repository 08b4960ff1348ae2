"""Messages between ranks through the process group's key-value store.

Unlike a collective, it needs no other rank to take part, so a rank without a hook harms nobody.
"""

import os

import torch.distributed as dist

from smhook._messages import log


class Board:
    """One topic's keys, shared by each rank's n-th board on it. A store that is gone is empty."""

    def __init__(self, topic: str) -> None:
        self.rank: int = dist.get_rank()
        self.world_size: int = dist.get_world_size()
        self._group = dist.group.WORLD
        self._store: object = dist.distributed_c10d._get_default_store()
        self._prefix = f"smhook/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/"
        self._prefix += f"{self.add(f'boards/{self.rank}', 1)}/"

    @staticmethod
    def is_possible() -> bool:
        return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    @property
    def is_open(self) -> bool:
        return self._store is not None and dist.group.WORLD is self._group

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, and return its new value."""
        return int(self._ask("add", self._prefix + key, amount) or 0)

    def put(self, key: str, value: str) -> None:
        self._ask("set", self._prefix + key, value)

    def put_if_absent(self, key: str, value: str) -> None:
        """When this returns, every rank can see the key."""
        self._ask("compare_set", self._prefix + key, "", value)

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
        except RuntimeError as error:  # the rank that served it has finished
            log.debug("smhook: the process group's store is gone: %s", error)
            self._store = None
            return None
        return answer
