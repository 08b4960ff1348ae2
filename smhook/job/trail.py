"""The path that a few of a training's weights took, by which its checkpoints are known again."""

import base64
import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from smhook.format.records import MALFORMED
from smhook.values.statistics import Floats

NOTE = "weights"
TENSORS, VALUES_EACH = 16, 8

#: Weights that have nothing to do with a trail score this well less than once in 10,000 times.
_BEYOND_CHANCE = -16.0
_FEWEST_TO_SEE_A_JUMP = 5
_MOST_STRIDES = 3
_MOST_HANDED_ON = 200


class Sample(NamedTuple):
    train_step: int
    #: How many updates the optimizer had counted, if it counts.
    updates: int | None
    #: VALUES_EACH of each tensor, with NaN for those that it lacks.
    values: Floats


class Trail:
    """The first sample is the origin: weights that the training did not make."""

    def __init__(self, names: Sequence[str] = (), samples: Iterable[Sample] = ()) -> None:
        self.names = list(names)
        self.samples = list(samples)

    @classmethod
    def from_notes(cls, notes: Iterable[Mapping[str, Any]]) -> "Trail":
        trail = cls()
        for data in notes:
            with contextlib.suppress(*MALFORMED):
                trail.names = trail.names or [str(name) for name in data["names"]]
                for step, updates, text in data["samples"]:
                    values = np.frombuffer(base64.b64decode(text), "<f4").astype(np.float64)
                    values = values.reshape(len(trail.names) * VALUES_EACH)
                    trail.samples.append(Sample(int(step), updates and int(updates), values))
        return trail

    def to_note(self, start: int) -> dict[str, Any]:
        """The samples from number `start` on."""
        rows = [
            [step, updates, base64.b64encode(values.astype("<f4").tobytes()).decode()]
            for step, updates, values in self.samples[start:]
        ]
        return {"samples": rows} if start else {"names": self.names, "samples": rows}

    def thinned(self) -> "Trail":
        older, newer = self.samples[:-_MOST_HANDED_ON], self.samples[-_MOST_HANDED_ON:]
        return Trail(self.names, older[:: math.ceil(len(older) / _MOST_HANDED_ON) or 1] + newer)

    def nearest(self, values: Floats, is_expected: bool = False) -> Sample | None:
        """The sample that these weights are near, if they lie on the trail.

        Where other evidence says that they do, a model too small to rule out chance passes too.
        """
        if len(self.samples) < 2:
            return None
        scores, counts = self._scores(values)
        best = int(scores.argmin())
        limit = 0.0 if is_expected else min(_BEYOND_CHANCE, counts[best] * math.log(0.5))
        return self.samples[best + 1] if scores[best] < limit else None

    @np.errstate(invalid="ignore")  # weights may be infinite
    def was_left(self, values: Floats, train_step: int) -> bool:
        """Whether a model that was on the trail has been given other weights."""
        if len(self.samples) < _FEWEST_TO_SEE_A_JUMP:
            return False
        scores, counts = self._scores(values)
        if not (counts.any() and (scores[counts > 0] > 0).all()):
            return False
        # A short path that doubles back scores as badly, but it goes on in strides as before.
        recent = self.samples[-4:]
        stride = max(
            np.nansum(abs(b.values - a.values)) / max(b.train_step - a.train_step, 1)
            for a, b in itertools.pairwise(recent)
        )
        reach = _MOST_STRIDES * stride * max(train_step - recent[-1].train_step, 1)
        is_back = np.array_equal(values, self.samples[0].values, equal_nan=True)
        return is_back or bool(np.nansum(abs(values - recent[-1].values)) > reach)

    def _scores(self, values: Floats) -> tuple[Floats, Floats]:
        """For each later sample: the log of how far the weights are from it, against how far both
        are from the origin, summed over the values that tell anything; and the count of those.

        Value by value, so that no tensor's scale matters. Unrelated weights score above 0.
        """
        origin, *later = (sample.values for sample in self.samples)
        others = np.array(later)
        with np.errstate(all="ignore"):
            ratios = abs(values - others) / np.minimum(abs(values - origin), abs(others - origin))
            logs = np.log(ratios.clip(1e-8, 100))
        return np.nansum(logs, axis=1), np.isfinite(logs).sum(axis=1)
