"""Probes: what only the job can know, stored as a few numbers that a rule can judge anywhere."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from smhook.capture.backend import Backend
from smhook.capture.catalog import Entry
from smhook.capture.open_step import OpenStep
from smhook.capture.reporter import Reporter
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Array

_MOST_CHANGES = 32


class Probe:
    """Name one in a rule's `probes`. It runs on the steps on which `health` takes statistics."""

    def take(self, info: TensorInfo, tensor: Any) -> Any | None:
        """What to keep of a live tensor, if anything: itself, a slice, or a result of its own.

        The tensor is the framework's, on its device, and must not be changed.
        """
        return None

    def measure(self, taken: Mapping[str, Array]) -> Mapping[str, float]:
        """From all that was kept in a step, by name: numbers, each stored as `probe/<key>`."""
        return {}


class StepViewer:
    """Shows one step's tensors to some probes."""

    def __init__(self, reporter: Reporter, probes: Sequence[Probe]) -> None:
        self._reporter = reporter
        self._taken: list[tuple[Probe, dict[str, Array]]] = [(each, {}) for each in probes]

    def saw(self, step: OpenStep, entry: Entry, tensor: Any, backend: Backend) -> None:
        for probe, taken in self._taken if Kind.PROBE in step.plan.kinds else ():
            try:
                if (kept := probe.take(entry.info, backend.detached(tensor))) is not None:
                    step.on_host([kept], functools.partial(taken.__setitem__, entry.name), backend)
            except Exception as error:
                self._reporter.failed_in_background(f"the probe {type(probe).__name__}", error)

    def all_arrived(self, step: OpenStep) -> None:
        for probe, taken in self._taken:
            try:
                for key, value in probe.measure(dict(taken)).items() if taken else ():
                    step.probe(f"probe/{key}", value)
            except Exception as error:
                self._reporter.failed_in_background(f"the probe {type(probe).__name__}", error)
            taken.clear()


class FedProbe:
    """One that needs more than a step's tensors, so an adapter calls it: see `smhook.probes`.

    Readers load all notes, so these methods keep them rare.
    """

    def __init__(self) -> None:
        self._looks: Counter[object] = Counter()
        self._said: dict[object, tuple[int, object]] = {}

    def is_turn(self, key: object = None) -> bool:
        """True for the first 32 calls, then 16 times for each doubling."""
        looks = self._looks[key] = self._looks[key] + 1
        return looks % (1 << max(looks.bit_length() - 5, 0)) == 0

    def has_changed(self, state: object, key: object = None) -> bool:
        changes, said = self._said.get(key, (0, None))
        if state == said or changes >= _MOST_CHANGES:
            return False
        self._said[key] = (changes + 1, state)
        return True

    def note_change(self, step: OpenStep, kind: str, key: object = None, /, **state: Any) -> None:
        if self.has_changed(state, key):
            step.note(kind, **state)


def on_host(step: OpenStep, tensors: list[Any], use: Callable[..., None]) -> None:
    if all(isinstance(tensor, np.ndarray) for tensor in tensors):
        use(*tensors)
    else:
        step.on_host(tensors, use)
