"""The rules that say why a job is slow. `smhook.check` runs them on a run that has a profile."""

from smhook.rules.profiled.gpu import (
    BatchSize,
    CPUBottleneck,
    IOBottleneck,
    LoadBalancing,
    LowGPUUtilization,
)
from smhook.rules.profiled.loader import Dataloader
from smhook.rules.profiled.memory import MemoryGrowth
from smhook.rules.profiled.timing import MaxInitializationTime, StepOutlier, Straggler

RULES = (
    *(Dataloader, StepOutlier, Straggler, MemoryGrowth, MaxInitializationTime),
    *(CPUBottleneck, IOBottleneck, LowGPUUtilization, LoadBalancing, BatchSize),
)
