"""PyTorch's side of the profiler: phases, loader events and torch.profiler windows."""

from collections.abc import Iterable

from smhook.profiler.listener import Profiler
from smhook_torch.profiling.detailed import TorchProfiler
from smhook_torch.profiling.phases import PhaseMarker
from smhook_torch.profiling.workers import watch_early
from smhook_torch.steps.job import Job, Observer

__all__ = ["observers", "watch_early"]


def observers(job: Job) -> Iterable[Observer]:
    """None to begin with: the marker joins the job when profiling is turned on."""
    profiler = job.recorder.listeners.find(Profiler)
    if profiler is not None:
        profiler.framework, profiler.detailed = "pytorch", TorchProfiler()
        profiler.when_switched(PhaseMarker(job, profiler).switch)
    return ()
