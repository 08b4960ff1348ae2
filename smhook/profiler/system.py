"""Samples of the machine's load, taken on a background thread."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from smhook._messages import log
from smhook.profiler import stored

#: Takes the name of a matrix in `stored`, and a row of it.
AddRow = Callable[[str, Sequence[float]], None]


class Sampler:
    def __init__(
        self,
        period: float,
        add_row: AddRow,
        failed: Callable[[str, BaseException], None],
    ) -> None:
        self.period = period
        self._add_row = add_row
        self._failed = failed
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="smhook-sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Take a last sample, so that the shortest job has one."""
        self._stopped.set()
        self._thread.join(timeout=5.0)

    def _run(self) -> None:
        try:
            host = _Host()
            with contextlib.closing(_Gpus()) as gpus:
                is_last = False
                while not is_last:
                    is_last = self._stopped.wait(self.period)
                    now = time.time()
                    self._add_row(stored.SYSTEM, (now, *host.sample()))
                    for row in gpus.sample():
                        self._add_row(stored.GPUS, (now, *row))
        except Exception as error:
            self._failed("sampling the system", error)


class ResidentMemory:
    """The process's resident bytes, cheaply enough to read on the training thread."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        try:
            self._file: int | None = os.open("/proc/self/statm", os.O_RDONLY)
            self._page = os.sysconf("SC_PAGE_SIZE")
        except OSError:
            self._file = None

    def read(self) -> float:
        if self._file is None:
            return float(self._process.memory_info().rss)
        return float(os.pread(self._file, 64, 0).split(None, 2)[1]) * self._page

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


def usable_cores() -> list[int]:
    """The numbers of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


class _Host:
    """Rates come from counters of our own: psutil's percentages share state with the script."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._before = self._counters()

    def sample(self) -> tuple[float, ...]:
        """A row of `stored.SYSTEM`, less its time. What this system cannot give is NaN."""
        before, self._before = self._before, self._counters()
        wall, ticks, idle, iowait, own_cpu, read, written = (
            now - then for now, then in zip(self._before, before, strict=True)
        )
        wall, ticks = wall or math.nan, ticks or math.nan
        memory = psutil.virtual_memory()
        return (
            *(100 * (ticks - idle - iowait) / ticks, 100 * iowait / ticks, 100 * own_cpu / wall),
            *(memory.total - memory.available, memory.total, self._process.memory_info().rss),
            *(read / wall, written / wall),
        )

    def _counters(self) -> tuple[float, ...]:
        every_core = psutil.cpu_times(percpu=True)
        cores = [every_core[i] for i in usable_cores() if i < len(every_core)] or every_core

        def total(*names: str) -> float:
            return float(sum(getattr(core, name, 0.0) for core in cores for name in names))

        try:
            disks = psutil.disk_io_counters(nowrap=False)
        except (OSError, ValueError, NotImplementedError):
            disks = None
        return (
            time.perf_counter(),
            sum(map(sum, cores)) - total("guest", "guest_nice"),  # `user` includes those
            *(total("idle"), total("iowait"), time.process_time()),
            *((disks.read_bytes, disks.write_bytes) if disks else (math.nan, math.nan)),
        )


class _Gpus:
    """The GPUs that NVML reports and CUDA_VISIBLE_DEVICES allows; none without NVML."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._handles: dict[int, Any] = {}
        try:
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if self._is_visible(index, handle):
                    self._handles[index] = handle
        except Exception as error:
            log.debug("smhook: GPUs are not sampled: %r", error)

    def _is_visible(self, index: int, handle: Any) -> bool:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return True
        names = [name.strip() for name in visible.split(",")]
        uuids = tuple(name for name in names if name.startswith("GPU-"))
        if uuids:
            return os.fsdecode(self._nvml.nvmlDeviceGetUUID(handle)).startswith(uuids)
        return str(index) in names

    def sample(self) -> list[tuple[float, ...]]:
        rows: list[tuple[float, ...]] = []
        for index, handle in self._handles.items():
            try:
                busy = self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu
                memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
            except self._nvml.NVMLError:  # a partitioned GPU has no utilisation
                continue
            rows.append((index, busy, memory.used, memory.total))
        return rows

    def close(self) -> None:
        if self._nvml is not None:
            self._nvml.nvmlShutdown()
