"""Whether training waits for its data, and what to change."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.profiler import stored
from smhook.profiler.phases import PHASE_NAMES, Phase
from smhook.profiler.reading import Timing, duration, loaded_batches
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount, Share
from smhook.rules.profiled.recent import FROM_PROFILE, RecentSteps, seconds_of
from smhook.values.step import Step

_BATCHES_KEPT = 8
#: Starting workers for less than this, all epochs together, is not worth a finding.
_LEAST_START_SECS = 1.0


@dataclass
class Dataloader(RecentSteps):
    """Training waits for data for a large share of its time."""

    needs = f"5 steps with a measured wait for data, {FROM_PROFILE}"
    explains = ("cpu_bottleneck", "io_bottleneck", "low_gpu_utilization", "batch_size")

    #: The share of the step, and the mean wait, from which the job is input-bound.
    threshold: Share = 0.2
    min_wait_ms: Amount = 2.0

    def start(self) -> None:
        super().start()
        self._facts: dict[str, dict[str, Any]] = defaultdict(dict)
        self._batches: dict[str, deque[Step]] = defaultdict(lambda: deque(maxlen=_BATCHES_KEPT))

    def observe(self, step: Step) -> Iterator[Finding]:
        for note in step.notes:
            if note.kind in (stored.LOADER_NOTE, stored.PROCESS_NOTE):
                self._facts[step.worker].update(note.data)
        if stored.EVENTS in step.tensors:
            self._batches[step.worker].append(step)
        return super().observe(step)

    def judge(self, recent: Mapping[str, Sequence[Timing]]) -> Iterator[Finding]:
        seconds = {worker: seconds_of(timings) for worker, timings in recent.items()}
        for worker in sorted(recent, key=lambda x: -seconds[x][:, Phase.DATA_WAIT].mean()):
            timings, waits = recent[worker], seconds[worker][:, Phase.DATA_WAIT]
            lengths = seconds[worker][:, : len(PHASE_NAMES)].sum(axis=1)
            self.has_data |= bool(waits.any())
            starts = np.array([timing.workers_started for timing in timings])
            steady = np.flatnonzero(~starts)
            # One long wait is a stall, and `step_outlier` reports those.
            usual = steady[np.argsort(waits[steady])[:-1]]
            if self._is_bound(waits[usual].sum(), lengths[usual].sum(), len(usual)):
                wait, length = float(waits[steady].mean()), float(lengths[steady].mean())
                first = steady[np.argmax(waits[steady] >= self.threshold * lengths[steady])]
                yield self.finding(
                    timings[first].place.as_step(),
                    f"The job is input-bound: {worker} waits for data for {duration(wait)} of "
                    f"each {duration(length)} step ({wait / length:.0%}), start-up apart.",
                    self._advice(worker, length - wait),
                )
                return
            starting, total = float(waits[starts].sum()), float(lengths.sum())
            if starting >= _LEAST_START_SECS and self._is_bound(starting, total, len(timings)):
                yield self.finding(
                    timings[int(starts.argmax())].place.as_step(),
                    f"The job is input-bound: {worker} waits {duration(starting / starts.sum())} "
                    f"for the first batch of each epoch ({starting / total:.0%} of its time).",
                    "Make epochs longer, or the first batch quicker to load."
                    if self._facts[worker].get("persistent_workers")
                    else "Set persistent_workers=True, so that loader workers start only once.",
                )
                return

    def _is_bound(self, waited: float, total: float, steps: int) -> bool:
        least = max(self.threshold * total, steps * self.min_wait_ms / 1000)
        return bool(waited > 0 and waited >= least)

    def _advice(self, worker: str, computing: float) -> str:
        facts = self._facts[worker]
        loading, collating = loaded_batches(list(self._batches[worker]))
        if not len(loading) or "num_workers" not in facts:
            return (
                "Load batches ahead of training and in parallel: with tf.data, pass "
                "num_parallel_calls=tf.data.AUTOTUNE to map and end with prefetch; with a "
                "DataLoader, raise num_workers. Cache what is read or decoded more than once."
            )
        load, workers = float(loading.mean()), facts["num_workers"]
        in_collate = float(collating.sum() / (loading.sum() or 1))
        part, share = (
            ("collate_fn", in_collate) if in_collate > 0.5 else ("the dataset", 1 - in_collate)
        )
        cause = f"A batch takes {duration(load)} to load, {share:.0%} of it in {part}."
        needed = math.ceil(load / max(computing, 1e-6))
        if needed <= workers:
            return (
                f"{cause} num_workers={workers} would keep up with that, so the time goes into "
                "handing batches over, or several are needed for each step. Return a few large "
                "tensors, not many small objects; raise prefetch_factor or num_workers."
            )
        cores = facts.get("cores", needed)
        if needed <= cores:
            return f"{cause} Raise num_workers from {workers} to {needed}, or make {part} faster."
        return (
            f"{cause} Make {part} faster, or cache its results. Raising num_workers from {workers} "
            f"helps while cores are free or it waits for I/O, but keeping up would take {needed} "
            f"and this process has {cores} cores."
        )
