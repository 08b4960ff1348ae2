"""The phases that can be told apart, and the TensorFlow profiler for detailed windows."""

import tensorflow as tf

from smhook.adapter import Recorder
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase

__all__ = ["Phase", "Phases"]

COMPUTATION = (Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)


class TensorFlowProfiler:
    def start(self, folder: str) -> None:
        tf.profiler.experimental.start(folder)

    def stop(self) -> None:
        tf.profiler.experimental.stop()


class Phases:
    """The recorder's profiler; a hook that is turned off has none."""

    def __init__(self, recorder: Recorder) -> None:
        self._profiler = recorder.listeners.find(Profiler)
        if self._profiler is not None:
            self._profiler.framework = "tensorflow"
            self._profiler.detailed = TensorFlowProfiler()

    @property
    def on(self) -> bool:
        return self._profiler is not None and self._profiler.on

    def enter(self, phase: Phase) -> None:
        if self._profiler is not None:
            self._profiler.enter(phase)

    def runs_as_one(self) -> None:
        if self._profiler is not None:
            self._profiler.cannot_tell(*COMPUTATION, why="they run as one call of a step function")

    def misses_data_wait(self) -> None:
        if self._profiler is not None:
            self._profiler.cannot_tell(Phase.DATA_WAIT, why="the hook does not fetch the batches")
