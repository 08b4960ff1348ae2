"""What the conformance suite needs to know about a framework."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from smhook.adapter import Adapter, Array

#: Each is `(owner, name)`.
Functions = Sequence[tuple[Any, str]]


class Driver(ABC):
    """An instance is a tiny training job. Every instance starts from the same seed and data."""

    hook_class: ClassVar[Any]
    #: What the package's entry point names, if it has one.
    adapter: ClassVar[Adapter | None] = None
    #: The collections that hold all that `reference` returns.
    collections: ClassVar[Sequence[str]] = ("weights", "biases", "gradients", "outputs")
    #: How far a stored value may be from `reference`'s, relative to the tensor's largest.
    tolerance = 0.0

    def make_hook(self, out_dir: str, **arguments: Any) -> Any:
        return self.hook_class(out_dir, **arguments)

    @abstractmethod
    def train(self, steps: int, hook: Any = None) -> None:
        """Take this many more training steps as a user would, attaching the hook if given one."""

    @abstractmethod
    def reference(self, steps: int) -> Sequence[Mapping[str, Any]]:
        """Train with no hook. For each step, the framework's own values by stored name."""

    @abstractmethod
    def poison(self) -> str | None:
        """Make the next step's loss a NaN. Return the layer that is to blame, or None."""

    @abstractmethod
    def state(self) -> Sequence[Array]:
        """All that was learnt so far, as a list of NumPy arrays."""

    @abstractmethod
    def attachments(self) -> object:
        """Everything that the hook adds to or replaces, in a form that `==` can compare."""

    def reading_functions(self) -> Functions:
        """The framework's functions through which the hook reads values."""
        return []

    def patched_functions(self) -> Functions:
        """Those that the hook, or `smhook run`, wraps while it is attached."""
        return []

    def add_optimizer(self) -> bool:
        """Hand the last layer to a second optimizer, of rate 0.25. False if that cannot be."""
        return False

    def to_tensor(self, array: Array) -> Any:
        """A NumPy array as one of the framework's tensors."""
        return array
