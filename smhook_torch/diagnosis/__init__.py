"""What the rules need from a PyTorch job: probes, the place of a first NaN, and a common stop."""

from smhook.probes import Probes
from smhook_torch.diagnosis.activations import Activations
from smhook_torch.diagnosis.archive import Reproduction, reproduce
from smhook_torch.diagnosis.group_stop import GroupStop
from smhook_torch.diagnosis.incidents import Incidents
from smhook_torch.diagnosis.last_step import LastStep
from smhook_torch.diagnosis.loop import Loop
from smhook_torch.diagnosis.losses import Losses
from smhook_torch.diagnosis.replicas import Replicas
from smhook_torch.observer import Job, Observer

__all__ = ["Reproduction", "observers", "reproduce"]


def observers(job: Job) -> list[Observer]:
    probes = Probes(job.recorder)
    activations = Activations(job, probes)
    return [
        Incidents(job),
        activations,
        Losses(job, probes, activations),
        Loop(job, probes),
        Replicas(job, probes),
        LastStep(job),
        GroupStop(job),
    ]
