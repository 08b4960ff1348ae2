"""Whether memory leaks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from smhook._messages import human_bytes
from smhook.profiler import stored
from smhook.profiler.reading import Place, read_columns
from smhook.rules.finding import MEMORY_GROWTH, Finding, Severity
from smhook.rules.parameters import Amount
from smhook.rules.profiled.recent import ProfileRule
from smhook.rules.trends import KINDS, LEAST_POINTS, Readings, Trend, readings_in
from smhook.values.names import MEMORY
from smhook.values.step import Step

_SCALARS = {stored.MEMORY: "resident memory", stored.DEVICE_MEMORY: "memory held by tensors"}
_STEPS_BETWEEN_VERDICTS = 5000
#: Far from the limit, less than this is not worth a word unless a profile was asked for.
_NOTABLE_BYTES = 200_000_000
LEAK_ADVICE = (
    "Look for what the loop keeps from each step: a list of outputs, or a loss that is summed "
    "without .item() or .detach() and so holds its graph."
)


@dataclass
class MemoryGrowth(ProfileRule):
    """Memory keeps growing after the job has warmed up: in the process, its container or its GPU.

    Until it ends, a cache that fills looks like a leak. So without a profile it is a warning only
    once the limit is near.
    """

    name = MEMORY_GROWTH
    needs = f"{LEAST_POINTS} readings of memory, which take 5 s of steps, or less with profile=True"

    #: It must grow by `min_bytes`, and by `increase` percent or `bytes_per_step`.
    min_bytes: Amount = 16_000_000
    increase: Amount = 10.0
    bytes_per_step: Amount = 100_000

    def start(self) -> None:
        self._profiled: dict[tuple[str, str], Readings] = defaultdict(Readings)
        self._judged_at: int | None = None

    def observe(self, step: Step) -> Iterator[Finding]:
        readings = [(what, step.scalars[x]) for x, what in _SCALARS.items() if x in step.scalars]
        if stored.GPUS in step.tensors:
            gpus = read_columns([step], stored.GPUS)
            pairs = zip(gpus["index"].tolist(), gpus["memory_used_bytes"].tolist(), strict=True)
            readings += [(f"memory on GPU {index:.0f}", used) for index, used in pairs]
        for what, value in readings:
            self._profiled[step.worker, what].add(value, Place.of(step))
        if self._judged_at is None:
            self._judged_at = step.global_step
        elif step.global_step - self._judged_at >= _STEPS_BETWEEN_VERDICTS:
            self._judged_at = step.global_step
            yield from self._judge_profile()

    def conclude(self) -> list[Finding]:
        notes = self.base_trial._timeline.notes(MEMORY) if self.base_trial else []
        watched = readings_in(x for x in notes if x.attempt == self.attempt)
        self.has_data |= any(len(x.points) >= LEAST_POINTS for x in watched.values())
        found = [*self.near_the_limit(watched), *self._judge_profile()]
        return found or [
            self._finding(worker, KINDS[kind], trend, "info", readings)
            for (worker, kind), readings in watched.items()
            if (trend := self._leak(readings)) and trend.growth >= _NOTABLE_BYTES
        ]

    def near_the_limit(self, watched: dict[tuple[str, str], Readings]) -> Iterator[Finding]:
        """Those whose growth has taken two thirds of the room that they had."""
        for (worker, kind), readings in watched.items():
            least = max(2 * readings.room, self.min_bytes)
            may_be = len(readings.points) >= LEAST_POINTS and readings.points[-1].value >= least
            if may_be and (trend := readings.latest()) and trend.growth >= least:
                yield self._finding(worker, KINDS[kind], trend, "warning", readings)

    def _judge_profile(self) -> Iterator[Finding]:
        for (worker, what), readings in self._profiled.items():
            self.has_data |= len(readings.points) >= LEAST_POINTS
            if trend := self._leak(readings):
                yield self._finding(worker, what, trend, "warning")

    def _leak(self, readings: Readings) -> Trend | None:
        points = readings.points
        if len(points) < LEAST_POINTS or (trend := readings.overall()) is None:
            return None
        growth = trend.rate * (points[-1].step - points[0].step)
        is_large = growth >= trend.first.value * self.increase / 100
        is_notable = is_large or trend.rate >= self.bytes_per_step
        return trend if growth >= self.min_bytes and is_notable else None

    def _finding(
        self, worker: str, what: str, trend: Trend, severity: Severity, of: Readings | None = None
    ) -> Finding:
        message = f"{worker}'s {what} grows {trend}."
        if of is not None:
            end = trend.last.step + of.room / trend.rate
            message += f" The {human_bytes(of.room)} that are left last until about step {end:.0f}."
        return self.finding(trend.first.place.as_step(), message, LEAK_ADVICE, severity=severity)
