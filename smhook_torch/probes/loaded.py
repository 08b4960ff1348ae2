"""Which examples of a DataLoader's dataset a batch holds.

A trainer may read ahead of the model, so a batch is recognised by its values, never by its turn.
"""

import functools
import numbers
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smhook.adapter import Function, Patch, Patches, Recorder
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced

_MOST_BATCHES, _READ_AHEAD = 64, 3
_MOST_BYTES = 2 << 20
_EARLIER_BATCHES, _MOST_INDICES = 4, 256


class Loaded(NamedTuple):
    """One batch that a loader gave."""

    iterator: int
    #: Its number within the epoch.
    position: int
    #: What the loader's sampler gave for it.
    sampled: Any

    def indices(self) -> list[int] | None:
        sampled = self.sampled.tolist() if hasattr(self.sampled, "tolist") else self.sampled
        if not isinstance(sampled, Sequence):
            return None
        given = [x.tolist() if isinstance(x, Tensor) else x for x in sampled]
        # Other keys, such as paths or texts, might be training data.
        are_numbers = all(isinstance(each, numbers.Integral) for each in given)
        return list(map(int, given)) if are_numbers else None


class LoadedBatches:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._patches = Patches(end_at_fork=True)
        self._is_on = False
        #: By iterator and position, the indices of batches that have been asked for.
        self._asked: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
        self._given: deque[Loaded] = deque(maxlen=2 * _MOST_BATCHES)
        #: The first and last tensor of each that may be yet to train on, if they are small.
        self._witnesses: deque[tuple[Loaded, list[Tensor]]] = deque(maxlen=_MOST_BATCHES)

    def step_is_over(self) -> None:
        """A worker's tensor holds a file descriptor, so few are kept. The first call begins it."""
        while len(self._witnesses) > _READ_AHEAD:
            self._witnesses.popleft()
        if not self._is_on:
            self._is_on, kind = True, _private.LoaderIterator
            for name, follow in (
                (_private.next_index.__name__, self._was_sampled),
                ("__next__", self._was_given),
            ):
                self._patches.replace(kind, name, functools.partial(self._wrap, follow))

    def stop(self) -> None:
        self._is_on = False
        self._patches.undo()
        self._witnesses.clear()

    def find(self, tensors: Sequence[Tensor], rows: int) -> Loaded | None:
        """The one recent batch from which one of these came, whole or shifted by a token."""
        for ours in (x.detach().cpu().reshape(rows, -1) for x in tensors if not x.numel() % rows):
            found = [
                batch
                for batch, witnesses in list(self._witnesses)
                if any(_holds(each, ours) for each in witnesses)
            ]
            if len(found) == 1:
                return found[0]
        return None

    def leading_up_to(self, first: Loaded, last: Loaded) -> list[dict[str, Any]]:
        """As JSON data."""
        positions = range(first.position - _EARLIER_BATCHES, last.position + 1)
        own = [x for x in list(self._given) if x.iterator == last.iterator]
        return [
            {"position": position, "indices": (batch.indices() or [])[:_MOST_INDICES]}
            for position, batch in {x.position: x for x in own if x.position in positions}.items()
        ]

    def _wrap(
        self, follow: Callable[[Any, Any], None], original: Function, patch: Patch
    ) -> Function:
        """Not behind `recorder.guard`, since a loader may be read on any thread."""

        @untraced
        def follow_safely(iterator: Any, result: Any) -> None:
            try:
                follow(iterator, result)
            except Exception as error:
                self._recorder.failed_in_background("following a loader", error)

        def call(iterator: Any) -> Any:
            result = original(iterator)
            if patch.is_on:
                follow_safely(iterator, result)
            return result

        return uncompiled(call)

    def _was_sampled(self, iterator: Any, sampled: Any) -> None:
        if not _private.loader_workers(iterator):
            self._asked[iterator] = {_private.batches_given(iterator): sampled}
        elif _private.is_in_order(iterator):
            self._asked.setdefault(iterator, {})[_private.batches_asked(iterator)] = sampled

    def _was_given(self, iterator: Any, batch: Any) -> None:
        position = _private.batches_given(iterator) - 1
        loaded = Loaded(id(iterator), position, self._asked.get(iterator, {}).pop(position, None))
        if not isinstance(batch, list | tuple):
            batch = list(batch.values()) if isinstance(batch, Mapping) else [batch]
        ends = batch if len(batch) < 3 else (batch[0], batch[-1])
        self._given.append(loaded)
        self._witnesses.append((loaded, [each for each in ends if _is_small(each)]))


def _is_small(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return is_dense and value.nbytes <= _MOST_BYTES


def _holds(witness: Tensor, ours: Tensor) -> bool:
    rows, width = ours.shape
    if not (witness.dim() and len(witness) == rows and ours.numel()):
        return False
    theirs = witness.detach().cpu().reshape(rows, -1).to(ours.dtype)
    starts = range(theirs.shape[1] - width + 1) if theirs.shape[1] <= width + 1 else ()
    return any(torch.equal(theirs[:, start : start + width], ours) for start in starts)
