"""Which of `health`'s looks also keep a histogram of each weight and gradient."""

from collections.abc import Sequence
from typing import Any

from smhook.capture.backend import Backend
from smhook.capture.catalog import HEALTH, Entry
from smhook.capture.plan import Plan
from smhook.model.mode import Mode
from smhook.values.info import Kind, Spec

_KINDS = frozenset({Kind.WEIGHT, Kind.BIAS, Kind.GRADIENT})
_FLOATS = ("float", "bfloat")
#: After steps 0 and 100. Readers load all notes, so the steps between grow with the run.
_EARLY, _STEPS_APART, _SHARE_APART = 100, 500, 0.1


class Histograms:
    def __init__(self) -> None:
        self._attempt, self._latest, self._next = -1, -1, 0

    def is_due(self, attempt: int, mode: Mode, step: int) -> bool:
        """Asked on a look. It stays true for the rest of that step."""
        if mode not in (Mode.TRAIN, Mode.GLOBAL):
            return False
        if step >= self._next or attempt != self._attempt:
            later = max(step - step % _STEPS_APART + _STEPS_APART, int(step * (1 + _SHARE_APART)))
            self._attempt, self._latest = attempt, step
            self._next = _EARLY if step < _EARLY else later
        return step == self._latest


def samples_of(
    items: Sequence[tuple[Entry, Any, Spec]], plan: Plan, backend: Backend
) -> dict[str, Any]:
    """By name. A tensor that is saved whole needs none, and a shard would pass for the whole."""
    return {
        entry.name: sample
        for entry, tensor, spec in items
        if entry.info.kind in _KINDS and HEALTH in entry.info.collections and not entry.info.shard
        if (request := plan.request(entry)) and not request.whole
        if spec.dtype.startswith(_FLOATS) and 0 not in spec.shape
        if (sample := backend.sample(tensor)) is not None
    }
