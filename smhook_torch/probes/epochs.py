"""What a loader's epochs have in common, from the first batches of its first few."""

import contextlib
import math
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import data

from smhook.adapter import Mode, Recorder, Scope, names, users_line
from smhook_torch import _private
from smhook_torch.probes.draws import Draw, draws_of
from smhook_torch.tensors.shards import is_ordinary

_EPOCH = "_smhook_epoch"
_BATCHES, _EPOCHS, _MOST_LOADERS = 16, 5, 16
_MOST_VALUES, _FEWEST_VALUES, _MOST_MEMBERS = 4096, 24, 2_000_000
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_OF_ALL = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)


@dataclass
class _Loader:
    """A script may make a new loader for each epoch, so this goes by the dataset."""

    examples: int | None
    batches: int | None
    #: The sampler or dataset that was asked to shuffle, and whether it has `set_epoch`.
    shuffler: str | None
    wants_epoch: bool
    #: The dataset within any subsets, its length, and the indices that lead into it.
    base: weakref.ref[Any] | None
    length: int | None
    selections: list[Any]
    epochs: int = 0
    latest: "_Epoch | None" = None
    draws: dict[tuple[str, int], tuple[Draw, int]] = field(default_factory=dict)
    overlap: dict[str, int] | None = None


@dataclass
class _Epoch:
    loader: _Loader
    earlier: "_Epoch | None"
    #: The position of the first batch that was seen, and that up to which they are watched.
    first: int
    until: int
    #: The steps of training so far, as those two batches came.
    began: int
    reached: int
    orders: dict[int, tuple[int, int]] = field(default_factory=dict)
    contents: list[int] = field(default_factory=list)
    #: How many epochs in a row before it had its order.
    repeats: int = 0


class Epochs:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._loaders: dict[object, _Loader] = {}
        self._training: _Loader | None = None
        self._newest: _Epoch | None = None
        self._said: set[str] = set()
        self.batches_in_a_step = 1

    def saw(
        self, iterator: Any, position: int, indices: list[int] | None, parts: Sequence[Any]
    ) -> int:
        """Gives the position from which the epoch's batches are of no interest."""
        now, workers = self._recorder.next_step(Mode.TRAIN), _private.loader_workers(iterator)
        epoch: _Epoch | None = vars(iterator).get(_EPOCH)
        if epoch is None or not position:
            epoch = self._newest = vars(iterator)[_EPOCH] = self._begin(iterator, position, now)
        if epoch.loader.epochs > _EPOCHS:
            return 1
        epoch.reached, size = now, len(indices or ())
        is_stream = isinstance(_private.dataset_of(iterator), data.IterableDataset)
        if (workers > 1 or is_stream) and (content := _checksum(parts)) is not None:
            epoch.contents.append(content)
            epoch.orders.update({position: (content, _FEWEST_VALUES)} if is_stream else {})
        if indices:
            epoch.orders[position] = (hash(tuple(indices)), size)
        # Between two batches of validation, training stands still or goes on for many steps.
        if 0 < now - epoch.began <= position - epoch.first:
            self._training = epoch.loader
            self._compare_order(epoch)
            if workers:
                self._compare_workers(epoch, workers, draws_of(iterator))
        return epoch.until

    def has_new_dataset(self) -> bool:
        """At an epoch's first batch. Datasets of about one size may be shards of a single one."""
        before, now = self._training, self._newest
        if not (before and before.examples and now and now.loader.examples):
            return False
        return not math.isclose(before.examples, now.loader.examples, rel_tol=0.1)

    def known(self) -> dict[str, Any]:
        """For `Probes.validation`, in a step of evaluation."""
        training, epoch = self._training, self._newest
        known: dict[str, Any] = {"examples": training and training.examples}
        if epoch is not None and epoch.began == self._recorder.next_step(Mode.TRAIN):
            known["batches"] = epoch.loader.batches
            if training is not None and epoch.loader.overlap is None:
                epoch.loader.overlap = _overlap(training, epoch.loader)
            known["exact"] = epoch.loader.overlap
        return known

    def _begin(self, iterator: Any, position: int, now: int) -> _Epoch:
        dataset, sampler = _private.dataset_of(iterator), _private.index_sampler(iterator)
        samplers = _chain(sampler)
        key = (id(dataset), _length(dataset), _length(sampler), *map(type, samplers))
        if (loader := self._loaders.pop(key, None)) is None:
            loader = _describe(dataset, samplers)
        self._loaders = dict([*self._loaders.items(), (key, loader)][-_MOST_LOADERS:])
        loader.epochs += 1
        earlier, watched = loader.latest, max(_BATCHES, 2 * _private.loader_workers(iterator) + 1)
        if earlier is not None:
            earlier.earlier = None
        until = max(earlier.until if earlier else 0, position + watched)
        loader.latest = _Epoch(loader, earlier, position, until, now, now)
        return loader.latest

    def _compare_order(self, epoch: _Epoch) -> None:
        earlier, loader = epoch.earlier, epoch.loader
        # Two loaders that are read side by side may be meant to agree.
        if not (loader.shuffler and earlier and earlier.began < earlier.reached <= epoch.began):
            return
        pairs = [(x, earlier.orders[at]) for at, x in epoch.orders.items() if at in earlier.orders]
        is_same = all(new == old for new, old in pairs)
        is_sure = sum(new[1] for new, _ in pairs) >= _FEWEST_VALUES
        epoch.repeats = earlier.repeats + 1 if is_same and is_sure else 0
        first = max(earlier.began - math.ceil(earlier.first / self.batches_in_a_step), 0)
        # A search for the learning rate, or a second stage, may begin with the same seed.
        was_whole = (epoch.began - first + 1) * self.batches_in_a_step >= (loader.batches or np.inf)
        if epoch.repeats >= (1 if loader.wants_epoch and was_whole else 2):
            facts = {"by": loader.shuffler, "wants_epoch": loader.wants_epoch}
            self._say("order", first=first, again=epoch.began, **facts)

    def _compare_workers(self, epoch: _Epoch, workers: int, draws: list[Draw]) -> None:
        contents, loader = epoch.contents, epoch.loader
        twins = sum(new == old for new, old in zip(contents[1:], contents, strict=False))
        if workers > 1 and 0.4 * len(contents) <= twins < len(contents) - 1 and twins >= 4:
            self._say("workers", workers=workers, batches=len(contents), twins=twins)
        for draw in draws:
            other, number = loader.draws.setdefault(draw[:2], (draw, loader.epochs))
            # A dataset may seed its own generator from each index, and so make fixed data.
            if other.indices != draw.indices or (draw.is_global and number != loader.epochs):
                self._say(
                    "draws", generator=draw.generator, in_one_epoch=other.worker != draw.worker
                )

    def _say(self, what: str, **facts: Any) -> None:
        # Every rank's loader has the same fault, and a large job must not say so for each.
        if what not in self._said and self._recorder.scope is Scope.ALL:
            self._said.add(what)
            recorder, facts["line"] = self._recorder, users_line()

            def note() -> None:
                if recorder.step is not None:
                    recorder.step.note(names.REPEATS, what=what, **facts)

            recorder.errands.append(note)  # a loader may be read on another thread


def _chain(sampler: Any) -> list[Any]:
    """A sampler, and those that it wraps."""
    chain: list[Any] = []
    while sampler is not None and len(chain) < 4:
        chain.append(sampler)
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner
    return chain


def _length(sized: Any) -> int | None:
    """A stream's may take a pass over it, so it is not asked."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return None if isinstance(sized, data.IterableDataset) else len(sized)
    return None


def _describe(dataset: Any, samplers: list[Any]) -> _Loader:
    is_stream, inner = isinstance(dataset, data.IterableDataset), samplers[-1]
    asked = (
        each
        for each in ([dataset] if is_stream else samplers)
        if isinstance(each, _RANDOM) or getattr(each, "shuffle", None) is True
    )
    shuffler, examples = next(asked, None), _length(dataset)
    selections, base = [], None
    if isinstance(inner, data.SubsetRandomSampler | list | range):
        selections.append(getattr(inner, "indices", inner))
        examples = len(selections[0])
    while type(dataset) is data.Subset:
        selections.append(dataset.indices)
        dataset = dataset.dataset
    # Another sampler may keep to a part of the dataset.
    if type(inner) in (*_OF_ALL, data.SubsetRandomSampler, list, range):
        with contextlib.suppress(TypeError):
            base = weakref.ref(dataset)
    name = None if shuffler is None else type(shuffler).__name__
    sizes = examples, _length(samplers[0])
    return _Loader(*sizes, name, hasattr(shuffler, "set_epoch"), base, _length(dataset), selections)


def _overlap(training: _Loader, held: _Loader) -> dict[str, int]:
    """Of two parts of one dataset, by their indices. So it holds whatever the augmentation."""
    old, new = (each.base and each.base() for each in (training, held))
    length = held.length or _MOST_MEMBERS
    is_alike = old is not None and type(old) is type(new) and training.length == length
    # A dataset is often made twice, to give each part a transform of its own.
    is_split = (training.examples or 0) + (held.examples or 0) == length
    if not (is_alike and held.selections and length < _MOST_MEMBERS and (old is new or is_split)):
        return {}
    trained, validated = (np.zeros(length, bool) for _ in range(2))
    for members, loader in ((trained, training), (validated, held)):
        places = np.arange(length)
        try:
            for selection in reversed(loader.selections):
                places = places[np.asarray(selection)]
        except (IndexError, TypeError):  # its keys are no positions
            return {}
        members[places] = True
    counts = {"trained": trained, "rows": validated, "shared": trained & validated}
    return {name: int(members.sum()) for name, members in counts.items()}


def _checksum(parts: Sequence[Any]) -> int | None:
    checksum = count = 0
    for each in parts:
        if is_ordinary(each) and each.is_cpu and each.is_contiguous() and not each.is_quantized:
            values = each.detach().view(-1)[:: each.numel() // _MOST_VALUES | 1].clone()
            checksum = zlib.crc32(values.view(torch.uint8).numpy().tobytes(), checksum)
            count += len(values)
    return checksum if count >= _FEWEST_VALUES else None
