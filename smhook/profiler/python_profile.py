"""Profiles of the training thread's Python code, under the file names that smdebug used."""

import cProfile
import pstats
import time
from collections.abc import Callable
from pathlib import Path

from smhook.profiler.config import Window

_FUNCTIONS_LISTED = 60
_TIMERS: dict[str, Callable[[], float]] = {
    "cpu_time": time.thread_time,
    "off_cpu_time": lambda: time.perf_counter() - time.thread_time(),
}


class CProfile:
    def __init__(self, timer: str) -> None:
        self._profile = cProfile.Profile(_TIMERS[timer]) if timer in _TIMERS else cProfile.Profile()

    def start(self, folder: str) -> None:
        self._folder = Path(folder)
        self._profile.enable()

    def stop(self) -> None:
        self._profile.disable()
        self._profile.dump_stats(self._folder / "python_stats")
        with open(self._folder / "python_stats.txt", "w", encoding="utf-8") as text:
            table = pstats.Stats(self._profile, stream=text)
            table.sort_stats("cumulative").print_stats(_FUNCTIONS_LISTED)


class Pyinstrument:
    def __init__(self) -> None:
        try:
            import pyinstrument.renderers
        except ImportError:
            raise ImportError("it needs `pip install pyinstrument`") from None
        self._renderers = pyinstrument.renderers
        self._profiler = pyinstrument.Profiler(async_mode="disabled")

    def start(self, folder: str) -> None:
        self._folder = Path(folder)
        self._profiler.start()

    def stop(self) -> None:
        self._profiler.stop()
        for suffix, renderer in (
            ("json", self._renderers.JSONRenderer()),
            ("html", self._renderers.HTMLRenderer()),
        ):
            text = self._profiler.output(renderer)
            (self._folder / f"python_stats.{suffix}").write_text(text, encoding="utf-8")


def python_profiler(window: Window) -> CProfile | Pyinstrument:
    return Pyinstrument() if window.profiler == "pyinstrument" else CProfile(window.timer)
