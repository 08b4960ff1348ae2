import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook_torch
from smhook.testing import Conformance, Driver
from smhook_torch import auto
from smhook_torch.tensors import devices
from tests.smhook_torch import helpers


class TorchDriver(Driver):
    hook_class, adapter = smhook_torch.Hook, auto.adapter

    def __init__(self):
        self.model = helpers.seeded(
            lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.others = []

    def backward(self, loss):
        self.model.zero_grad()
        loss.backward()

    def train(self, steps, hook=None):
        if hook is not None:
            hook.register_module(self.model)
        for x, y in helpers.batches(steps):
            self.backward(F.cross_entropy(self.model(x), y))
            for optimizer in (self.optimizer, *self.others):
                optimizer.step()

    def reference(self, steps):
        values = []
        for x, y in helpers.batches(steps):
            step = {}
            for index, layer in enumerate(self.model):
                x = step[f"{index}_output_0"] = layer(x)
            step |= {"Sequential_output_0": x, "loss": F.cross_entropy(x, y)}
            self.backward(step["loss"])
            for name, parameter in self.model.named_parameters():
                step[f"Sequential_{name}"] = parameter
                step[f"gradient/Sequential_{name}"] = parameter.grad
            values.append({name: x.detach().numpy().copy() for name, x in step.items()})
            self.optimizer.step()
        return values

    def poison(self):
        self.model[2].weight.data[0, 0] = torch.nan
        return "2"

    def state(self):
        return [each.numpy() for each in helpers.weights(self.model).values()]

    def attachments(self):
        return helpers.attached_to(self.model)

    def reading_functions(self):
        return [(torch.Tensor, name) for name in ("item", "numpy", "clone", "copy_", "__dlpack__")]

    def patched_functions(self):
        return [(nn.Module, "__call__"), (nn.Module, "_call_impl"), (torch.autograd, "backward")]

    def add_optimizer(self):
        self.optimizer = torch.optim.Adam(self.model[0].parameters(), lr=0.01)
        self.others = [torch.optim.SGD(self.model[2].parameters(), lr=0.25)]
        return True

    def to_tensor(self, array):
        return torch.from_numpy(array)


class TestTorch(Conformance):
    driver = TorchDriver


class TestOnTheCodeForAccelerators(Conformance):
    driver = TorchDriver

    @pytest.fixture(autouse=True)
    def as_if_on_an_accelerator(self, monkeypatch):
        monkeypatch.setattr(devices, "is_on_host", lambda tensor: False)
