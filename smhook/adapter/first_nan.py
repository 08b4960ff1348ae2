"""The first NaN or infinity: when it is news, where to look for it, and how it is recorded."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.backend import fresh_memory
from smhook.capture.catalog import Entry
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.probes import Probes
from smhook.values.info import Kind
from smhook.values.names import Origin

#: Tensors in execution order, each with its entry if it has one.
Suspects = Iterable[tuple[Entry | None, Any]]

MOST_INCIDENTS = 3  # in an attempt
#: Up to so many values are quicker to copy than to reduce.
SMALL = 4096


class Blame(NamedTuple):
    """Where it arose. `detail` is a sentence for the finding."""

    origin: Origin
    tensor: str | None = None
    layer: str | None = None
    layer_type: str | None = None
    detail: str | None = None

    @classmethod
    def on(cls, origin: Origin, entry: Entry | None) -> "Blame":
        if entry is None:
            return cls(origin)
        layer = (None, None) if origin == "batch" else (entry.info.layer, entry.info.layer_type)
        sentence = f"The loss and gradients were finite, and then {entry.name} was not."
        return cls(origin, entry.name, *layer, sentence if origin == "update" else None)

    @classmethod
    def on_gradient(cls, bad: Iterable[Entry]) -> "Blame":
        """The one nearest to the loss, which the backward pass reached first."""
        return cls.on("backward", max(bad, key=lambda entry: entry.info.order or 0))

    def record(self, step: OpenStep, **more: Any) -> None:
        Probes.non_finite(step, **self._asdict(), **more)


class FirstNaN(Listener):
    """What follows from a NaN is no news, so a spell of bad steps is one incident."""

    def __init__(self, recorder: Recorder) -> None:
        self._backend = recorder.backend
        self.attempt_began()
        recorder.listeners.add([self])

    def attempt_began(self) -> None:
        self.incidents, self._is_in_spell = 0, False

    @property
    def has_budget(self) -> bool:
        return self.incidents < MOST_INCIDENTS

    @property
    def is_on_watch(self) -> bool:
        return self.has_budget and not self._is_in_spell

    def is_news(self, is_bad: bool) -> bool:
        """Tell it of each step. True if the step is an incident, which is then counted."""
        is_news, self._is_in_spell = is_bad and self.is_on_watch, is_bad
        self.incidents += is_news
        return is_news

    def in_forward_pass(
        self, batch: Suspects, weights: Suspects, outputs: Suspects, is_unexplained: bool = False
    ) -> Blame | None:
        """Searches in the order of cause and effect. `outputs` is read only if need be.

        An infinity may be a mask's, so it is blamed only if it does harm. In the batch, that is
        taken to be so if the NaN `is_unexplained` by anything after the outputs.
        """
        given = [(entry, *self.count_bad(tensor)) for entry, tensor in batch]
        for entry, nans, infinities in given:
            if nans or (infinities and (entry is None or entry.info.kind is Kind.LABEL)):
                return Blame.on("batch", entry)
        for entry, tensor in weights:
            if self.is_bad(tensor):
                return Blame.on("weights", entry)
        harm = _first_harm([(entry, *self.count_bad(tensor)) for entry, tensor in outputs])
        for entry, _, infinities in given if harm or is_unexplained else ():
            if infinities:
                return Blame.on("batch", entry)
        return harm

    def is_bad(self, tensor: Any) -> bool:
        return tensor is not None and any(self.count_bad(tensor))

    def count_bad(self, tensor: Any) -> tuple[int, int]:
        """NaNs and infinities. This waits for the device."""
        backend = self._backend
        dtype, shape = backend.describe(tensor)
        if "float" not in dtype:
            return 0, 0
        if math.prod(shape) > SMALL:
            ((nans, infinities),) = backend.fetch([backend.reduce([tensor], ("nans", "infs"))])[0]
            return int(nans), int(infinities)
        (array,) = backend.fetch(backend.snapshot([tensor], fresh_memory))
        if np.isfinite(array).all():
            return 0, 0
        return int(np.isnan(array).sum()), int(np.isinf(array).sum())


def _first_harm(counts: Sequence[tuple[Entry | None, int, int]]) -> Blame | None:
    for index, (entry, nans, infinities) in enumerate(counts):
        spreads = all(any(later[1:]) for later in counts[index + 1 : index + 2])
        if nans or (infinities and spreads):
            return Blame.on("forward", entry)
    return None
