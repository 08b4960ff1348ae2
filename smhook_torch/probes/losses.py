"""Reads from the loss's graph what it compared, and whether its arguments fit it.

The graph shows a functional or hand-written loss as well as a module.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smhook.adapter import Array, Mode, OpenStep, users_line
from smhook.probes import AxisFault, Probes
from smhook_torch import _private
from smhook_torch.probes.activations import Activations
from smhook_torch.probes.objective import REARRANGES, Objective, source_of
from smhook_torch.probes.shapes import find_broadcast, find_wrong_axis
from smhook_torch.probes.survey import Survey
from smhook_torch.probes.tokens import Tokens, picks_targets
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
_THEN_EVERY = 16  # looks
_MOST_CALLS = 16


class _Call(NamedTuple):
    """Of a loss function. Its scores may be too large to keep."""

    function: str
    line: str | None
    shape: tuple[int, ...]
    #: The node of the scores, their largest value, and the target: where the graph will lack them.
    source: Any = None
    largest: Tensor | None = None
    target: Tensor | None = None


class Losses(Observer):
    def __init__(self, job: Job, probes: Probes, activations: Activations, survey: Survey) -> None:
        self._job = job
        self._probes = probes
        self._activations = activations
        #: By the node of a compiled model's output: whether that is rows of probabilities.
        self._compiled_softmaxes: dict[int, Tensor] = {}
        self._updated_at = -1
        #: Whether a backward pass has ever followed an update within a step.
        self._takes_turns = False
        self._looks = 0
        #: By the node of each result, since the last backward pass.
        self._calls: dict[Any, _Call] = {}
        self._lines: dict[str, str | None] = {}
        self._tokens, self._has_shown_tokens = Tokens(probes), False
        survey.listeners.append(self._layer_returned)

    @property
    def _is_thorough(self) -> bool:
        """A loss seldom changes its form, so after the first looks few read all of it."""
        is_due = self._looks < self._probes.tokens.LOOKS or not self._looks % _THEN_EVERY
        return is_due and self._job.probed_step() is not None

    @property
    def _wants_tokens(self) -> bool:
        is_early = self._looks < self._probes.tokens.LOOKS and not self._has_shown_tokens
        return is_early and self._job.probed_step() is not None

    def forward_began(self, call: Call) -> None:
        if self._wants_tokens and torch.is_grad_enabled():
            self._tokens.model_called(call)

    def _layer_returned(self, module: nn.Module, given: Tensor, result: Tensor) -> None:
        if self._wants_tokens and torch.is_grad_enabled():
            self._tokens.layer_returned(module, given, result)

    def loss_computed(self, function: str, scores: Any, target: Any, result: Tensor) -> None:
        is_plain = type(scores) in PLAIN and type(target) in PLAIN and scores.numel()
        if not (self._is_thorough and is_plain and len(self._calls) < _MOST_CALLS):
            return
        call = _Call(function, users_line(), tuple(scores.shape), scores.grad_fn)
        if function in ("nll_loss", "kl_div"):
            call = call._replace(largest=scores.detach().max().float())
        elif function == "cross_entropy" and target.is_floating_point():
            call = call._replace(target=target.detach())
        self._calls[result.grad_fn] = call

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
        if self._is_thorough:
            self._judge_arguments(step, roots, near)
        self._judge_logits(step, nodes)
        self._calls.clear()
        self._tokens.reset()
        self._compiled_softmaxes.clear()
        compared = [x for x in nodes if x.name() in ("NllLossBackward0", *_BINARY)]
        # Several heads have classes of their own, and a GAN's labels are no data.
        self._takes_turns |= self._updated_at == step.global_step
        if len(compared) == 1 and not (self._takes_turns and len(self._job.optimizers) > 1):
            self._count_classes(step, compared[0])

    def before_update(self, optimizer: Optimizer) -> None:
        if (step := self._job.recorder.step) is not None:
            self._updated_at = step.global_step

    def step_ending(self, step: OpenStep) -> None:
        self._looks += step.mode is Mode.TRAIN and self._job.probed_step() is not None
        self._has_shown_tokens = False
        self._calls.clear()
        self._tokens.reset()

    def _line_of(self, node: Any) -> str | None:
        """That of the loss function which made the node, else that of the backward pass."""
        number = _private.node_number(node)
        for result, call in self._calls.items():
            first = -1 if call.source is None else _private.node_number(call.source)
            if first < number <= _private.node_number(result):
                return call.line
        return users_line()

    def _judge_arguments(self, step: OpenStep, roots: Sequence[Tensor], near: list[Any]) -> None:
        shapes = self._probes.shapes
        compares, found = find_broadcast(roots)
        if compares:
            shapes.broadcast(step, found and found[1:], found and self._line_of(found[0]))
        for node in (x for x in near if x.name() in _HAS_TARGET):
            if (fault := find_wrong_axis(node)) or node.name() in _OF_LOSSES:
                shapes.class_axis(step, fault, fault and self._line_of(node))
        for result, call in self._calls.items():
            if result in near and call.target is not None:
                self._judge_soft_targets(step, call, call.target)
            elif result in near and call.largest is not None:
                self._judge_log_probabilities(step, roots, call, call.largest)
        # Several heads may predict several tokens ahead.
        pickers = list(filter(picks_targets, near)) if self._wants_tokens else []
        if len(pickers) == 1:
            self._has_shown_tokens = True
            self._tokens.show(step, roots, pickers[0], self._line_of(pickers[0]))

    def _judge_soft_targets(self, step: OpenStep, call: _Call, target: Tensor) -> None:
        """A cross-entropy's targets add up to 1 along its classes."""
        shape, axis = call.shape, min(len(call.shape) - 1, 1)
        errors = [(target.sum(x, dtype=torch.float32) - 1).abs().max() for x in (axis, -1)]

        def show(along_classes: Array, along_last: Array) -> None:
            fault = None
            if along_classes > 0.5 and (len(shape) == 1 or shape[1:] == (1,)):
                fault = AxisFault("binary", shape, axis)
            elif along_last < 0.02 < along_classes:
                fault = AxisFault("targets", shape, len(shape) - 1)
            self._probes.shapes.class_axis(step, fault, fault and call.line)

        devices.when_known(step, errors, show)

    def _judge_log_probabilities(
        self, step: OpenStep, roots: Sequence[Tensor], call: _Call, largest: Tensor
    ) -> None:
        source = call.source
        source = source_of(source) if source and operation(source) in REARRANGES else source
        layer = self._activations.layer_that_made(source) if source else None
        name, is_squashed = layer.name if layer else None, source and source.name() in _SQUASHES
        # Beside other terms, nll_loss may only pick scores, as in a cross-entropy made by hand.
        if call.function == "nll_loss" and (is_squashed or not Objective(roots).is_of_labels_alone):
            return

        def show(largest: Array) -> None:
            is_missing, logits = bool(largest > 0.01), self._probes.logits
            logits.missing(step, call.function, "log-probabilities", is_missing, name, call.line)

        devices.when_known(step, [largest], show)

    def _judge_logits(self, step: OpenStep, nodes: list[Any]) -> None:
        squashed: dict[str, Any] = {}
        for node in nodes:
            if (loss := _TAKES_LOGITS.get(node.name())) is None:
                continue
            source = source_of(node)
            name = "" if source is None else source.name()
            if loss == "nll_loss" and name == "LogSoftmaxBackward0":
                continue
            is_compiled = name and _private.node_number(source) in self._compiled_softmaxes
            if name in _SQUASHES or (is_compiled and squashed.get(loss) is None):
                squashed[loss] = node, source
            else:
                squashed.setdefault(loss, None)
        for loss, found in squashed.items():
            if found is None:
                self._probes.logits(step, loss, None)
            else:
                self._show_squashed(step, loss, *found)

    def _show_squashed(self, step: OpenStep, loss: str, node: Any, source: Any) -> None:
        layer = self._activations.layer_that_made(source)
        found = _SQUASHES.get(source.name(), "softmax"), layer.name if layer else None
        if self._is_thorough:
            self._lines[loss] = self._line_of(node)

        def show(is_squashed: object = True) -> None:
            facts = (*found, self._lines.get(loss)) if is_squashed else (None,)
            self._probes.logits(step, loss, *facts)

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
