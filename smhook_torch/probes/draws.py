"""Which random numbers a loader's workers draw.

A forked worker has a copy of each generator, and PyTorch reseeds only the global ones. Each worker
tells how its second batch moved them: the first may also set things up, alike in all workers.
"""

import contextlib
import itertools
import json
import mmap
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from smhook.adapter import Function, Patches
from smhook.exceptions import MissingFeature
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled

_SHARED = "_smhook_draws"
_BYTES, _MOST_GENERATORS, _MOST_OBJECTS, _MOST_ITEMS = 1024, 6, 300, 32
_GLOBAL: dict[str, Callable[[], object]] = {
    "numpy.random": np.random.get_state,
    "random": random.getstate,
    "torch": lambda: torch.get_rng_state().numpy(),
}


class Draw(NamedTuple):
    generator: str
    #: A checksum of its states before and after the batch, and one of the batch's indices.
    states: int
    indices: int
    worker: int

    @property
    def is_global(self) -> bool:
        return self.generator in _GLOBAL


def watch_workers(patches: Patches) -> None:
    with contextlib.suppress(MissingFeature):
        if _private.MapFetcher:
            patches.wrap(_private.WorkersIterator, "__init__", uncompiled(_start_workers))


def draws_of(iterator: Any) -> list[Draw]:
    """Those that its workers have told so far. Spawned workers tell none."""
    draws, shared = [], vars(iterator).get(_SHARED, b"")
    for start in range(0, len(shared), _BYTES):
        with contextlib.suppress(ValueError):  # not written yet
            draws += [Draw(*x) for x in json.loads(shared[start : start + _BYTES].rstrip(b"\0"))]
    return draws


def _start_workers(original: Function, iterator: Any, loader: Any, *more: Any) -> None:
    """The workers inherit a patch that this process has only while they start."""
    batches = itertools.count(1)

    def fetch(fetch_batch: Function, fetcher: Any, indices: Any) -> Any:
        if (worker := get_worker_info()) is None or next(batches) != 2:
            return fetch_batch(fetcher, indices)
        readers, before = {}, {}
        with contextlib.suppress(Exception):  # a worker has no hook to report to
            readers = _GLOBAL | dict(itertools.islice(_generators(fetcher), _MOST_GENERATORS))
            before = {name: pickle.dumps(read()) for name, read in readers.items()}
        batch = fetch_batch(fetcher, indices)
        with contextlib.suppress(Exception):
            asked = zlib.crc32(repr(indices).encode())
            moved = [
                Draw(name[-80:], zlib.crc32(state + after), asked, worker.id)
                for name, state in before.items()
                if (after := pickle.dumps(readers[name]())) != state
            ]
            start = worker.id * _BYTES
            shared[start : start + _BYTES] = json.dumps(moved).encode().ljust(_BYTES, b"\0")
        return batch

    with Patches() as patches:
        if _SHARED not in vars(iterator):
            with contextlib.suppress(OSError):
                shared = vars(iterator)[_SHARED] = mmap.mmap(-1, _BYTES * loader.num_workers)
                patches.wrap(_private.MapFetcher, "fetch", fetch)
        original(iterator, loader, *more)


def _generators(fetcher: Any) -> Iterator[tuple[str, Callable[[], object]]]:
    """Those that the dataset, its transforms and their modules hold, with a reader of each."""
    waiting = deque([("dataset", fetcher.dataset), ("collate_fn", fetcher.collate_fn)])
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value = waiting.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | str | int | float):
            continue
        seen.add(id(value))
        if read := _reader(value):
            yield name, read
        elif isinstance(value, list | tuple):
            waiting += ((f"{name}[{at}]", x) for at, x in enumerate(value[:_MOST_ITEMS]))
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            waiting += ((f"{name}.{key}", x) for key, x in attributes.items())
            owner = value if isinstance(value, FunctionType) else type(value)
            if (module := sys.modules.get(owner.__module__)) and id(module) not in seen:
                seen.add(id(module))
                waiting += (each for each in vars(module).items() if _reader(each[1]))


def _reader(value: Any) -> Callable[[], object] | None:
    kind = type(value)
    if kind is np.random.Generator:
        return lambda: value.bit_generator.state
    if kind is torch.Generator and value.device.type == "cpu":
        return lambda: value.get_state().numpy()
    if kind is np.random.RandomState:
        return lambda: value.get_state(legacy=False)
    return value.getstate if kind is random.Random else None
