"""An engine that works as DeepSpeed's does in float16. ci/field has the real one."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import smhook
from tests.smhook_torch.helpers import Net, batches, recording, seeded, series


class DeepSpeedEngine(nn.Module):
    __module__ = "deepspeed.runtime.engine"

    def __init__(self, module):
        super().__init__()
        self.module = module
        self.flat = parameters_to_vector(module.parameters()).detach().requires_grad_()
        self.basic_optimizer = torch.optim.SGD([self.flat], 0.1)
        self.optimizer = SimpleNamespace(cur_scale=1024.0)

    def forward(self, x):
        return self.module(x)

    def backward(self, loss):
        (loss * self.optimizer.cur_scale).backward()

    def _take_model_step(self):
        gradients = parameters_to_vector(each.grad for each in self.parameters())
        self.flat.grad = gradients / self.optimizer.cur_scale
        self.zero_grad()
        self.basic_optimizer.step()
        vector_to_parameters(self.flat.detach().clone(), self.parameters())

    def get_global_grad_norm(self):
        return self.flat.grad.norm()

    def gradient_accumulation_steps(self):
        return 1

    def fp16_enabled(self):
        return True


@pytest.mark.parametrize("has_hook", [True, False])
def test_the_loss_is_unscaled_and_the_weights_count_as_updated(out_dir, monkeypatch, has_hook):
    module = SimpleNamespace(DeepSpeedEngine=DeepSpeedEngine)
    monkeypatch.setitem(sys.modules, DeepSpeedEngine.__module__, module)
    engine, losses, norms = DeepSpeedEngine(seeded(Net)), [], []
    with recording(out_dir, has_hook, engine):
        for x, y in batches(12):
            engine.backward(loss := cross_entropy(engine(x), y))
            engine._take_model_step()
            losses.append(loss.item())
            norms.append(engine.get_global_grad_norm().item())
    trial = smhook.create_trial(out_dir)
    assert series(trial, "loss") == pytest.approx(losses)
    assert series(trial, "gradient_norm") == pytest.approx(norms)
    assert smhook.check(out_dir).findings == []
