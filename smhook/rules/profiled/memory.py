"""Whether memory leaks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from smhook._messages import human_bytes
from smhook.profiler import stored
from smhook.profiler.reading import Place, read_columns
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount
from smhook.rules.profiled.recent import FROM_PROFILE, ProfileRule
from smhook.values.step import Step

_SCALARS = {stored.MEMORY: "resident memory", stored.DEVICE_MEMORY: "memory held by tensors"}
_LEAST_POINTS, _MOST_POINTS = 10, 512
_WARM_UP, _PARTS = 0.2, 4
_STEPS_BETWEEN_VERDICTS = 5000
_value = itemgetter(0)


class _Floor:
    """A series of any length, as the lowest value in each of a bounded number of stretches."""

    def __init__(self) -> None:
        self.points: list[tuple[float, Place]] = []
        self._stretch = self._in_last = 1

    def add(self, value: float, place: Place) -> None:
        points = self.points
        if self._in_last < self._stretch:
            self._in_last += 1
            points[-1] = min(points[-1], (value, place), key=_value)
            return
        if len(points) == _MOST_POINTS:
            points[:] = [min(pair, key=_value) for pair in zip(*[iter(points)] * 2, strict=True)]
            self._stretch *= 2
        points.append((value, place))
        self._in_last = 1


@dataclass
class MemoryGrowth(ProfileRule):
    """Memory keeps growing after the job has warmed up, in the process or on its accelerator.

    Its floor must rise through each quarter of the run, so that neither one jump, nor a cache
    that fills, nor garbage that is collected now and then, is taken for a leak.
    """

    needs = f"{_LEAST_POINTS} readings of memory, {FROM_PROFILE}"

    #: It must grow by `min_bytes`, and by `increase` percent or `bytes_per_step`.
    min_bytes: Amount = 16_000_000
    increase: Amount = 10.0
    bytes_per_step: Amount = 100_000

    def start(self) -> None:
        self._series: dict[tuple[str, str], _Floor] = defaultdict(_Floor)
        self._judged_at: int | None = None

    def observe(self, step: Step) -> Iterator[Finding]:
        readings = [(what, step.scalars[x]) for x, what in _SCALARS.items() if x in step.scalars]
        if stored.GPUS in step.tensors:
            gpus = read_columns([step], stored.GPUS)
            pairs = zip(gpus["index"].tolist(), gpus["memory_used_bytes"].tolist(), strict=True)
            readings += [(f"memory on GPU {index:.0f}", used) for index, used in pairs]
        for what, value in readings:
            self._series[step.worker, what].add(value, Place.of(step))
        if self._judged_at is None:
            self._judged_at = step.global_step
        elif step.global_step - self._judged_at >= _STEPS_BETWEEN_VERDICTS:
            self._judged_at = step.global_step
            yield from self.conclude()

    def conclude(self) -> Iterator[Finding]:
        for (worker, what), series in self._series.items():
            if len(series.points) < _LEAST_POINTS:
                continue
            self.has_data = True
            points = series.points[int(_WARM_UP * len(series.points)) :]
            parts = np.array_split(np.arange(len(points)), _PARTS)
            floors = [min((points[index] for index in part), key=_value) for part in parts]
            rises = np.diff([value for value, _ in floors])
            (low, first), (high, last) = floors[0], floors[-1]
            if rises.min() <= 0.4 * rises.mean() or rises.sum() <= 0:
                continue
            rate = (high - low) / max(last.global_step - first.global_step, 1)
            growth = rate * (points[-1][1].global_step - series.points[0][1].global_step)
            is_notable = growth >= low * self.increase / 100 or rate >= self.bytes_per_step
            if growth >= self.min_bytes and is_notable:
                yield self.finding(
                    first.as_step(),
                    f"{worker}'s {what} grows by {human_bytes(rate)} a step: from "
                    f"{human_bytes(low)} here to {human_bytes(points[-1][0])} at global step "
                    f"{points[-1][1].global_step}.",
                    "Look for what the loop keeps from each step: a list of outputs, or a loss "
                    "that is summed without .item() or .detach() and so holds its graph.",
                )
