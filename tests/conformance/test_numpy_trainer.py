"""A framework from another package, found only through its entry point, passes the suite."""

import importlib
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest

import smhook
from smhook.testing import Conformance, Driver

PACKAGE = Path(__file__).with_name("numpy_trainer")
X = np.random.default_rng(0).normal(size=(20, 3))
Y = X @ [1.0, -2.0, 0.5] + 3


@pytest.fixture(scope="module", autouse=True)
def adapter():
    """With the package on the path, as if it were installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PACKAGE)
        (entry_point,) = entry_points(group="smhook.adapters", name="tinytrain")
        patch.setattr(NumpyDriver, "hook_class", entry_point.load().hook_class, raising=False)
        patch.setattr(NumpyDriver, "adapter", entry_point.load())
        yield entry_point.load()


class NumpyDriver(Driver):
    def __init__(self):
        self.model = importlib.import_module("tinytrain").Model(features=3)

    def train(self, steps, hook=None):
        if hook is not None:
            hook.register(self.model)
        self.model.fit(X, Y, steps)

    def reference(self, steps):
        values = []

        def keep(model, predictions, loss, gradients):
            values.append({"output": predictions, "loss": loss})
            for name, value in model.parameters.items():
                values[-1] |= {name: value.copy(), f"gradient/{name}": gradients[name]}

        self.model.callbacks.append(keep)
        self.train(steps)
        return values

    def poison(self):
        self.model.parameters["bias"][0] = np.nan

    def state(self):
        return list(self.model.parameters.values())

    def attachments(self):
        return list(self.model.callbacks)

    def patched_functions(self):
        return [(type(self.model), "fit")]


class TestNumpyTrainer(Conformance):
    driver = NumpyDriver


def test_it_attaches_by_itself(adapter, out_dir):
    with adapter.hook_class(out_dir) as hook:
        undo = adapter.auto_attach(lambda hook_class: hook)
        NumpyDriver().train(3)
        undo()
        NumpyDriver().train(3)
    assert smhook.create_trial(out_dir).steps() == [0, 1, 2]
