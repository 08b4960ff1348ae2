"""How diagnosis and profiling follow a PyTorch job, without hooks of their own."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smhook.adapter import Entry, OpenStep, Recorder
from smhook_torch.models.model import Layer, Model, unwrap

#: A number on the host, or a 0-d tensor on an accelerator that nobody has waited for yet.
Number = float | Tensor


@dataclass(slots=True)
class Call:
    """One outermost call into a registered model."""

    model: Model
    #: `model.module`, or one of its layers if the loop calls those itself. Never a wrapper.
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Whether any of it runs under torch.compile.
    compiled: bool


class Observer:
    """Called on the training thread, never inside traced code. Only overridden methods cost.

    A method that raises is reported once, like any failure of the hook. Where the forward pass
    cannot be seen, as in a step compiled whole, a step begins at its backward pass or update.
    """

    def step_began(self, step: OpenStep) -> None:
        """Before the step's first forward pass. Its mode is a guess until it is updated."""

    def forward_began(self, call: Call) -> None:
        """Not called for a checkpoint's recomputation, nor for a closure's repeats."""

    def layer_output(self, layer: Layer, entry: Entry, output: Tensor) -> None:
        """A detached output, the root's too, when `health` is due. It may change afterwards."""

    def forward_ended(self, call: Call, output: Any) -> None:
        """Not called if the forward pass raised."""

    def backward_began(self, loss: Tensor | None, roots: Sequence[Tensor]) -> None:
        """`roots` still have their graph. `loss` is detached and unscaled; None if unknown."""

    def backward_ended(self) -> None:
        """Gradients are all-reduced, and still scaled and unclipped."""

    def before_update(self, optimizer: Optimizer) -> None:
        """Weights are intact and gradients final. With a closure, follows its first call."""

    def after_update(self, optimizer: Optimizer | None) -> None:
        """None for an update written by hand, which is noticed only at the next forward pass."""

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        """A GradScaler skipped the update, so the weights are intact.

        Unless the optimizer is fused, this is noticed only at the next forward pass, when the
        gradients may be gone. None if the optimizer has not been seen yet.
        """

    def step_ending(self, step: OpenStep) -> None:
        """The last chance to add values."""

    def may_stop(self) -> bool:
        """Asked before each step and update while `recorder.stop_reason` is set. False delays."""
        return True

    def job_failed(self, error: BaseException, place: dict[str, Any]) -> None:
        """The error is ending the job. What is added to `place` goes into its ending."""

    def detach(self) -> None:
        """The hook is closing, and its last step has ended."""


class Marks(Protocol):
    """Where phases change. Unlike an observer, it leaves a step its short cuts, and cannot fail."""

    forward_begins: Callable[[], object]
    backward_ends: Callable[[], object]
    #: After a forward pass or an update.
    phase_ends: Callable[[], object]

    def backward_begins(self) -> Callable[[], object]:
        """Returns `backward_ends`."""

    def update_begins(self) -> None: ...


_EVENTS = [name for name in vars(Observer) if not name.startswith("_")]
_WITHIN_A_STEP = [x for x in _EVENTS if any(map(x.__contains__, ("forward", "backward", "update")))]


class Job:
    """What the hook knows of the training job."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.models: list[Model] = []
        #: The optimizers that have updated a registered model in recent steps.
        self.optimizers: list[Optimizer] = []
        #: The open step's loss so far.
        self.loss: Number | None = None
        #: Of the gradients that this process holds, unscaled and before clipping, as of the
        #: latest backward pass. Measured on every rank, but only if `health` is selected.
        self.gradient_norm: Number | None = None
        #: The parts of that norm, still scaled, by the id of their parameter.
        self.parameter_norms: dict[int, Number] | None = None
        #: The scaler that scaled the open step's loss, and the scale that it used.
        self.scaler: torch.amp.GradScaler | None = None
        self.loss_scale: Number | None = None
        self.is_suspended = False
        #: The thread that last called a model.
        self.thread = get_ident()
        #: Called once, ahead of the next forward pass. It may replace the model's taps.
        self.before_next_pass: Callable[[], object] | None = None
        #: Whether any observer follows what happens within a step.
        self.is_observed = False
        #: None unless the profiler is on.
        self.marks: Marks | None = None
        self.calls: dict[str, list[Callable[..., Any]]] = {event: [] for event in _EVENTS}

    def model_of(self, module: nn.Module) -> Model | None:
        """The registered model that this module is, in whatever wrappers."""
        inner = unwrap(module)[0]
        return next((each for each in self.models if each.module is inner), None)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, the hook ignores forward passes, backward passes and updates."""
        before, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = before

    def add_observers(self, observers: Iterable[Observer]) -> None:
        """Observers can be added at any time, such as when profiling is turned on."""
        for observer in observers:
            for event in _EVENTS:
                if getattr(type(observer), event) is not getattr(Observer, event):
                    self.calls[event].append(getattr(observer, event))
        self.is_observed = any(self.calls[event] for event in _WITHIN_A_STEP)

    def remove_observers(self, observers: Collection[Observer]) -> None:
        for event, calls in self.calls.items():
            self.calls[event] = [x for x in calls if getattr(x, "__self__", None) not in observers]
        self.is_observed = any(self.calls[event] for event in _WITHIN_A_STEP)

    def tell(self, event: str, *arguments: object) -> None:
        for call in self.calls[event]:
            try:
                call(*arguments)
            except Exception as error:
                self.recorder.callback_failed(call.__qualname__, error)
