"""Runs one recorded call again, forward and backward, and sees what turns non-finite."""

import contextlib
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from smhook_torch import _private
from smhook_torch.models.model import Layer, Model
from smhook_torch.replay.sandbox import CannotReplay, sandbox
from smhook_torch.replay.tape import Output, TapedCall, corner
from smhook_torch.replay.tracer import Cause, Site, Tracer
from smhook_torch.tensors.graph import leaves_behind
from smhook_torch.tensors.nested import (
    arguments_in,
    map_tensors,
    tensors_held_by,
    tensors_in,
    values_of,
    worst_value,
)

#: A gradient this small overflows nowhere, so what it turns non-finite is a real fault.
_SMALL_GRADIENT = 2.0**-8
#: Kernels differ between a compiled or fused run and its replay; dropout masks differ by more.
_TOLERANCE = 0.02


@dataclass
class Replay:
    #: The cause of a non-finite output, and of a non-finite gradient from finite ones.
    forward: Cause | None = None
    backward: Cause | None = None
    #: Whether the outputs are those that training saw.
    matches: bool = True
    #: Statistics of each layer's output, in execution order.
    layers: list[dict[str, Any]] = field(default_factory=list)


def obstacle_in(model: Model) -> str | None:
    """Why one rank cannot run this model alone, if so."""
    if model.is_sharded or model.is_flattened:
        return "the model is sharded, as by FSDP"
    for module in model.module.modules():
        if isinstance(module, nn.SyncBatchNorm) and module.training:
            return "SyncBatchNorm needs all ranks"
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            return f"a part of the model is wrapped in {type(module).__name__}"
    return None


def replay(call: TapedCall, loss_scale: float | None = None) -> Replay:
    """Leaves the model and all random state as they were. Raises CannotReplay."""
    if obstacle := obstacle_in(call.model):
        raise CannotReplay(obstacle)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # One thread, since autograd numbers its nodes per thread.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autocast(call.device.type, enabled=False))
        stack.enter_context(sandbox(call.module, call.device, call.buffers))
        tracer = Tracer({id(each.module): path for path, each in call.model.layers.items()})
        stack.callback(tracer.undo_writes)
        try:
            return _Run(call, tracer, loss_scale, stack).result
        except CannotReplay:
            raise
        except Exception as error:
            reason = f"the replay raised {type(error).__name__}: {error}"
            raise CannotReplay(reason[:300]) from error


def set_random_state(call: TapedCall) -> None:
    torch.set_rng_state(call.random_state)
    if call.device_random_state is not None:
        torch.get_device_module(call.device).set_rng_state(call.device_random_state, call.device)


class _Run:
    def __init__(
        self, call: TapedCall, tracer: Tracer, loss_scale: float | None, undo: contextlib.ExitStack
    ) -> None:
        self.result = Replay()
        self._call = call
        self._tracer = tracer
        # Only these have stand-ins: a subclass of Parameter is the script's own.
        self._leaves: list[Tensor] = [
            each
            for each in call.module.parameters()
            if type(each) is nn.Parameter and each.requires_grad
        ]
        if call.module.training != call.training:
            call.module.train(call.training)
        args, kwargs = self._admit_inputs()
        self._admit_state()
        self._watch_layers(undo)
        set_random_state(call)
        precision = torch.autocast(
            call.device.type, call.autocast, call.autocast is not None, cache_enabled=False
        )
        with tracer, precision, torch.set_grad_enabled(call.grad_enabled):
            outputs = tensors_held_by(call.module(*args, **kwargs))
        kept = call.outputs or {}
        pairs = [(outputs[path], kept[path]) for path in kept if path in outputs]
        self.result.matches = len(pairs) == len(kept) and all(_agree(*pair) for pair in pairs)
        self._judge_outputs(pairs)
        self._run_backward(_seeds(pairs, loss_scale))

    def _admit_inputs(self) -> Any:
        def fresh(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor.clone()
            self._leaves.append(tensor.detach().requires_grad_())
            with torch.enable_grad():
                return self._leaves[-1].clone()

        args, kwargs = map_tensors(fresh, self._call.inputs)
        copies = set(map(id, tensors_in((args, kwargs)).values()))
        for path, tensor in arguments_in(args, kwargs).items():
            cause = Cause("batch", holder=path, rank=-1)
            self._tracer.admit(tensor, cause, is_copy=id(tensor) in copies)
        return args, kwargs

    def _admit_state(self) -> None:
        model = self._call.model
        # A buffer comes last: the faulty pass itself may have spoilt it, as in a batch norm.
        for variables, rank in ((model.parameters, 0), (model.buffers, math.inf)):
            for each in variables:
                tensor, site = getattr(each.layer.module, each.key, None), Site(each.layer.path)
                if isinstance(tensor, Tensor):
                    cause = Cause("weights", site=site, holder=each.name, rank=rank)
                    is_copy = bool(rank) and tensor is not each.tensor
                    self._tracer.admit(tensor, cause, is_copy=is_copy)

    def _watch_layers(self, undo: contextlib.ExitStack) -> None:
        def measure(layer: Layer, module: nn.Module, args: Any, output: Any) -> None:
            if _private.running_node() is not None:
                return
            with self._tracer.paused(), torch.no_grad():
                for tensor in tensors_in(output).values():
                    if (values := values_of(tensor)) is not None:
                        row = {"layer": layer.name, "layer_type": layer.type}
                        self.result.layers.append(row | _statistics(values))
                        break

        for layer in self._call.model.layers.values():
            if not isinstance(layer.module, torch.jit.ScriptModule):
                hook = functools.partial(measure, layer)
                undo.enter_context(layer.module.register_forward_hook(hook))

    def _judge_outputs(self, pairs: list[tuple[Tensor, Output]]) -> None:
        some_were_used = any(kept.reached for _, kept in pairs)
        causes = []
        for output, kept in pairs:
            is_unused = some_were_used and output.requires_grad and not kept.reached
            was_finite = kept.is_whole and kept.is_intact and not worst_value(kept.value)
            cause = None if is_unused or was_finite else self._tracer.cause_of(output)
            if cause is not None and not cause.may_be_mask:
                causes.append(cause)
        self.result.forward = min(causes, key=lambda cause: cause.rank, default=None)

    def _run_backward(self, seeds: list[tuple[Tensor, Tensor]]) -> None:
        tracer, causes = self._tracer, []
        leaves = {id(each): each for each in self._leaves}
        if not seeds or not leaves:
            return

        def judge(leaf: Tensor) -> None:
            with tracer.paused():
                if leaf.grad is not None and (cause := tracer.cause_of(leaf.grad)):
                    causes.append(cause)
            leaf.grad = None  # so that the replay never holds a second set of gradients

        outputs, gradients = zip(*seeds, strict=True)
        reached = leaves_behind(outputs)
        for leaf in leaves.values():
            leaf.register_post_accumulate_grad_hook(judge)
        for output, gradient in seeds:
            # An output may feed another, as logits feed a loss: its gradient already has both.
            output.register_hook(lambda _, whole=gradient: whole)
        # Naming the leaves spares the script's own, but reentrant checkpoints do not allow it.
        only = None if all(id(each) in leaves for each in reached) else list(leaves.values())
        with tracer:
            torch.autograd.backward(outputs, [each.clone() for each in gradients], inputs=only)
        self.result.backward = min(causes, key=lambda cause: cause.rank, default=None)


def _seeds(
    pairs: list[tuple[Tensor, Output]], loss_scale: float | None
) -> list[tuple[Tensor, Tensor]]:
    """The recorded gradients that are finite, else a small constant for each output."""
    pairs = [(output, kept) for output, kept in pairs if output.grad_fn is not None]
    seeds = [
        (output, kept.gradient)
        for output, kept in pairs
        if kept.is_whole and kept.gradient is not None and kept.gradient.shape == output.shape
        if output.numel() and not kept.has_bad_gradient
    ]
    if not seeds:
        if loss_scale is None and any(kept.has_bad_gradient for _, kept in pairs):
            return []  # the fault lies nearer to the loss
        used = [pair for pair in pairs if pair[1].reached] or pairs
        return [(output, _small_gradient(output, kept)) for output, kept in used if output.numel()]
    if loss_scale is None:
        return seeds
    largest = max(float(gradient.abs().max()) for _, gradient in seeds)
    divisor = max(loss_scale, largest / _SMALL_GRADIENT)
    return [(x, (gradient.float() / divisor).to(gradient.dtype)) for x, gradient in seeds]


def _small_gradient(output: Tensor, kept: Output) -> Tensor:
    small = torch.full_like(output, _SMALL_GRADIENT / output.numel())
    if kept.is_whole and kept.gradient is not None and kept.gradient.shape == output.shape:
        small[kept.gradient == 0] = 0  # what the loss masks out stays so
    return small


def _agree(output: Tensor, kept: Output) -> bool:
    if not kept.is_intact:
        return True
    ours, theirs = output.detach() if kept.is_whole else corner(output.detach()), kept.value
    if ours.shape != theirs.shape or not torch.equal(finite := ours.isfinite(), theirs.isfinite()):
        return False
    ours, theirs = ours[finite].float(), theirs[finite].float()
    return not ours.numel() or bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())


def _statistics(values: Tensor) -> dict[str, Any]:
    finite = values[values.isfinite()].float()
    nans = int(values.isnan().sum())
    row: dict[str, Any] = dict.fromkeys(("min", "max", "mean", "std"))
    if finite.numel():
        size = float(finite.abs().max()) or 1.0  # near an overflow, squares would overflow
        std, mean = torch.std_mean(finite / size, correction=0)
        row.update(min=float(finite.min()), max=float(finite.max()))
        row.update(mean=float(mean) * size, std=float(std) * size)
    return row | {"nans": nans, "infs": values.numel() - finite.numel() - nans}
