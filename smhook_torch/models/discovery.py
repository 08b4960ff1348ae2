"""Finding the optimizers and compiled wrappers that the user never handed to the hook."""

import gc
from typing import TypeVar

T = TypeVar("T")


def live_instances(kind: type[T]) -> list[T]:
    """This takes tens of milliseconds, so a job does it a few times at most."""
    kinds, pending = set(), [kind]
    while pending:
        kinds.add(each := pending.pop())
        pending += type.__subclasses__(each)
    identities = set(map(id, kinds))
    return [found for found in gc.get_objects() if id(type(found)) in identities]
