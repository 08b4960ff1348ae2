"""What the conformance suite needs to know about a framework."""

from abc import ABC, abstractmethod


class Driver(ABC):
    """An instance is a tiny training job. Every instance starts from the same seed and data."""

    hook_class = None
    #: The collections that hold all that `reference` returns.
    collections = ("weights", "biases", "gradients", "outputs")
    #: How far a stored value may be from `reference`'s, relative to the tensor's largest.
    tolerance = 0.0

    def make_hook(self, out_dir, **arguments):
        return self.hook_class(out_dir, **arguments)

    @abstractmethod
    def train(self, steps, hook=None):
        """Take this many more training steps as a user would, attaching the hook if given one."""

    @abstractmethod
    def reference(self, steps):
        """Train with no hook. For each step, the framework's own values by stored name."""

    @abstractmethod
    def poison(self):
        """Make the next step's loss a NaN. Return the layer that is to blame, or None."""

    @abstractmethod
    def state(self):
        """All that was learnt so far, as a list of NumPy arrays."""

    @abstractmethod
    def attachments(self):
        """Everything that the hook adds to or replaces, in a form that `==` can compare."""

    def reading_functions(self):
        """`(owner, name)` of the framework's functions through which the hook reads values."""
        return []

    def to_tensor(self, array):
        """A NumPy array as one of the framework's tensors."""
        return array
