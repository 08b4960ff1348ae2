"""Reads from the loss's graph what it compared, and whether its logits were squashed already.

The graph shows a functional loss as well as a module, and nothing has to be patched.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from smhook.adapter import OpenStep
from smhook.probes import Probes
from smhook_torch import _private
from smhook_torch.probes.activations import Activations
from smhook_torch.probes.objective import REARRANGES
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.tensors import devices
from smhook_torch.tensors.graph import nodes_behind, operation
from smhook_torch.tensors.nested import tensors_in
from smhook_torch.tensors.shards import PLAIN

_NODES_NEAR_THE_LOSS = 100
_TAKES_LOGITS = {
    "LogSoftmaxBackward0": "cross_entropy",
    "NllLossBackward0": "nll_loss",
    "NllLoss2DBackward0": "nll_loss",
    "BinaryCrossEntropyWithLogitsBackward0": "binary_cross_entropy_with_logits",
}
_SQUASHES = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}
_BINARY = ("BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0")
_OF_LOSSES = frozenset({*_TAKES_LOGITS, *_BINARY})
_HAS_TARGET = _OF_LOSSES - {"LogSoftmaxBackward0"} | {
    f"{loss}LossBackward0" for loss in ("Mse", "SmoothL1", "Huber")
}


class Losses(Observer):
    def __init__(self, job: Job, probes: Probes, activations: Activations) -> None:
        self._job = job
        self._probes = probes
        self._activations = activations
        #: By the node of a compiled model's output: whether that is rows of probabilities.
        self._compiled_softmaxes: dict[int, Tensor] = {}
        self._updated_at = -1
        #: Whether a backward pass has ever followed an update within a step.
        self._takes_turns = False

    def forward_ended(self, call: Call, output: Any) -> None:
        if call.compiled and self._job.probed_step() is not None:
            for each in list(tensors_in(output).values())[:1]:
                if each.grad_fn is not None and _has_rows(each):
                    number = _private.node_number(each.grad_fn)
                    self._compiled_softmaxes[number] = _is_probabilities(each.detach())

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        if (step := self._job.probed_step()) is None:
            return
        near = list(itertools.islice(nodes_behind(roots), _NODES_NEAR_THE_LOSS))
        for node in itertools.islice((x for x in near if x.name() in _HAS_TARGET), 1):
            if type(labels := _private.saved(node, "target")) in PLAIN:
                self._probes.labels(step, labels)
        nodes = [node for node in near if node.name() in _OF_LOSSES]
        self._judge_logits(step, nodes)
        self._compiled_softmaxes.clear()
        compared = [x for x in nodes if x.name() in ("NllLossBackward0", *_BINARY)]
        # Several heads have classes of their own, and a GAN's labels are no data.
        self._takes_turns |= self._updated_at == step.global_step
        if len(compared) == 1 and not (self._takes_turns and len(self._job.optimizers) > 1):
            self._count_classes(step, compared[0])

    def before_update(self, optimizer: Optimizer) -> None:
        if (step := self._job.recorder.step) is not None:
            self._updated_at = step.global_step

    def _judge_logits(self, step: OpenStep, nodes: list[Any]) -> None:
        squashed: dict[str, Any] = {}
        for node in nodes:
            if (loss := _TAKES_LOGITS.get(node.name())) is None:
                continue
            source = _source_of(node)
            name = "" if source is None else source.name()
            if loss == "nll_loss" and name == "LogSoftmaxBackward0":
                continue
            is_compiled = name and _private.node_number(source) in self._compiled_softmaxes
            if name in _SQUASHES or (is_compiled and squashed.get(loss) is None):
                squashed[loss] = source
            else:
                squashed.setdefault(loss, None)
        for loss, source in squashed.items():
            if source is None:
                self._probes.logits(step, loss, None)
            else:
                self._show_squashed(step, loss, source)

    def _show_squashed(self, step: OpenStep, loss: str, source: Any) -> None:
        layer = self._activations.layer_that_made(source)
        found = _SQUASHES.get(source.name(), "softmax"), layer.name if layer else None

        def show(is_squashed: object = True) -> None:
            self._probes.logits(step, loss, *(found if is_squashed else (None, None)))

        if source.name() in _SQUASHES:
            show()
        else:
            devices.when_known(step, [self._compiled_softmaxes[_private.node_number(source)]], show)

    def _count_classes(self, step: OpenStep, node: Any) -> None:
        # Whoever weights the classes knows that they are uneven.
        if any(_private.saved(node, name) is not None for name in ("weight", "pos_weight")):
            return
        labels, scores = _private.saved(node, "target"), _private.saved(node, "self")
        if labels is None or scores is None or _compares_tokens(node):
            return
        if node.name() not in _BINARY:
            self._count(step, labels, scores, _private.saved(node, "ignore_index"))
        elif scores.shape[1:] in ((), (1,)):
            is_logit = "WithLogits" in node.name()
            self._count(step, labels, scores.sigmoid() if is_logit else scores, -1)

    def _count(self, step: OpenStep, labels: Tensor, scores: Tensor, ignored: int) -> None:
        if type(labels) in PLAIN and type(scores) in PLAIN:
            if 0 <= ignored < 2**62:
                labels = labels.masked_fill(labels == ignored, -1)
            self._probes.classes(step, labels, scores)


def _source_of(node: Any) -> Any:
    """The node that computed this one's first input, past those that only move values about."""
    source = node.next_functions[0][0]
    while source is not None and operation(source) in REARRANGES:
        source = source.next_functions[0][0]
    return source


def _compares_tokens(node: Any) -> bool:
    """Whether the rows were flattened from sequences or images, whose classes are never even."""
    source = node.next_functions[0][0]
    while source is not None and operation(source) in ("LogSoftmax", *REARRANGES):
        sizes = _private.saved(source, "self_sym_sizes") or ()
        if "View" in source.name() and sum(size > 1 for size in sizes) > 2:
            return True
        source = source.next_functions[0][0]
    return False


def _has_rows(output: Tensor) -> bool:
    return (
        type(output) in PLAIN and output.dim() > 1 and output.shape[-1] > 1 and output.numel() > 0
    )


def _is_probabilities(output: Tensor) -> Tensor:
    rows = output[(slice(8),) * (output.dim() - 1)].float()
    return (rows >= 0).all() & ((rows.sum(-1) - 1).abs() < 0.01).all()
