"""Rules on steps that stall, workers that lag, and jobs that are slow to start."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from smhook.profiler import stored
from smhook.profiler.phases import PHASE_NAMES, Phase
from smhook.profiler.reading import Timing, duration
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Count, Share
from smhook.rules.profiled.recent import FROM_PROFILE, ProfileRule, RecentSteps, seconds_of
from smhook.values.statistics import Floats
from smhook.values.step import Step

_PHASES = len(PHASE_NAMES)
_MAD_TO_SIGMA = 1.4826
#: For this many steps after loader workers start, a wait may be one of them starting.
_STARTING_STEPS = 4

_STALLS = {
    Phase.DATA_WAIT: "Look for slow samples or a stalling store; more prefetching hides them.",
    Phase.FORWARD: "Look for inputs of unusual size, and for recompilation on new shapes.",
    Phase.BACKWARD: "Look for inputs of unusual size, and for waits on other workers.",
    Phase.OPTIMIZER: "Look for an optimizer that does periodic work, and for swapping.",
    Phase.OTHER: "Look for checkpoints, logging or garbage collection in the loop.",
}


@dataclass
class StepOutlier(RecentSteps):
    """A few steps take far longer than the rest, and cost a notable share of the time."""

    needs = f"10 steps, {FROM_PROFILE}"
    least_steps = 9

    #: An outlier is this many robust deviations above the median, `factor` times the median,
    #: and `min_excess_ms` longer than it.
    stddev: Amount = 5.0
    factor: Amount = 3.0
    min_excess_ms: Amount = 100.0
    #: The share of all time that outliers must cost. Fewer than `n_outliers` must also cost
    #: as much as that many would at the least.
    threshold: Share = 0.05
    n_outliers: Count = 3

    def judge(self, recent: Mapping[str, Sequence[Timing]]) -> Iterator[Finding]:
        self.has_data = True
        found = [each for timings in recent.values() if (each := self._outliers(timings))]
        if found:
            yield max(found, key=lambda each: each[0])[1]

    def _outliers(self, timings: Sequence[Timing]) -> tuple[float, Finding] | None:
        seconds = seconds_of(timings)[:, :_PHASES]
        seconds[:, Phase.SMHOOK] = 0  # saving is slow on purpose, on the steps that were asked for
        starts = [index for index, timing in enumerate(timings) if timing.workers_started]
        for start in (0, *starts):
            is_epoch_start = start in starts or timings[0].place.mode_step <= 1
            seconds[start : start + _STARTING_STEPS * is_epoch_start, Phase.DATA_WAIT] = 0
        lengths = seconds.sum(axis=1)
        median = float(np.median(lengths))
        sigma = _MAD_TO_SIGMA * float(np.median(np.abs(lengths - median)))
        least = max(self.stddev * sigma, (self.factor - 1) * median, self.min_excess_ms / 1000)
        slow = np.flatnonzero(lengths - median >= least)
        lost, total = float((lengths[slow] - median).sum()), float(lengths.sum())
        if not len(slow) or lost < max(
            self.threshold * total, self.n_outliers * self.min_excess_ms / 1000
        ):
            return None
        excess = (seconds[slow] - np.median(seconds, axis=0)).sum(axis=0)
        phase, worst = Phase(int(excess.argmax())), int(lengths.argmax())
        message = (
            f"{len(slow)} of {len(timings)} steps stalled, costing {lost / total:.0%} of the time, "
            f"mostly in {PHASE_NAMES[phase]}. This one took {duration(lengths[worst])}; "
            f"the median is {duration(median)}."
        )
        finding = self.finding(timings[worst].place.as_step(), message, _STALLS[phase])
        # Workers that wait for a stalled one are as slow, but in the backward pass.
        return lost - float(excess[Phase.BACKWARD]), finding


#: Workers that keep in step wait for the slowest, so all their steps are equally long. The wait
#: shows in a phase where they exchange tensors, so the slow worker is the one that takes longer in
#: the earliest of these. The last is the part of `other` between backward pass and update.
_SUSPECTS = (Phase.DATA_WAIT, Phase.OPTIMIZER, Phase.SMHOOK, Phase.OTHER, Phase.FORWARD, _PHASES)

_LAGS = {
    Phase.DATA_WAIT: "Check its share of the data, its disk or network, and its loader workers.",
    Phase.SMHOOK: "It saves tensors for the job: save less or less often, or set max_overhead.",
    Phase.OTHER: "Look for work that only this rank does, such as logging or checkpoints.",
}


@dataclass
class Straggler(RecentSteps):
    """One worker is steadily slower than the others, which wait for it."""

    needs = f"5 steps from each of two workers, {FROM_PROFILE}"
    explains = ("load_balancing", "low_gpu_utilization", "batch_size")

    #: How much longer than the others it must take: as a share of the step, and at the least.
    threshold: Share = 0.1
    min_excess_ms: Amount = 5.0

    def judge(self, recent: Mapping[str, Sequence[Timing]]) -> Iterator[Finding]:
        if len(recent) < 2:
            return
        self.has_data = True
        series = [_parts(timings) for timings in recent.values()]
        medians = np.array([np.median(each, axis=0) for each in series])
        usual = np.array([np.percentile(each, 25, axis=0) for each in series])
        length = float(np.median(medians[:, -1]))
        least = max(self.threshold * length, self.min_excess_ms / 1000)
        # The whole step comes last: it differs between workers that never wait for each other.
        for part in (*_SUSPECTS, -1):
            slowest = int(medians[:, part].argmax())
            others = np.median(np.delete(medians, slowest, axis=0), axis=0)
            excess = medians[slowest] - others
            if excess[part] < least or usual[slowest, part] < others[part] + least / 2:
                continue
            where = int(excess[:-1].argmax()) if part < 0 else part
            phase = Phase.OTHER if where == _PHASES else Phase(where)
            worker = list(recent)[slowest]
            first = int(np.argmax(series[slowest][:, part] >= others[part] + least))
            yield self.finding(
                recent[worker][first].place.as_step(),
                f"{worker} takes {duration(excess[where])} longer in {PHASE_NAMES[phase]} than the "
                f"other workers, in a step of {duration(medians[slowest, -1])}.",
                _LAGS.get(phase, "Check for larger inputs on this rank, and for a slow device."),
            )
            return


def _parts(timings: Sequence[Timing]) -> Floats:
    """The phases, with the time before the update apart from the rest of `other`, and their sum."""
    seconds = seconds_of(timings)
    seconds[:, Phase.OTHER] -= seconds[:, _PHASES]
    return np.column_stack([seconds, seconds.sum(axis=1)])


@dataclass
class MaxInitializationTime(ProfileRule):
    """The job took long to finish its first step."""

    needs = f"the job's first step, {FROM_PROFILE}"

    #: In minutes.
    threshold: Amount = 20.0

    def observe(self, step: Step) -> Finding | None:
        seconds = step.scalars.get(stored.INITIALIZATION)
        if seconds is None:
            return None
        self.has_data = True
        if seconds <= 60 * self.threshold:
            return None
        return self.finding(
            step,
            f"The first step ended {duration(seconds)} after the job began; "
            f"{duration(step.scalars[stored.STEP])} of that was the step itself.",
            "Download and prepare data before the job starts, or stream it; cache compilation.",
        )
