"""The rules that say why a job is slow. `smhook.check` runs them on a run that has a profile."""

from smhook.profiler.rules.gpu import (
    BatchSize,
    CPUBottleneck,
    IOBottleneck,
    LoadBalancing,
    LowGPUUtilization,
)
from smhook.profiler.rules.loader import Dataloader
from smhook.profiler.rules.memory import MemoryGrowth
from smhook.profiler.rules.timing import MaxInitializationTime, StepOutlier, Straggler

RULES = (
    *(Dataloader, StepOutlier, Straggler, MemoryGrowth, MaxInitializationTime),
    *(CPUBottleneck, IOBottleneck, LowGPUUtilization, LoadBalancing, BatchSize),
)

__all__ = [
    "RULES",
    "BatchSize",
    "CPUBottleneck",
    "Dataloader",
    "IOBottleneck",
    "LoadBalancing",
    "LowGPUUtilization",
    "MaxInitializationTime",
    "MemoryGrowth",
    "StepOutlier",
    "Straggler",
]
