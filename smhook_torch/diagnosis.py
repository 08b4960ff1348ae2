"""Connects each probe, and the search for a NaN, only on the steps that need it."""

from smhook.adapter import FirstNaN, Listener, Mode, OpenStep, Step
from smhook.adapter.audit import Audit
from smhook.probes import Probes
from smhook_torch.audit.calls import AuditedCalls
from smhook_torch.probes.activations import Activations
from smhook_torch.probes.ends import Ends
from smhook_torch.probes.feedback import Feedback
from smhook_torch.probes.frozen import FrozenNorms
from smhook_torch.probes.gradients import Clipping, Discards
from smhook_torch.probes.loop import Loop
from smhook_torch.probes.losses import Losses
from smhook_torch.probes.renewals import Overwrites, Renewals
from smhook_torch.probes.replicas import Replicas
from smhook_torch.probes.spikes import Spikes
from smhook_torch.probes.survey import Survey
from smhook_torch.probes.transformers import Transformers
from smhook_torch.replay.incidents import Incidents
from smhook_torch.replay.last_step import LastStep
from smhook_torch.steps.job import Job, Observer


class Diagnosis(Listener):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._probes, self._first_nan = Probes(job.recorder), FirstNaN(job.recorder)
        self._audit = Audit(job.recorder)
        self._make_parts()

    def attempt_began(self) -> None:
        """What was seen before a return to a checkpoint must not be compared."""
        self._connect(False, False)
        self._make_parts()

    def step_began(self, step: OpenStep) -> None:
        plan, self.last_step.step = step.plan, step
        # A step that begins as evaluation may turn out to be training, and then be due.
        may_probe = plan.health and (plan.health_due or step.mode is not Mode.TRAIN)
        if (plan.health, may_probe) != self._connected:
            self._connect(plan.health, may_probe)
        if may_probe:
            self._replicas.begin(step)

    def step_ended(self, step: Step) -> None:
        self._spikes.probe.step_ended(step)

    def _make_parts(self) -> None:
        job, probes = self._job, self._probes
        self._incidents, self.last_step = Incidents(job, self._first_nan), LastStep(job)
        self.renewals, overwrites = Renewals(job, probes), Overwrites(job, probes)
        self._spikes = Spikes(job, self._incidents.tape, probes, overwrites)
        self._replicas, self._survey = Replicas(job, probes), Survey(job)
        activations, survey = Activations(job, probes), self._survey
        on_looks: list[Observer] = [
            Transformers(job, probes),
            activations,
            Losses(job, probes, activations, survey),
            Feedback(job, probes, survey),
            Ends(job, probes, activations, survey),
            Loop(job, probes, survey, self._spikes.epochs),
            self._replicas,
            Discards(job, probes),
            Clipping(job, probes),
            overwrites,
            FrozenNorms(job, probes, survey),
        ]
        if job.recorder.settings.audit:
            on_looks.append(AuditedCalls(job, self._audit))
        self._groups: tuple[list[Observer], ...] = [self._spikes, self._incidents, survey], on_looks
        self._connected = (False, False)

    def _connect(self, on_every_step: bool, when_due: bool) -> None:
        observers, wanted = self._job.observers, (on_every_step, when_due)
        for group, is_wanted, was in zip(self._groups, wanted, self._connected, strict=True):
            if is_wanted != was:
                (observers.add if is_wanted else observers.remove)(group)
        if not on_every_step:
            self._survey.detach()
            self._spikes.detach()
            self.renewals.detach()
        elif not self._connected[0]:
            self.renewals.attach()
        self._connected = wanted
