"""A program's own account of its trainings, against which smhook's is checked."""

import hashlib
import json
import os
import random
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

_PROGRAMS = {}
_TRAININGS = []


@dataclass
class Training:
    #: What smhook calls the training loss.
    loss_name: str = "loss"
    #: One for each step; None where the trainer logs none.
    losses: list = field(default_factory=list)
    #: Pairs of the steps made so far and a validation loss.
    validations: list = field(default_factory=list)
    weights: str = ""

    def __post_init__(self):
        _TRAININGS.append(self)

    def step(self, *losses):
        """A weight update, with all that was backpropagated for it."""
        self.losses.append(sum(map(_number, losses)) if losses else None)

    def validated(self, loss):
        self.validations.append((len(self.losses), _number(loss)))

    def finish(self, *models):
        """Takes PyTorch modules, tensors, arrays or bytes."""
        digest = hashlib.sha256()
        for model in models:
            for each in model.state_dict().values() if hasattr(model, "state_dict") else [model]:
                if hasattr(each, "detach"):
                    each = each.detach().double().numpy()  # which keeps every bit of bfloat16 too
                digest.update(np.asarray(each).tobytes())
        self.weights = digest.hexdigest()

    def go_on_as(self, later):
        """A further fit of the same model is the same training."""
        self.validations += [(len(self.losses) + n, loss) for n, loss in later.validations]
        self.losses, self.weights = self.losses + later.losses, later.weights
        _TRAININGS.remove(later)

    def assert_fell(self, to):
        """The last tenth's losses, and the last validation, are below this share of the first."""
        tenth = max(1, len(self.losses) // 10)
        first, last = np.mean(self.losses[:3]), np.mean(self.losses[-tenth:])
        assert last < to * first, (first, last)
        for _, loss in self.validations[-1:]:
            assert loss < to * first, (first, loss)


def program(function=None, *, ranks=1, misses=None):
    """Marks a program. The runner starts one with several `ranks` under torchrun."""
    return _PROGRAMS.setdefault(function.__name__, function) if function else program


def main():
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
    try:
        _PROGRAMS[sys.argv[1]]()
    finally:
        write(Path.cwd(), os.environ.get("RANK", 0))


def write(folder, rank):
    if _TRAININGS:
        Path(folder, f"ledger-{rank}.json").write_text(json.dumps(list(map(asdict, _TRAININGS))))
    assert all(each.weights for each in _TRAININGS) or sys.exc_info()[0], "finish() was not called"


def _number(value):
    return float(value.item() if hasattr(value, "item") else value)
