"""Whether what the model does feeds back into its loss, so that the loss need not fall."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from smhook.adapter import Array, Mode, OpenStep
from smhook.probes import Motion, Probes
from smhook_torch.probes.objective import Objective
from smhook_torch.probes.survey import Survey
from smhook_torch.steps.job import Job, Observer
from smhook_torch.tensors import devices

_FIRST_LOOKS = 10
_WEIGHTS_LOOKED_AT = 1024
_GROWN = 1.5
_MANY = 4  # a few coefficients of a loss's terms are no returns


class Feedback(Observer):
    def __init__(self, job: Job, probes: Probes, survey: Survey) -> None:
        self._job = job
        self._probes = probes
        self._survey = survey
        self._motion: Motion | None = None
        self._looks = self._summands = self._first_summands = 0
        self._earlier_weights: tuple[float, ...] | None = None

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        if (step := self._job.probed_step()) is None or self._motion:
            return
        objective = Objective(roots, is_scaled=self._job.signals.loss_scale is not None)
        if (classes := objective.classes) is not None:
            self._probes.cross_entropy(step, classes)
        self._summands = max(self._summands, objective.count_summands())
        if weights := [each for each in objective.weights_of_likelihoods() if each.numel()]:
            device = next((x.device for x in weights if not x.is_cpu), weights[0].device)
            values = torch.cat([each.flatten().float().to(device) for each in weights])
            summary = torch.stack([*values.aminmax(), values.sum()])
            judge = functools.partial(self._judge_weights, step)
            devices.when_known(step, [summary, values[:_WEIGHTS_LOOKED_AT]], judge)

    def step_ending(self, step: OpenStep) -> None:
        if step.mode is not Mode.TRAIN or self._job.probed_step() is None:
            return
        teachers = self._survey.passes.teachers
        self._looks += 1
        if self._looks <= _FIRST_LOOKS:
            self._first_summands = self._summands
        self._motion = self._motion or self._survey.motion
        if not self._motion and any(each.has_changed for each in teachers):
            self._motion = "targets"
        if not self._motion and self._summands > _GROWN * self._first_summands > 0:
            self._motion = "length"
        may_move = teachers or self._summands >= _MANY
        if self._motion or may_move:
            self._probes.moving_loss(step, self._motion)

    def _judge_weights(self, step: OpenStep, summary: Array, values: Array) -> None:
        if not self._motion and self._reinforces(summary, values):
            self._motion = "choices"
            self._probes.moving_loss(step, self._motion)  # on a device, the step has ended by now

    def _reinforces(self, summary: Array, values: Array) -> bool:
        """A policy gradient weights the likelihood of the model's own choices by how they paid."""
        low, high, total = summary.tolist()
        # No weight of a label is negative; one of a choice is, if it paid less than expected.
        if len(values) >= _MANY and low < 0 < high:
            return True
        earlier, self._earlier_weights = self._earlier_weights, (low, high, total)
        if earlier is None or earlier == self._earlier_weights:
            return False
        if self._survey.draws_from_outputs:
            return True
        return self._survey.passes.has_episodes and len(set(values.tolist())) >= _MANY
