"""Ranges of steps or time in which a costly profiler runs."""

import contextlib
import math
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.profiler import sagemaker, stored
from smhook.profiler.config import ProfileConfig, Window
from smhook.profiler.loader_flags import LoaderFlags
from smhook.profiler.python_profile import python_profiler


class Tool(Protocol):
    """A profiler for one window at a time. The files that it leaves in `folder` are stored."""

    def start(self, folder: str) -> None: ...

    def stop(self) -> None: ...


class Offer(Protocol):
    """What an adapter has set on the Profiler."""

    folder: str
    detailed: Tool | None


@dataclass
class _Scheduled:
    window: Window
    #: Set as it opens: the first step, and the first step and the time that are outside it.
    first_step: int | None = None
    end_step: float = math.inf
    end_time: float = math.inf
    last_step: int = 0
    on_close: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class Windows:
    """Windows open and close between steps. Each opens once, and again only if it is edited."""

    def __init__(self, recorder: Recorder, offer: Offer) -> None:
        #: The windows that are yet to close, by section.
        self.pending: dict[str, _Scheduled] = {}
        self._recorder = recorder
        self._offer = offer
        self._flags = LoaderFlags(recorder)
        self._configured: dict[str, Window] = {}
        self._local_path: str | None = None

    @property
    def are_slowing_steps(self) -> bool:
        return any(
            each.first_step is not None and section != "dataloader"
            for section, each in self.pending.items()
        )

    def configure(self, config: ProfileConfig | None) -> None:
        wanted = dict(config.windows) if config else {}
        if "detailed" in wanted and sagemaker.uses_model_parallelism():
            self._recorder.notice(
                f"model parallelism:{wanted.pop('detailed')}",
                "Detailed profiling is off: the framework's profiler does not support the model "
                "parallelism that SM_HPS sets. Phases and other windows are still recorded.",
            )
        before, self._configured = self._configured, wanted
        self._local_path = config.local_path if config else None
        for section in dict.fromkeys([*before, *wanted]):
            if before.get(section) != wanted.get(section):
                self._close(section)
                if section in wanted:
                    self.pending[section] = _Scheduled(wanted[section])

    def step_began(self, step: OpenStep) -> None:
        now = time.time()
        for section, each in list(self.pending.items()):
            if each.first_step is None:
                self._open_if_due(section, each, step, now)
            elif now >= each.end_time:
                self._close(section)
            else:
                each.last_step = step.global_step

    def step_ending(self, step: OpenStep) -> None:
        now = time.time()
        for section, each in reversed(list(self.pending.items())):
            if step.global_step + 1 >= each.end_step or now >= each.end_time:
                self._close(section)

    def attempt_ending(self) -> None:
        for section, each in reversed(list(self.pending.items())):
            if each.first_step is not None:
                self._close(section)
            elif self._recorder.has_steps:
                message = f"The job ended before its {section} profiling window opened."
                self._recorder.notice(f"window unopened:{section}", message)

    def _open_if_due(self, section: str, each: _Scheduled, step: OpenStep, now: float) -> None:
        window, number = each.window, step.global_step
        start_step = number if window.start_step is None else window.start_step
        start_time = now if window.start_time is None else window.start_time
        if number < start_step or now < start_time:
            return
        if window.duration_secs is None:
            each.end_step = start_step + (window.num_steps or 1)
        else:
            each.end_time = start_time + window.duration_secs
        if number >= each.end_step or now >= each.end_time:
            del self.pending[section]
            message = f"The {section} profiling window was already over at step {number}."
            self._recorder.notice(f"window over:{section}:{window}", message)
            return
        each.first_step = each.last_step = number
        try:
            self._open(section, each, step)
        except Exception as error:
            del self.pending[section]
            self._recorder.failed(f"starting the {section} profiler", error)

    def _open(self, section: str, each: _Scheduled, step: OpenStep) -> None:
        if section == "dataloader":
            assert self._local_path is not None
            folder = Path(self._local_path, sagemaker.node_id())
            self._flags.open(folder)
            each.on_close.callback(self._flags.close, folder)
            return
        tool = python_profiler(each.window) if section == "python" else self._offer.detailed
        if tool is None:
            del self.pending[section]
            self._recorder.notice("no detailed", "This framework has no detailed profiler to run.")
            return
        each.on_close.enter_context(self._running(tool, section, each, step))

    @contextlib.contextmanager
    def _running(
        self, tool: Tool, section: str, each: _Scheduled, step: OpenStep
    ) -> Iterator[None]:
        local_path, began = self._local_path, time.time()
        with tempfile.TemporaryDirectory(prefix="smhook-") as folder:
            tool.start(folder)
            yield
            tool.stop()
            self._store(Path(folder), section, each, began)
            if local_path is not None:
                name = "detailed_profiling" if section == "detailed" else each.window.profiler
                base = Path(local_path, "framework", self._offer.folder)
                copy = base / sagemaker.window_folder(self._recorder, name, step, began)
                shutil.copytree(folder, copy, dirs_exist_ok=True)

    def _store(self, folder: Path, section: str, each: _Scheduled, began: float) -> None:
        names = []
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            parts = (_plain(part) for part in path.relative_to(folder).parts)
            names.append("/".join(("profile", f"{section}-{each.first_step}", *parts)))
            self._recorder.attach(names[-1], path.read_bytes())
        self._recorder.store_note(
            stored.WINDOW_NOTE,
            section=section,
            first_step=each.first_step,
            last_step=each.last_step,
            start_time=began,
            files=names,
        )

    def _close(self, section: str) -> None:
        each = self.pending.pop(section, None)
        try:
            if each is not None:
                each.on_close.close()
        except Exception as error:
            self._recorder.failed(f"stopping the {section} profiler", error)


def _plain(name: str) -> str:
    """A name that a run accepts."""
    return re.sub(r"^\W|[^\w.+=-]", "_", name, flags=re.ASCII)
