"""A PyTorch job as its hook knows it, and how probes follow it without hooks of their own."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any, Final

from torch import Tensor, nn
from torch.optim import Optimizer

from smhook.adapter import Entry, Listeners, OpenStep, Profiler, Recorder
from smhook.probes import Probes
from smhook_torch.models.model import Layer, Model, unwrap
from smhook_torch.profiling.phases import PhaseMarks
from smhook_torch.steps.optimizers import Optimizers
from smhook_torch.steps.signals import StepSignals
from smhook_torch.steps.variables import Variables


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
    """Called on the training thread, never inside traced code.

    Where the forward pass cannot be seen, a step begins at its backward pass or update.
    """

    def forward_began(self, call: Call) -> None:
        """Not called for a checkpoint's recomputation, nor for a closure's repeats."""

    def layer_output(self, layer: Layer, entry: Entry, output: Tensor) -> None:
        """A detached output, the root's too, when `health` is due.

        A plain one of up to `statistics.SAMPLED_ABOVE` values is a copy. Others may change later.
        """

    def forward_ended(self, call: Call, output: Any) -> None:
        """Not called if the forward pass raised."""

    def loss_computed(self, function: str, scores: Any, target: Any, result: Tensor) -> None:
        """A loss of torch.nn.functional returned a result with a graph, when `health` is due."""

    def evaluated(self, scores: Tensor, labels: Tensor, is_of_classes: bool) -> None:
        """What a loss function compared in a step of evaluation, when `health` is due."""

    def backward_began(self, roots: Sequence[Tensor]) -> None:
        """`roots` still have their graph."""

    def backward_ended(self) -> None:
        """Gradients are all-reduced, and still scaled and unclipped."""

    def before_update(self, optimizer: Optimizer) -> None:
        """Weights are intact and gradients final. With a closure, follows its first call."""

    def after_update(self, optimizer: Optimizer | None) -> None:
        """None for an update written by hand, which is noticed only at the next forward pass."""

    def update_skipped(self, optimizer: Optimizer | None) -> None:
        """A GradScaler skipped the update, so the weights are intact.

        Unless the optimizer is fused, this is noticed only at the scaler's `update`, when the
        gradients may be gone. None if the optimizer has not been seen yet.
        """

    def passes_over(self, step: OpenStep) -> None:
        """The step is about to end, and some of its passes may have had no update."""

    def step_ending(self, step: OpenStep) -> None:
        """The last chance to add values."""

    def detach(self) -> None:
        """The hook is closing, and its last step has ended."""


class Job:
    """The parts that all others build on. Each changes only its own state."""

    def __init__(self, recorder: Recorder, profiler: Profiler) -> None:
        self.recorder: Final = recorder
        self.variables: Final = Variables(recorder)
        self.models: Final[Sequence[Model]] = self.variables.models
        self.known_optimizers: Final = Optimizers(self.variables)
        #: The optimizers that have updated a registered model in recent steps.
        self.optimizers: Final[Sequence[Optimizer]] = self.known_optimizers.in_use
        self.signals: Final = StepSignals(recorder, self.models)
        self.marks: Final = PhaseMarks(recorder, profiler, self.models)
        self.observers: Final = Listeners(Observer, recorder)
        self.is_suspended = False
        #: The thread that last called a model.
        self.thread = get_ident()
        #: Under `health`, the latest call of a model that is no loss.
        self.call: Call | None = None

    def model_of(self, module: nn.Module) -> Model | None:
        """The registered model that this module is, in whatever wrappers."""
        inner = unwrap(module)[0]
        return next((each for each in self.models if each.module is inner), None)

    def probed_step(self) -> OpenStep | None:
        """The open step, if `health` and its probes are due."""
        step = self.recorder.step
        return step if step is not None and step.plan.health_due and Probes.due(step) else None

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Inside, the hook ignores forward passes, backward passes and updates."""
        before, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = before
