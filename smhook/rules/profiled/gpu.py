"""Rules on how busy the GPUs are. Their thresholds are percentages, as smdebug's were."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from smhook.config import checks
from smhook.profiler import stored
from smhook.profiler.reading import Place, read_columns
from smhook.rules.finding import Finding
from smhook.rules.parameters import Count, Percent, Share
from smhook.rules.profiled.recent import FROM_PROFILE, ProfileRule
from smhook.values.statistics import Floats
from smhook.values.step import Step

#: A GPU that never works and holds less than this is not the job's.
_IN_USE_MEMORY_PERCENT = 5


class Usage(NamedTuple):
    """A GPU's recent samples, and its machine's at the same moments, in percent."""

    name: str
    step: Step
    gpu: Floats
    memory: Floats
    cpu: Floats
    iowait: Floats


@dataclass
class _GpuRule(ProfileRule):
    """Judges the last `window` samples of each GPU whenever that many have come, and at the end."""

    needs = f"GPU samples from NVML, {FROM_PROFILE}"
    least_gpus: ClassVar[int] = 1
    #: The field of Usage that it needs beside the GPU's own, and that not every system gives.
    load: ClassVar[str] = "gpu"

    window: Count = 500
    #: The samples that a verdict needs.
    patience: Count = 20

    def __post_init__(self) -> None:
        checks.whole_number(f"{self.name}.window", self.window, self.patience)

    def start(self) -> None:
        self._hosts: dict[str, str] = {}
        self._training_from: dict[str, float] = {}
        #: By host and index. Several workers may sample one GPU, and the first one's count.
        self._samples: dict[tuple[str, int], deque[tuple[Place, tuple[float, ...]]]] = {}
        self._unjudged = 0

    def observe(self, step: Step) -> Iterable[Finding]:
        worker, scalars = step.worker, step.scalars
        for note in step.notes:
            if note.kind == stored.PROCESS_NOTE:
                self._hosts[worker] = note.data["host"]
        if worker not in self._training_from and stored.STEP in scalars:
            self._training_from[worker] = scalars[stored.START] + scalars[stored.STEP]
        if stored.GPUS not in step.tensors:
            return ()
        self._add_samples(step)
        if self._unjudged < self.window * len(self._samples):
            return ()
        self._unjudged = 0
        return self.conclude()

    def conclude(self) -> Iterable[Finding]:
        gpus = []
        for (host, index), samples in self._samples.items():
            columns = np.array([values for _, values in samples]).T
            usage = Usage(f"GPU {index} on {host}", samples[0][0].as_step(), *columns)
            in_use = usage.gpu.any() or usage.memory.max() >= _IN_USE_MEMORY_PERCENT
            if in_use and len(samples) >= self.patience:
                gpus.append(usage)
        if len(gpus) < self.least_gpus:
            return ()
        self.has_data |= any(np.isfinite(getattr(usage, self.load)).any() for usage in gpus)
        self.skip_reason = None if self.has_data else f"no data: the samples have no {self.load}"
        return list(self.judge(sorted(gpus, key=lambda usage: usage.gpu.mean())))

    def judge(self, gpus: list[Usage]) -> Iterable[Finding]:
        """`gpus` are those in use, the idlest first."""
        raise NotImplementedError

    def _add_samples(self, step: Step) -> None:
        system, place = read_columns([step], stored.SYSTEM), Place.of(step)
        loads = zip(system["cpu_percent"], system["iowait_percent"], strict=True)
        load_at: Mapping[float, tuple[float, float]] = dict(zip(system["time"], loads, strict=True))
        host = self._hosts.get(step.worker, step.worker)
        gpus = read_columns([step], stored.GPUS)
        for time, index, busy, used, total in zip(*gpus.values(), strict=True):
            if time < self._training_from.get(step.worker, math.inf):
                continue
            samples = self._samples.setdefault((host, int(index)), deque(maxlen=self.window))
            if not samples or samples[0][0].worker == step.worker:
                load = load_at.get(time, (math.nan, math.nan))
                samples.append((place, (busy, 100 * used / (total or 1), *load)))
                self._unjudged += 1


def _p95(values: Floats) -> float:
    known = values[np.isfinite(values)]
    return float(np.percentile(known, 95)) if len(known) else math.nan


@dataclass
class _Bottleneck(_GpuRule):
    threshold: Percent = 50
    gpu_threshold: Percent = 10

    def _idling(self, gpus: list[Usage], high: float, cause: str, advice: str) -> Iterator[Finding]:
        for usage in gpus:
            share = np.mean((usage.gpu < self.gpu_threshold) & (getattr(usage, self.load) > high))
            if 100 * share > self.threshold:
                message = f"{usage.name} idles while {cause}, {share:.0%} of the time."
                yield self.finding(usage.step, message, advice)


@dataclass
class CPUBottleneck(_Bottleneck):
    """The CPU is busy while a GPU idles, in more than `threshold` percent of the samples."""

    explains = ("low_gpu_utilization",)
    load = "cpu"

    cpu_threshold: Percent = 90

    def judge(self, gpus: list[Usage]) -> Iterator[Finding]:
        cause = f"the CPU is over {self.cpu_threshold:g}% busy"
        advice = "Move preprocessing to the GPU or do it beforehand, or use more cores."
        return self._idling(gpus, self.cpu_threshold, cause, advice)


@dataclass
class IOBottleneck(_Bottleneck):
    """The CPU waits for I/O while a GPU idles, in more than `threshold` percent of the samples."""

    explains = ("low_gpu_utilization", "batch_size")
    load = "iowait"

    io_threshold: Percent = 50

    def judge(self, gpus: list[Usage]) -> Iterator[Finding]:
        cause = f"I/O wait is over {self.io_threshold:g}%"
        advice = "Keep the data on a faster local disk, in a few large files, and read ahead."
        return self._idling(gpus, self.io_threshold, cause, advice)


@dataclass
class LowGPUUtilization(_GpuRule):
    """A GPU is seldom busy; or, as information, it is busy and idle by turns."""

    threshold_p95: Percent = 70
    threshold_p5: Percent = 10

    def judge(self, gpus: list[Usage]) -> Iterator[Finding]:
        for usage in gpus:
            low, high = np.percentile(usage.gpu, [5, 95])
            if high < self.threshold_p95:
                yield self.finding(
                    usage.step,
                    f"{usage.name} is at most {high:.0f}% busy in 95% of the samples.",
                    "Use larger batches, and remove calls that wait for the GPU, such as .item(). "
                    "A `detailed` window shows where it idles.",
                )
            elif low < self.threshold_p5:
                yield self.finding(
                    usage.step,
                    f"{usage.name} swings between {low:.0f}% and {high:.0f}% busy.",
                    "Look for pauses between steps: loading, checkpoints, evaluation.",
                    severity="info",
                )


@dataclass
class LoadBalancing(_GpuRule):
    """One GPU does much less than the busiest: less by the share `threshold` of the busiest's."""

    needs = f"samples of two GPUs from NVML, {FROM_PROFILE}"
    least_gpus = 2

    threshold: Share = 0.3
    #: The least difference in mean utilisation, in percentage points.
    min_difference: Percent = 15

    def judge(self, gpus: list[Usage]) -> Iterator[Finding]:
        idlest, busiest = gpus[0], gpus[-1]
        low, high = idlest.gpu.mean(), busiest.gpu.mean()
        if high - low >= max(self.threshold * high, self.min_difference):
            yield self.finding(
                idlest.step,
                f"{idlest.name} is {low:.0f}% busy on average, and {busiest.name} {high:.0f}%.",
                "Divide batches or layers more evenly; prefer DistributedDataParallel to "
                "DataParallel, which loads the first GPU.",
            )


@dataclass
class BatchSize(_GpuRule):
    """The CPU, the GPUs and their memory all have room to spare."""

    load = "cpu"

    cpu_threshold_p95: Percent = 70
    gpu_threshold_p95: Percent = 70
    gpu_memory_threshold_p95: Percent = 70

    def judge(self, gpus: list[Usage]) -> Iterator[Finding]:
        cpu, gpu, memory = np.max(
            [[_p95(x.cpu), _p95(x.gpu), _p95(x.memory)] for x in gpus], axis=0
        )
        if (
            cpu < self.cpu_threshold_p95
            and gpu < self.gpu_threshold_p95
            and memory < self.gpu_memory_threshold_p95
        ):
            yield self.finding(
                gpus[0].step,
                f"In 95% of the samples the CPU is at most {cpu:.0f}% busy, the GPUs {gpu:.0f}%, "
                f"and their memory {memory:.0f}% full.",
                "Raise the batch size, or use a smaller machine.",
            )
