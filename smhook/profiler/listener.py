"""The profiler as the recorder and the adapters see it."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import psutil

from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.config.settings import Settings
from smhook.profiler import stored
from smhook.profiler.config import ProfileConfig, parse_profile
from smhook.profiler.phases import PHASE_NAMES, DeviceClock, Phase, PhaseClock
from smhook.profiler.smdebug_config import ProfilerConfigFile
from smhook.profiler.system import usable_cores
from smhook.profiler.timer import EventSource, StepTimer
from smhook.profiler.windows import Tool, Windows

R = TypeVar("R")

_FOLDERS = {"torch": "pytorch", "none": "other"}


class Profiler(Listener):
    """An adapter has it as the hook's `_profiler`, and marks phases as they begin.

    Marks come from the training thread, and do nothing while profiling is off.
    """

    _is_first_in_process: ClassVar[bool] = True

    def __init__(self, recorder: Recorder, framework: str) -> None:
        #: Whether steps are being timed. It can change between steps.
        self.on = False
        #: The framework's own profiler, for `detailed` windows.
        self.detailed: Tool | None = None
        #: The framework's folder in smdebug's layout.
        self.folder = _FOLDERS.get(framework, framework)
        #: Where `load_batch` events come from. Each is asked every few seconds.
        self.sources: list[EventSource] = []
        #: The thread that began the last step. Only its waits hold training up.
        self.training_thread = threading.get_ident()
        self._clock = PhaseClock(recorder)
        #: Begins a phase, and returns the one that it replaces.
        self.enter = self._clock.enter
        self._recorder = recorder
        self._timer: StepTimer | None = None
        self._windows = Windows(recorder, self)
        self._switches: list[Callable[[bool], object]] = []
        self._untold: dict[str, str] = {}

    def switch_on_if_asked(self) -> None:
        self._own_config = parse_profile(self._recorder.settings.profile)
        self._file = ProfilerConfigFile.find(self._recorder)
        self._job_began: float | None = self._beginning_of_job()
        self._configure()

    # For adapters

    def during(self, phase: Phase, function: Callable[..., R], /, *arguments: Any) -> R:
        """Make a call that counts as this phase. The phase before it then goes on."""
        previous = self.enter(phase)
        try:
            return function(*arguments)
        finally:
            self.enter(previous)

    def cannot_tell(self, *phases: Phase, why: str) -> None:
        """Record that these phases are not measured. Their time counts as `other`."""
        untold = self._untold | {PHASE_NAMES[phase]: why for phase in phases}
        if untold != self._untold:
            self._untold = untold
            self._describe_process()

    def use_device(self, device: DeviceClock) -> None:
        """Time the phases on this accelerator too, until profiling is turned off."""
        if self._timer is not None:
            self._clock.device = device

    def describe_loader(self, **settings: Any) -> None:
        """Record a loader's settings, from which the `dataloader` rule makes its advice."""
        if self._timer is not None:
            self._timer.note(stored.LOADER_NOTE, settings)

    def loader_starts_workers(self) -> None:
        """Mark the coming wait for data as that of an epoch's start."""
        if self._timer is not None:
            self._timer.workers_started_at = time.perf_counter()

    def when_switched(self, callback: Callable[[bool], object]) -> None:
        """Call `callback(on)` at each change, and now if profiling is on."""
        self._switches.append(callback)
        if self.on:
            self._tell(callback)

    # Listener

    def attempt_began(self) -> None:
        self._configure()

    def step_began(self, step: OpenStep) -> None:
        if self._file is not None and self._file.reload():
            self._configure()
        if self._timer is not None:
            self.training_thread = threading.get_ident()
            if not self._timer.has_steps:
                self._clock.step_began()
            if self._windows.pending:
                self._windows.step_began(step)

    def step_finished(self, step: OpenStep) -> None:
        if self._timer is not None:
            self._clock.step_finished()

    def step_ending(self, step: OpenStep) -> None:
        job_began, self._job_began = self._job_began, None
        if self._timer is None:
            if self._file is None:  # only `settings_changed` can turn it on now
                self._recorder.listeners.mute(self)
            return
        ended = self._timer.store_step(step)
        if job_began is not None and ended is not None:
            step.timings({stored.INITIALIZATION: max(ended - job_began, 0.0)})
        if self._windows.pending:
            if self._windows.are_slowing_steps:
                step.timings({stored.IN_WINDOW: 1.0})
            self._windows.step_ending(step)

    def settings_changed(self, settings: Settings) -> None:
        self._own_config = parse_profile(settings.profile)
        self._configure()

    def attempt_ending(self) -> None:
        try:
            self._windows.attempt_ending()
        finally:
            self._stop()

    # Turning on and off

    def _chosen_config(self) -> ProfileConfig | None:
        """`profile` turns it on or off; where that is unset, profilerconfig.json does."""
        own, smdebug = self._own_config, self._file.config if self._file else None
        if own is None:
            return smdebug if self._recorder.settings.profile is None else None
        if smdebug is None:
            return own
        windows = {**smdebug.windows, **own.windows}
        return replace(own, windows=windows, local_path=own.local_path or smdebug.local_path)

    def _configure(self) -> None:
        config = self._chosen_config()
        self._windows.configure(config)
        if config is None:
            self._stop()
        elif self._timer is None:
            self._recorder.listeners.mute(self, False)
            self._clock.reset(is_running=True)
            self._timer = StepTimer(self._recorder, self._clock, config.sample_secs, self.sources)
            self._describe_process()
            self._switch(True)
        else:
            self._timer.sampler.period = config.sample_secs

    def _stop(self) -> None:
        timer, self._timer = self._timer, None
        if timer is None:
            return
        self._clock.reset(is_running=False)
        try:
            timer.close()
            if timer.has_steps:
                self._recorder.on_current_step(timer.store_batch)
        finally:
            self._switch(False)

    def _switch(self, on: bool) -> None:
        self.on = on
        for callback in self._switches:
            self._tell(callback)

    def _tell(self, callback: Callable[[bool], object]) -> None:
        try:
            callback(self.on)
        except Exception as error:
            self._recorder.failed_in_background("switching the profiler", error)

    def _describe_process(self) -> None:
        if self._timer is not None:
            process = {"host": socket.gethostname(), "pid": os.getpid()}
            details = {"cores": len(usable_cores()), "not_measured": self._untold}
            self._timer.note(stored.PROCESS_NOTE, process | details)

    @classmethod
    def _beginning_of_job(cls) -> float:
        """The process's start; but a notebook's, or one that has trained before, is not a job's."""
        is_first, cls._is_first_in_process = cls._is_first_in_process, False
        if not is_first or hasattr(sys, "ps1") or "ipykernel" in sys.modules:
            return time.time()
        try:
            return float(psutil.Process().create_time())
        except (psutil.Error, OSError):
            return time.time()
