"""The first NaN: tapes each training step, and has it checked while its weights are intact."""

import math
from typing import Any

import torch
from torch.optim import Optimizer

from smhook.adapter import FirstNaN, Mode, OpenStep
from smhook_torch.replay.investigator import Investigator
from smhook_torch.replay.tape import Tape
from smhook_torch.steps.job import Call, Job, Observer


class Incidents(Observer):
    def __init__(self, job: Job, first_nan: FirstNaN) -> None:
        self._job = job
        self._recorder = job.recorder
        self._tape = self.tape = Tape()
        self._first_nan = first_nan
        self._investigator = Investigator(job, self._tape, first_nan)
        #: The step of the last update.
        self._updated: OpenStep | None = None
        #: Whether the latest backward pass has been checked.
        self._is_checked = False

    def forward_began(self, call: Call) -> None:
        step, kept, tape = self._recorder.step, self._recorder.settings.incidents, self._tape
        is_taped = step and (step.mode is Mode.TRAIN or torch.is_grad_enabled())
        tape.thorough = kept == "full"
        if is_taped and kept != "off" and self._first_nan.has_budget:
            if self._is_checked and not tape.thorough:  # a spike may be in any of them
                tape.drop_finished()
            tape.begin_call(call)

    def forward_ended(self, call: Call, output: Any) -> None:
        self._tape.end_call(call, output)

    def backward_ended(self) -> None:
        self._tape.backward_passes += 1
        # Finding an update by hand takes a wait for the device in any case.
        is_by_hand = not self._job.optimizers
        self._is_checked = self._investigator.check(is_final=is_by_hand, may_wait=is_by_hand)

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._is_checked:
            self._check_once()
        if len(self._tape.calls) > 1:
            self._investigator.check_abandoned(self._tape.passed_over())
            self._tape.forget_passed_over()
        if self._investigator.write_note is not None:
            self._write_incident()
            recorder = self._recorder
            if recorder.settings.may_stop and recorder.worker.world_size == 1:
                recorder.end_step()  # so that the rules stop the job before its weights are spoilt

    def after_update(self, optimizer: Optimizer | None) -> None:
        # Reading all weights on every step would double the cost of `health`.
        if optimizer is not None and (self._tape.thorough or _has_bad_rate(optimizer)):
            self._investigator.check_weights()
        self._updated = self._recorder.step
        self._start_afresh(carry=True)

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        self._check_once(may_wait=True)  # the scaler has waited already
        self.after_update(optimizer)

    def passes_over(self, step: OpenStep) -> None:
        if self._updated is step:
            return
        if self._tape.backward_passes:
            self._check_once()
        elif step.mode is Mode.TRAIN:
            self._investigator.check_abandoned(self._tape.calls)
        self._start_afresh(carry=False)

    def detach(self) -> None:
        self._start_afresh(carry=False)

    def _check_once(self, may_wait: bool = False) -> None:
        if not self._is_checked:
            self._is_checked = self._investigator.check(is_final=True, may_wait=may_wait)

    def _write_incident(self) -> None:
        """Not before the update, which alone may show the step that a pass belongs to."""
        write, self._investigator.write_note = self._investigator.write_note, None
        if write is not None:
            self._recorder.on_current_step(write)

    def _start_afresh(self, carry: bool) -> None:
        if self._investigator.write_note is not None:
            self._write_incident()
        self._tape.clear(carry)
        self._is_checked = False


def _has_bad_rate(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        if isinstance(rate := group.get("lr"), float) and not math.isfinite(rate):
            return True
    return False
