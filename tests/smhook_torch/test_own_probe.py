"""A probe and a rule from outside the package."""

import numpy as np
import pytest
import torch
from torch import nn

import smhook
import smhook_torch
from smhook.adapter import Kind
from smhook_torch.tensors import devices
from tests.helpers import notices


class Cosine(smhook.Probe):
    def take(self, info, tensor):
        assert isinstance(tensor, torch.Tensor) and not tensor.requires_grad
        return tensor.flatten() if info.kind is Kind.GRADIENT else None

    def measure(self, taken):
        first, second = taken.values()
        return {"cosine": first @ second / np.linalg.norm(first) / np.linalg.norm(second)}


class Broken(smhook.Probe):
    def take(self, info, tensor):
        raise KeyError("typo")


class Opposed(smhook.Rule):
    probes = (Broken(), Cosine())

    def observe(self, step):
        if step.scalars.get("probe/cosine", 1) < 1:
            return self.finding(step, "The layers disagree.")


@pytest.mark.parametrize("on_host", [True, False])
def test_it_sees_live_tensors_and_only_its_number_is_stored(out_dir, monkeypatch, on_host):
    monkeypatch.setattr(devices, "is_on_host", lambda tensor: on_host)
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=0.01), []
    with smhook_torch.Hook(out_dir, rules=[Opposed]) as hook:
        hook.register_module(model)
        for _ in range(26):
            model(torch.randn(4, 3)).square().mean().backward()
            gradients = [each.grad.flatten() for each in model.parameters()]
            expected.append(torch.cosine_similarity(*gradients, dim=0).item())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    trial = smhook.create_trial(out_dir)
    steps, values = trial.tensor("probe/cosine").series()
    assert steps.tolist() == [*range(10), 25]
    assert values == pytest.approx([expected[step] for step in steps], abs=1e-5)
    assert not any(step.tensors for step in trial.iter_steps())
    assert [(x.rule, x.step) for x in smhook.check(trial, [Opposed]).findings] == [("opposed", 0)]
    assert sum("the probe Broken failed" in message for message in notices(trial)) == 1
