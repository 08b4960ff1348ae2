"""What the rules need from a PyTorch job: probes, the place of a first NaN, and a common stop."""

from smhook_torch.diagnosis.switchboard import Switchboard
from smhook_torch.replay.archive import Reproduction, reproduce
from smhook_torch.steps.job import Job, Observer

__all__ = ["Reproduction", "observers", "reproduce"]


def observers(job: Job) -> list[Observer]:
    return [Switchboard(job)]
