"""How much memory the process and its container use, and how much more they may."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

#: The file that names this process's cgroups, and where those are mounted.
MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For version 2 and version 1: the file with the limit, and the counters that no reclaim lowers.
_VERSIONS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


class HostMemory:
    """Pages of files do not count: a mapped data set fills memory, and gives it back on demand."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        limits = (x for x in _limited_cgroups() if x[0] < psutil.virtual_memory().total)
        self._cgroup = min(limits, default=None)

    def used(self) -> float:
        info = self._process.memory_info()
        return float(info.rss - getattr(info, "shared", 0))

    def container(self) -> tuple[float, float] | None:
        """The bytes that the cgroup with the lowest limit uses, and those left."""
        if self._cgroup is None:
            return None
        limit, folder, counters = self._cgroup
        with contextlib.suppress(OSError, ValueError, KeyError):
            stat = dict(x.split() for x in (folder / "memory.stat").read_text().splitlines())
            used = sum(float(stat[name]) for name in counters)
            return used, limit - used
        return None

    def room(self) -> float:
        """What the machine, and `ulimit -v`, leave to the process."""
        room = float(psutil.virtual_memory().available)
        if sys.platform == "linux" and (most := self._process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            room = min(room, most - self._process.memory_info().vms)
        return room


def _limited_cgroups() -> Iterator[tuple[float, Path, tuple[str, ...]]]:
    """A scheduler limits a parent; and a container sees its own cgroup as the root."""
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in _VERSIONS:
                (file, counters), own = _VERSIONS[controllers], PurePosixPath(name.lstrip("/"))
                for folder in (CGROUPS / controllers / x for x in (own, *own.parents)):
                    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                        yield float((folder / file).read_text()), folder, counters
