"""Connects each part of the diagnosis only on the steps that need it."""

from collections.abc import Callable
from typing import Any

from smhook.adapter import OpenStep
from smhook.capture.listener import Listener
from smhook.model.mode import Mode
from smhook.probes import Probes
from smhook_torch.diagnosis.group_stop import GroupStop
from smhook_torch.probes.activations import Activations
from smhook_torch.probes.feedback import Feedback
from smhook_torch.probes.loop import Loop
from smhook_torch.probes.losses import Losses
from smhook_torch.probes.replicas import Replicas
from smhook_torch.probes.short_batches import ShortBatches
from smhook_torch.probes.survey import Survey
from smhook_torch.replay.incidents import Incidents
from smhook_torch.replay.last_step import LastStep
from smhook_torch.steps.job import Job, Observer

_NONE: tuple[bool, ...] = (False, False, False)


class _Parts:
    """One attempt's. What was seen before a return to a checkpoint must not be compared."""

    def __init__(self, job: Job, probes: Probes) -> None:
        activations = Activations(job, probes)
        self.incidents = Incidents(job)
        self.last_step = LastStep(job)
        self.replicas = Replicas(job, probes)
        self.group_stop = GroupStop(job)
        self.survey = Survey(job)
        losses = [Losses(job, probes, activations), Feedback(job, probes, self.survey)]
        self.groups: tuple[list[Observer], ...] = (
            [self.incidents, self.last_step, self.survey, ShortBatches(probes)],
            [activations, *losses, Loop(job, probes, self.survey), self.replicas],
            [self.group_stop],
        )


class _Renewal(Listener):
    def __init__(self, renew: Callable[[], None]) -> None:
        self._renew = renew

    def attempt_began(self) -> None:
        self._renew()


class Switchboard(Observer):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._probes = Probes(job.recorder)
        self._parts = _Parts(job, self._probes)
        self._connected = _NONE
        job.recorder.listeners.add([_Renewal(self._renew)])

    def step_began(self, step: OpenStep) -> None:
        plan, parts = step.plan, self._parts
        # A step that begins as evaluation may turn out to be training, and then be due.
        may_probe = plan.health and (plan.health_due or step.mode is not Mode.TRAIN)
        stops = self._job.recorder.settings.may_stop
        if (wanted := (plan.health, may_probe, stops)) != self._connected:
            self._connect(wanted)
        parts.last_step.step = step
        if plan.health:
            parts.incidents.begin()
        if may_probe:
            parts.replicas.begin(step)
        if stops:
            parts.group_stop.begin(step)

    def job_failed(self, error: BaseException, place: dict[str, Any]) -> None:
        place |= self._parts.last_step.write(error)

    def _renew(self) -> None:
        self._connect(_NONE)
        self._parts = _Parts(self._job, self._probes)

    def _connect(self, wanted: tuple[bool, ...]) -> None:
        job = self._job
        for group, is_wanted, was in zip(self._parts.groups, wanted, self._connected, strict=True):
            if is_wanted != was:
                (job.add_observers if is_wanted else job.remove_observers)(group)
        if not wanted[0]:
            self._parts.survey.detach()
        self._connected = wanted
