"""Shows the probes how the loop treats the model: batches, modes, gradients and optimizers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from smhook.adapter import Array, Loaders, Mode, OpenStep, users_line
from smhook.probes import LayerMode, Probes
from smhook_torch import _private
from smhook_torch.models.model import Layer, Model
from smhook_torch.probes.epochs import Epochs
from smhook_torch.probes.experts import ListedExperts
from smhook_torch.probes.survey import Survey
from smhook_torch.probes.unregistered import Unregistered
from smhook_torch.steps.job import Call, Job, Observer
from smhook_torch.steps.optimizers import parameters_of
from smhook_torch.tensors import devices
from smhook_torch.tensors.graph import leaves_behind
from smhook_torch.tensors.nested import batches_in, values_of
from smhook_torch.tensors.shards import PLAIN

_GRADIENTS_LOOKED_AT = 4

_Leftovers = list[list[Tensor]]


class Loop(Observer):
    def __init__(self, job: Job, probes: Probes, survey: Survey, epochs: Epochs) -> None:
        self._epochs = epochs
        self._job, self._variables = job, job.variables
        self._probes = probes
        self._survey = survey
        #: Models that have run with autograd on. Others, such as a teacher, are not in training.
        self._learners: set[Model] = set()
        self._experts: dict[Model, ListedExperts] = {}
        #: Each parameter's tensor, by id, and its version when that was first seen.
        self._firsts: dict[str, tuple[int, int]] = {}
        self._unregistered = Unregistered(job)
        self._loaders = Loaders(DataLoader, lambda x: (x.batch_sampler.batch_size, len(x.dataset)))
        self._reset()

    def _reset(self) -> None:
        self._is_used = False
        self._stale = 0
        self._has_batch = self._has_examples = False
        #: For each backward pass, the parameters that it reaches and the optimizers stepped before.
        self._passes: list[tuple[set[int], set[Optimizer]]] = []
        self._updated: set[Optimizer] = set()
        #: Each layer's modes in this step, apart for calls with and without autograd.
        self._modes: dict[bool, dict[Layer, LayerMode]] = {True: {}, False: {}}
        #: Before each backward pass, whether some gradients held values: by optimizer, with None
        #: for all parameters; and for each update that is over.
        self._leftovers: dict[Optimizer | None, _Leftovers] = {}
        self._updates: list[_Leftovers] = []
        self._with_gradient: set[str] | None = None

    def forward_began(self, call: Call) -> None:
        if (step := self._due_step()) is None or call.model.root.is_loss:
            return
        is_learning = torch.is_grad_enabled()
        modes = self._modes[is_learning]
        for layer, mode in _modes_in(call):
            # One call in the right mode is enough: a GAN may rest each half in turn.
            if layer not in modes or mode.training == is_learning:
                modes[layer] = mode
        if is_learning:
            self._learners.add(call.model)
        if not self._has_batch and (is_learning or step.mode is Mode.EVAL):
            self._show_batch(step, call, is_learning)

    def evaluated(self, scores: Tensor, labels: Tensor, is_of_classes: bool) -> None:
        if (step := self._due_step()) is not None and {type(scores), type(labels)} <= set(PLAIN):
            self._probes.labels(step, labels.detach())
            # Training's are counted only where they are a classifier's, and not tokens.
            if is_of_classes and self._probes.classes.has_training:
                self._probes.classes(step, labels.detach(), scores.detach())

    def forward_ended(self, call: Call, output: Any) -> None:
        if torch.is_grad_enabled() and self._due_step() is not None:
            self._unregistered.search(call, output)

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        if self._due_step() is None:
            return
        # With one optimizer there is no rival, and the graph need not be walked.
        if len(self._job.optimizers) > 1 or self._updated:
            self._passes.append((self._reached_from(roots), set(self._updated)))
        for optimizer in self._optimizers():
            passes = self._leftovers.setdefault(optimizer, [])
            if all(passes):  # a pass that found no gradients at all has settled it
                # Nobody clears those of a layer that has been replaced.
                known, held = self._variables.identities, self._parameters_of(optimizer)
                passes.append(_hold_values([each for each in held if id(each) in known]))

    def backward_ended(self) -> None:
        if not self._job.optimizers and self._due_step() is not None:
            self._note_gradients()  # a loop that updates by hand clears them unseen

    def before_update(self, optimizer: Optimizer) -> None:
        if self._due_step() is not None:
            if None in self._leftovers:
                self._with_gradient = None
            self._note_gradients()
            self._judge_staleness(optimizer)
            self._updated.add(optimizer)
            self._unregistered.settle()
            known = self._variables.identities
            self._stale += sum(
                id(x) not in known and x.grad is None for x in parameters_of(optimizer)
            )

    def after_update(self, optimizer: Optimizer | None) -> None:
        if optimizer is None and self._due_step() is not None:
            self._judge_staleness(None)

    def step_ending(self, step: OpenStep) -> None:
        if not self._is_used:
            return
        is_training = step.mode is Mode.TRAIN
        if modes := self._modes[True] or ({} if is_training else self._modes[False]):
            self._probes.layer_modes(step, modes.values())
        if len(self._updated) > 1 and self._has_rivals():
            self._probes.rivals(step)
        if self._updates:
            self._show_staleness(step, self._updates)
        if is_training and self._with_gradient is not None:
            self._show_parameters(step, self._with_gradient)
        self._reset()

    def _due_step(self) -> OpenStep | None:
        step = self._job.probed_step()
        self._is_used |= step is not None
        return step

    def _optimizers(self) -> Sequence[Optimizer | None]:
        """None stands for an update by hand, of all parameters."""
        return [*self._job.optimizers] or [None]

    def _parameters_of(self, optimizer: Optimizer | None) -> list[Tensor]:
        if optimizer is None:
            return [each.tensor for each in self._variables.parameters]
        return parameters_of(optimizer)

    def _show_batch(self, step: OpenStep, call: Call, is_learning: bool) -> None:
        if not (inputs := batches_in((call.args, call.kwargs))):
            return
        rows, plain = len(inputs[0]), [each.detach() for each in inputs]
        if is_learning:
            self._has_batch = True
            batches = inputs[0].untyped_storage().nbytes() / inputs[0].nbytes
            known, count = batches if batches >= 2 else None, self._loaders.counter_for(inputs[0])
            self._probes.batch(step, plain, rows, known, count)
        # Beside a list of edges, the rows are a graph's nodes, which validation may well share.
        is_graph = any(len(x) != rows and x.dtype is torch.int64 and x.dim() > 1 for x in inputs)
        if not (is_graph or (self._has_examples and not is_learning)):
            self._has_examples = True
            facts = self._epochs.known() if step.mode is Mode.EVAL else {}
            plain = [x for x in plain if len(x) == rows]
            model = id(call.module)
            self._probes.validation(step, plain, model, users_line, may_learn=is_learning, **facts)

    def _reached_from(self, roots: Sequence[Tensor]) -> set[int]:
        """An optimizer whose parameters are all frozen counts: a GAN may rest each half so."""
        reached = set(map(id, leaves_behind(roots)))
        for parameters in map(self._parameters_of, self._job.optimizers):
            if not any(each.requires_grad for each in parameters):
                reached.update(map(id, parameters))
        return reached

    def _has_rivals(self) -> bool:
        """Whether a loss ran through a model that learns from another loss instead.

        Two optimizers on one loss do not, nor do models that each keep to their own.
        """
        held = {each: set(map(id, self._parameters_of(each))) for each in self._updated}
        holders = Counter(each for ids in held.values() for each in ids)
        own = {x: {each for each in ids if holders[each] == 1} for x, ids in held.items()}
        earlier: list[set[Optimizer]] = []
        for parameters, updated in self._passes:
            # Sharding and reentrant checkpoints hide parameters, so any may be there.
            reached = {x for x in own if own[x] & parameters} or set(own)
            is_late = reached & updated and reached - updated
            if is_late or any(reached < other or other < reached for other in earlier):
                return True
            earlier.append(reached)
        return False

    def _judge_staleness(self, optimizer: Optimizer | None) -> None:
        if (passes := self._leftovers.pop(optimizer, None)) is not None:
            self._updates.append(passes)

    def _show_staleness(self, step: OpenStep, updates: list[_Leftovers]) -> None:
        """An update's gradients are stale if they were clear before none of its passes."""

        def judge(*values: Array) -> None:
            known = iter(values)
            held = [[[bool(next(known)) for _ in flags] for flags in each] for each in updates]
            self._probes.stale_gradients(step, any(all(map(any, each)) for each in held))

        devices.when_known(step, [x for each in updates for flags in each for x in flags], judge)

    def _note_gradients(self) -> None:
        reached = {x.name for x in self._variables.parameters if x.tensor.grad is not None}
        self._with_gradient = reached | (self._with_gradient or set())

    def _show_parameters(self, step: OpenStep, with_gradient: set[str]) -> None:
        optimizers, variables = self._job.optimizers, self._variables.parameters
        held = {id(x) for each in self._optimizers() for x in self._parameters_of(each)}
        # A layer that runs seldom, as an expert does, may have learnt between the probed steps.
        with_state = {id(x) for each in optimizers for x, state in each.state.items() if state}
        # A target network gets gradients if the script does not trouble to stop them.
        copies = {x.layer.model for x in variables if id(x.tensor) in self._survey.passes.copies}
        trainable: list[str] = []
        frozen: list[str] = []
        replaced: list[str] = []
        for each in variables:
            tensor, name, version = each.tensor, each.name, _private.version(each.tensor)
            if self._firsts.setdefault(name, (id(tensor), version))[0] != id(tensor):
                self._firsts[name] = (id(tensor), version)
                replaced.append(name)
            has_changed = self._firsts[name][1] != version
            if id(tensor) in with_state or (has_changed and id(tensor) in held):
                with_gradient.add(name)
            is_learner = each.layer.model in self._learners or tensor.grad is not None
            is_learner &= each.layer.model not in copies
            is_meant_to_learn = is_learner or (bool(optimizers) and id(tensor) in held)
            (trainable if tensor.requires_grad and is_meant_to_learn else frozen).append(name)
        self._experts |= {x: ListedExperts(x) for x in self._learners - self._experts.keys()}
        chosen, experts = self._probes.routing.chosen, self._experts.values()
        self._probes.parameters(
            step,
            trainable=trainable,
            frozen=frozen,
            optimized=[each.name for each in variables if id(each.tensor) in held],
            with_gradient=with_gradient,
            experts=sorted(layer.path for each in experts for layer in each.holders),
            idle=[name for each in experts for name in each.passed_over(with_gradient, chosen)],
            spare=[each.name for each in variables if id(each.tensor) in self._survey.spare],
            not_run={each.name for each in variables if not self._has_run(each.layer.module)},
            replaced=replaced,
            stale=self._stale,
            unregistered=self._unregistered.names,
        )

    def _has_run(self, module: nn.Module) -> bool:
        """A container's call does not show that it used the parameters that it holds itself."""
        return id(module) in self._survey.called and not _private.children(module).items()


def _hold_values(parameters: list[Tensor]) -> list[Tensor]:
    gradients = [each.grad for each in parameters if each.grad is not None]
    values = (values_of(each) for each in gradients[-_GRADIENTS_LOOKED_AT:])
    return [each.any() for each in values if each is not None]


def _modes_in(call: Call) -> Iterator[tuple[Layer, LayerMode]]:
    layers = call.model.layers
    inside = None if call.module is call.model.module else set(map(id, call.module.modules()))
    for path, layer in layers.items():
        module = layer.module
        is_norm = isinstance(module, _private.Norm) and module.track_running_stats
        if not (is_norm or _drops_out(module)) or (inside is not None and id(module) not in inside):
            continue
        parent = layers.get(path.rpartition(".")[0], layer).module
        # Fixed statistics for fine-tuning, and Monte Carlo dropout, are set layer by layer.
        if module.training != parent.training and module.training != is_norm:
            continue
        is_frozen = _is_frozen(layer)
        yield layer, LayerMode(path or call.model.name, layer.type, module.training, is_frozen)


def _is_frozen(layer: Layer) -> bool:
    """Whether the nearest parameters, its own or those of a module around it, are all frozen."""
    while not (parameters := list(layer.module.parameters())) and layer.path:
        layer = layer.model.layers[layer.path.rpartition(".")[0]]
    return not any(each.requires_grad for each in parameters)


def _drops_out(module: Any) -> bool:
    if isinstance(module, _private.Dropout):
        return bool(module.p > 0)
    return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and module.dropout > 0
