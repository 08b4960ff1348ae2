"""Shows the probes both ends of a model: what its first layer gets, and what it gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from smhook.probes import Probes
from smhook_torch.probes.activations import Activations
from smhook_torch.probes.objective import REARRANGES, source_of
from smhook_torch.probes.survey import Survey
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.tensors.graph import operation
from smhook_torch.tensors.nested import batches_in


class Ends(Observer):
    """The last call before a backward pass makes the predictions, if the loop calls parts."""

    def __init__(self, job: Job, probes: Probes, activations: Activations, survey: Survey) -> None:
        self._job = job
        self._probes = probes
        self._activations = activations
        self._last: tuple[list[Tensor], list[Tensor], str | None, str] | None = None
        #: The latest step that was asked for its output, and the answer.
        self._asked = (-1, False)
        self._has_first_layer = False
        survey.listeners.append(self._layer_returned)

    def forward_ended(self, call: Call, output: Any) -> None:
        if (step := self._job.probed_step()) is None or not torch.is_grad_enabled():
            return
        if self._asked[0] != step.global_step:
            self._asked = (step.global_step, self._probes.output.is_wanted())
        if not self._asked[1] or call.model.root.is_loss:
            return
        self._last = None
        if outputs := [each for each in batches_in(output) if each.grad_fn is not None]:
            node = outputs[0].grad_fn
            node = (operation(node) in REARRANGES and source_of(node)) or node
            layer = self._activations.layer_that_made(node)
            self._last = (
                [each.detach() for each in batches_in((call.args, call.kwargs))],
                [each.detach() for each in outputs],
                layer.name if layer else None,
                operation(node).lower(),
            )

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        last, self._last = self._last, None
        if last is not None and (step := self._job.probed_step()) is not None:
            self._asked = (step.global_step, False)
            self._probes.output(step, *last)

    def step_ending(self, step: object) -> None:
        self._last = None

    def _layer_returned(self, module: nn.Module, given: Tensor, result: Tensor) -> None:
        """A division inside `forward` has no layer whose output would show it."""
        if self._has_first_layer or (step := self._job.probed_step()) is None:
            return
        self._has_first_layer = True
        if given.dim() == 4 and given.is_floating_point() and batches_in(given):
            self._probes.first_images(step, torch.stack(given.detach().aminmax()).float())
