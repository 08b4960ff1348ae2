"""Updates that call no optimizer hook: those a GradScaler skips, and those written by hand.

They are noticed afterwards, when the loop next does something that the hook sees.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState

from smhook.adapter import Kind, OpenStep
from smhook_torch import _private
from smhook_torch.steps.clock import Steps
from smhook_torch.steps.fingerprint import Fingerprint
from smhook_torch.steps.job import Job
from smhook_torch.steps.updates import Updates

#: How often the weights may change before an optimizer that exists is no longer waited for.
_FORGIVEN_CHANGES = 2


class UnseenUpdates:
    def __init__(self, job: Job, steps: Steps, updates: Updates) -> None:
        self._job, self._steps, self._updates = job, steps, updates
        self._variables, self._optimizers = job.variables, job.known_optimizers
        #: The scaler's record of each optimizer, which its `update` replaces with a new one.
        self._scaler_states: Mapping[int, Any] | None = None
        #: The parameters as they were, kept only while no optimizer has been seen.
        self._fingerprint: tuple[OpenStep, Fingerprint] | None = None
        self._is_updated_by_hand = False
        self._changes = 0

    def catch_up(self, step: OpenStep) -> None:
        self._updates.forget_call()
        if self._scaler_states is not None:
            self._find_skipped(self._scaler_states)
        elif not self._job.optimizers and (fingerprint := self._fingerprint_of(step)):
            self._find_update_by_hand(fingerprint)

    # Skipped by a scaler

    def watch_scaler(self, scaler: GradScaler) -> None:
        if _private.scaler_states(scaler) is not self._scaler_states:
            self._scaler_states = _private.scaler_states(scaler)
            self._updates.stepped.clear()

    def _find_skipped(self, states: Mapping[int, Any]) -> None:
        scaler, stepped = self._job.signals.scaler, self._updates.stepped
        is_over = scaler is None or _private.scaler_states(scaler) is not states
        if is_over:
            self._scaler_states = None
        for identity, state in list(states.items()):
            if identity not in stepped and (is_over or state["stage"] is OptState.STEPPED):
                stepped.add(identity)
                optimizer = self._optimizers.by_identity(identity)
                known = None if optimizer is None else self._optimizers.know(optimizer)
                if optimizer is None or known is not None:
                    self._updates.note_unseen(known, is_skipped=True)

    # Written by hand. These are called only while no optimizer has been seen.

    def forward_ended(self, step: OpenStep) -> None:
        """This is all that a loop with torch.autograd.grad shows."""
        if fingerprint := self._fingerprint_of(step):
            fingerprint.accept_weights()  # a pass may write them, as max_norm does
        elif torch.is_grad_enabled():
            self._fingerprint = step, Fingerprint(self._variables.parameters, after_backward=False)

    def backward_ended(self, step: OpenStep) -> None:
        """No optimizer may ever come, and the loop may clear the gradients unseen."""
        variables = self._variables
        self._fingerprint = step, Fingerprint(variables.parameters, after_backward=True)
        reached = [each for each in variables.parameters if each.tensor.grad is not None]
        if Kind.GRADIENT in step.plan.kinds:
            variables.take_gradients(step, reached)
        # An accelerator's memory is too dear to hold a copy of the weights on a guess.
        is_affordable = self._is_updated_by_hand or all(each.tensor.is_cpu for each in reached)
        if Kind.UPDATE in step.plan.kinds and is_affordable:
            variables.remember(step, reached)

    def _fingerprint_of(self, step: OpenStep) -> Fingerprint | None:
        return self._fingerprint[1] if self._fingerprint and self._fingerprint[0] is step else None

    def _find_update_by_hand(self, fingerprint: Fingerprint) -> None:
        has_changed = fingerprint.weights_changed()
        if not (has_changed or fingerprint.gradients_were_cleared()):
            return
        self._fingerprint, progress = None, self._steps.progress
        self._changes += has_changed
        if has_changed and self._is_an_optimizer_coming():
            # Sharpness-aware training perturbs weights; a checkpoint is loaded after a trial run.
            self._steps.was_no_update(is_training=True)
        elif has_changed or progress.is_training or not progress.called:
            self._is_updated_by_hand = True
            self._updates.note_unseen(None, is_skipped=False)
        else:
            self._steps.was_no_update(is_training=False)

    def _is_an_optimizer_coming(self) -> bool:
        is_early = not self._is_updated_by_hand and self._changes <= _FORGIVEN_CHANGES
        return is_early and bool(self._optimizers.search())
