"""Which examples of a DataLoader's dataset a batch holds.

A trainer may read ahead of the model, so a batch is recognised by its values, never by its turn.
"""

import numbers
from collections import UserDict, deque
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from smhook.adapter import Function, Patch, Patches, Recorder
from smhook_torch import _private
from smhook_torch.models.compiler import uncompiled, untraced
from smhook_torch.probes.draws import watch_workers
from smhook_torch.probes.epochs import Epochs
from smhook_torch.tensors.shards import is_ordinary

_MOST_BATCHES, _READ_AHEAD = 64, 3
#: What is kept of a batch: so many tensors, of up to this size.
_MOST_PARTS, _MOST_BYTES = 4, 1 << 20
#: Attributes that an iterator is given.
_ASKED, _TRAIL = "_smhook_asked", "_smhook_trail"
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
        given: list[Any] = [x.tolist() if isinstance(x, Tensor) else x for x in sampled]
        # Other keys, such as paths or texts, might be training data.
        are_numbers = all(isinstance(each, numbers.Integral) for each in given)
        return list(map(int, given)) if are_numbers else None


class LoadedBatches:
    """It runs for every batch, so it keeps plain tuples, and reads them only at a spike."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._patches = Patches(end_at_fork=True)
        self._is_on = False
        self._given: deque[tuple[int, int, Any]] = deque(maxlen=2 * _MOST_BATCHES)
        #: Those that may be yet to train on, each with as much of it as is small.
        self._witnesses: deque[tuple[tuple[int, int, Any], Any]] = deque()
        self._meet, self._watch = untraced(self._meet_iterator), untraced(self._watch_epoch)
        self.epochs = Epochs(recorder)

    def expect(self, batches: int) -> None:
        """So many make a step. A worker's tensor holds a file descriptor, so no more are kept."""
        self._witnesses = deque(self._witnesses, min(batches, _MOST_BATCHES) + _READ_AHEAD)
        self.epochs.batches_in_a_step = batches
        if not self._is_on:
            self._is_on, kind = True, _private.LoaderIterator
            self._patches.replace(kind, _private.next_index.__name__, _wrap_ask)
            self._patches.replace(kind, "__next__", self._wrap_next)
            watch_workers(self._patches)

    def stop(self) -> None:
        self._is_on = False
        self._patches.undo()
        self._witnesses.clear()

    def find(self, tensors: Sequence[Tensor], rows: int) -> Loaded | None:
        """The one recent batch from which one of these came, whole or shifted by a token."""
        for ours in (x.detach().cpu().reshape(rows, -1) for x in tensors if not x.numel() % rows):
            found = [
                Loaded(*given)
                for given, batch in list(self._witnesses)
                if any(_is_small(each) and _holds(each, ours) for each in _parts_of(batch))
            ]
            if len(found) == 1:
                return found[0]
        return None

    def leading_up_to(self, first: Loaded, last: Loaded) -> list[dict[str, Any]]:
        """As JSON data."""
        positions = range(first.position - _EARLIER_BATCHES, last.position + 1)
        own = [Loaded(*each) for each in list(self._given) if each[0] == last.iterator]
        return [
            {"position": position, "indices": (batch.indices() or [])[:_MOST_INDICES]}
            for position, batch in {x.position: x for x in own if x.position in positions}.items()
        ]

    def _wrap_next(self, original: Function, patch: Patch) -> Function:
        small_parts = untraced(_small_parts)

        def give(iterator: Any) -> Any:
            batch, state = original(iterator), iterator.__dict__
            if patch.is_on and (trail := state.get(_TRAIL) or self._meet(iterator, batch)):
                position = state[_private.GIVEN] - 1
                self._given.append(given := (id(iterator), position, trail[0].pop(position, None)))
                self._witnesses.append((given, batch if trail[1] else small_parts(batch)))
                if position < trail[2]:
                    trail[2] = self._watch(iterator, Loaded(*given), batch)
            return batch

        return uncompiled(give)

    def _meet_iterator(self, iterator: Any, batch: Any) -> Any:
        """Its trail: the indices asked for, by position; whether its batches are small; and the
        position up to which `epochs` is shown them.
        """
        state = vars(iterator)
        try:
            is_told = not _private.loader_workers(iterator) or (
                _private.is_in_order(iterator) and _private.batches_asked(iterator)
            )
            parts = _parts_of(batch)
            is_small = len(parts) <= _MOST_PARTS and all(map(_is_small, parts))
            if _private.GIVEN in state:
                state[_TRAIL] = [state.setdefault(_ASKED, {}) if is_told else {}, is_small, inf]
            if not is_told:
                state[_ASKED] = None
        except Exception as error:
            self._recorder.failed_in_background("following a loader", error)
        return state.get(_TRAIL)

    def _watch_epoch(self, iterator: Any, given: Loaded, batch: Any) -> int:
        try:
            parts = _parts_of(batch)[:_MOST_PARTS]
            return self.epochs.saw(iterator, given.position, given.indices(), parts)
        except Exception as error:
            self._recorder.failed_in_background("following a loader", error)
            return 0


def _wrap_ask(original: Function, patch: Patch) -> Function:
    def ask(iterator: Any) -> Any:
        sampled, state = original(iterator), iterator.__dict__
        if patch.is_on and (asked := state.setdefault(_ASKED, {})) is not None:
            asked[state.get(_private.ASKED, state.get(_private.GIVEN))] = sampled
        return sampled

    return uncompiled(ask)


def _parts_of(batch: Any) -> Sequence[Any]:
    if isinstance(batch, list | tuple):
        return batch
    return list(batch.values()) if isinstance(batch, dict | UserDict) else [batch]


def _small_parts(batch: Any) -> list[Tensor]:
    return [each for each in _parts_of(batch)[:_MOST_PARTS] if _is_small(each)]


def _is_small(value: Any) -> bool:
    return is_ordinary(value) and value.nbytes <= _MOST_BYTES


def _holds(witness: Tensor, ours: Tensor) -> bool:
    rows, width = ours.shape
    if not (witness.dim() and len(witness) == rows and ours.numel()):
        return False
    theirs = witness.detach().cpu().reshape(rows, -1).to(ours.dtype)
    starts = range(theirs.shape[1] - width + 1) if theirs.shape[1] <= width + 1 else ()
    return any(torch.equal(theirs[:, start : start + width], ours) for start in starts)
