"""What a step's replay needs, kept on every step: references, and hardly any work."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from smhook_torch import _private
from smhook_torch.models.model import Model
from smhook_torch.steps.job import Call
from smhook_torch.tensors.nested import map_tensors, tensors_held_by, worst_value

#: What the tape may keep alive in one step, beyond the inputs of the latest call.
MOST_INPUT_BYTES = 256 << 20
MOST_OUTPUT_BYTES = 32 << 20
MOST_CALLS = 1024
_SAMPLE_SIDE = 4
_CPU = torch.device("cpu")


class Output:
    """One tensor that a call returned, and the gradient that came back to it.

    Of a large one, such as a language model's logits, only a corner is kept, and of its
    gradient the two extremes.
    """

    __slots__ = ("gradient", "is_whole", "number", "reached", "value", "version")

    def __init__(self, value: Tensor, is_whole: bool, number: int = 0) -> None:
        self.value = value
        #: Which of its autograd node's outputs it is.
        self.number = number
        self.is_whole = is_whole
        self.version = _private.version(value)
        self.gradient: Tensor | None = None
        #: Whether a backward pass came here.
        self.reached = False

    def receive(self, gradients: tuple[Tensor | None, ...]) -> None:
        gradient = gradients[self.number]
        if gradient is None or gradient.layout is not torch.strided:
            return
        self.reached = True
        if gradient.requires_grad:
            gradient = gradient.detach()
        self.gradient = gradient if self.is_whole else torch.stack(torch.aminmax(gradient))

    @property
    def has_bad_gradient(self) -> bool:
        return self.gradient is not None and worst_value(self.gradient) is not None

    @property
    def is_intact(self) -> bool:
        return bool(_private.version(self.value) == self.version)


def corner(tensor: Tensor) -> Tensor:
    return tensor[(slice(_SAMPLE_SIDE),) * tensor.dim()]


@dataclass(eq=False, slots=True)
class TapedCall:
    """One forward pass of a registered model."""

    model: Model
    module: nn.Module
    #: How many backward passes the step had made before this call.
    micro_batch: int
    training: bool
    inputs: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    #: The caller's own tensors with their versions, which show a change in place.
    watched: list[tuple[Tensor, int]] = field(default_factory=list)
    size: int = 0
    #: By path; None until the call returns.
    outputs: dict[str, Output] | None = None
    #: The buffers as the call found them, if they were kept.
    buffers: dict[str, Tensor] | None = None
    device: torch.device = _CPU
    random_state: Tensor = field(default_factory=torch.default_generator.get_state)
    device_random_state: Tensor | None = None
    autocast: torch.dtype | None = None
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def awaits_backward(self) -> bool:
        outputs = self.outputs
        return self.grad_enabled and bool(outputs and not any(x.reached for x in outputs.values()))


class Tape:
    """The calls of the step in progress. `thorough` also copies buffers and always inputs."""

    def __init__(self) -> None:
        self.thorough = False
        self.calls: list[TapedCall] = []
        self.backward_passes = 0
        #: Whether calls were forgotten to stay within the bounds.
        self.is_partial = False
        self._settled_at = 0
        self._input_bytes = 0
        self._output_bytes = 0
        self._carried: list[TapedCall] = []
        # Inputs are copied until a step has shown that the script leaves them alone.
        self._copies_inputs = True
        self._inputs_change = False

    def begin_call(self, live: Call) -> None:
        call = TapedCall(live.model, live.module, self.backward_passes, live.module.training)
        args, kwargs = live.args, live.kwargs
        copies = self._copies_inputs or self.thorough

        def keep(tensor: Tensor) -> Tensor:
            is_plain = tensor.layout is torch.strided and not tensor.is_nested
            call.size += tensor.nbytes if is_plain else 0
            if not is_plain or tensor.is_inference():
                return tensor
            call.watched.append((tensor, _private.version(tensor)))
            if not (copies or tensor.requires_grad):
                return tensor
            kept = tensor.detach().clone() if copies else tensor.detach()
            return kept.requires_grad_(tensor.requires_grad)

        if len(args) == 1 and type(args[0]) is Tensor and not kwargs:
            call.inputs = ((keep(args[0]),), {})
        else:
            call.inputs = (map_tensors(keep, args), map_tensors(keep, kwargs) or {})
        kind = "cpu"
        if parameters := live.model.parameters:
            first = parameters[0].tensor
            if not first.is_cpu and not first.is_meta:
                device = call.device = first.device
                call.device_random_state = torch.get_device_module(device).get_rng_state(device)
                kind = device.type
        if torch.is_autocast_enabled(kind):
            call.autocast = torch.get_autocast_dtype(kind)
        if self.thorough:
            call.buffers = {k: x.detach().clone() for k, x in live.module.named_buffers()}
            call.size += sum(each.nbytes for each in call.buffers.values() if not each.is_sparse)
        if self.calls:
            self._make_room(call)
        self._input_bytes += call.size
        self.calls.append(call)

    def end_call(self, live: Call, result: Any) -> None:
        for call in reversed(self.calls):
            if call.module is live.module and call.outputs is None:
                break
        else:
            return
        outputs = call.outputs = {}
        has_loss = False
        held = {"": result} if type(result) is Tensor else tensors_held_by(result)
        for path, tensor in held.items():
            is_plain = tensor.layout is torch.strided and not tensor.is_nested
            if not (is_plain and tensor.is_floating_point()) or tensor.is_inference():
                continue
            size = tensor.nbytes
            if self._output_bytes + size <= MOST_OUTPUT_BYTES or size <= 64:
                self._output_bytes += size
                output = Output(tensor.detach(), True, tensor.output_nr)
            else:
                output = Output(corner(tensor.detach()).clone(), False, tensor.output_nr)
            outputs[path] = output
            # After a loss that the model returns, the replay can work out a large gradient itself.
            if (node := tensor.grad_fn) is not None and (output.is_whole or not has_loss):
                node.register_prehook(output.receive)  # one on the tensor makes torch.save warn
                has_loss = has_loss or not tensor.dim()

    def lost_inputs(self, call: TapedCall) -> bool:
        """Whether the script has overwritten inputs of which the tape has no copy."""
        return not (self._copies_inputs or self.thorough) and _were_changed(call)

    def passed_over(self) -> list[TapedCall]:
        """The calls that got no backward pass, while a later call of the same module did."""
        last = {id(each.module): i for i, each in enumerate(self.calls) if not each.awaits_backward}
        calls = enumerate(self.calls)
        return [x for i, x in calls if x.awaits_backward and i < last.get(id(x.module), 0)]

    def forget_passed_over(self) -> None:
        """Or they would be carried into the next step, as if still awaiting their backward pass."""
        passed_over = self.passed_over()
        self.calls = [each for each in self.calls if each not in passed_over]

    def drop_finished(self) -> None:
        """Forget the calls that are known to be sound."""
        if self._settled_at != self.backward_passes:
            self._settled_at = self.backward_passes
            self._inputs_change = self._inputs_change or any(map(_were_changed, self.calls))
            self.calls = [each for each in self.calls if each.awaits_backward]
            self._input_bytes = self._output_bytes = 0

    def clear(self, carry: bool = False) -> None:
        """`carry` keeps, once, the calls that await a backward pass, as a GAN's generator does."""
        if calls := self.calls:
            for call in calls:
                for tensor, version in call.watched:
                    self._inputs_change |= _private.version(tensor) != version
            self._copies_inputs = self._inputs_change
            self.calls = []
            if carry and len(calls) > 1:
                self.calls = [x for x in calls if x.awaits_backward and x not in self._carried]
            self._carried = self.calls[:]
        self.backward_passes = self._settled_at = self._input_bytes = self._output_bytes = 0
        self.is_partial = False

    def _make_room(self, call: TapedCall) -> None:
        last = self.calls[-1]
        if call.micro_batch != last.micro_batch and call.watched and last.watched:
            # A buffer refilled through NumPy keeps its version, but its address gives it away.
            ours, theirs = call.watched[0][0], last.watched[0][0]
            if type(ours) is type(theirs) is Tensor and ours.data_ptr() == theirs.data_ptr():
                self._inputs_change = True
        while self.calls and (self._input_bytes > MOST_INPUT_BYTES or len(self.calls) > MOST_CALLS):
            self._input_bytes -= self.calls.pop(0).size
            self.is_partial = True


def _were_changed(call: TapedCall) -> bool:
    return any(_private.version(tensor) != version for tensor, version in call.watched)
