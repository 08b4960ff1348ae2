import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.smhook_torch.diagnosis.trainings import Net, arming, incidents, train


class Special(nn.Parameter):
    pass


class Stateful(nn.Module):
    """Keeps state in every way that a replay could disturb."""

    def __init__(self, shared):
        super().__init__()
        self.fc = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.table = nn.Embedding(4, 8, max_norm=0.5)
        self.lstm = nn.LSTM(8, 8)
        self.gain = Special(torch.ones(8))
        self.calls, self.history, self.total = 0, [], torch.zeros(())
        self.generator = torch.Generator().manual_seed(1)
        self.numpy_generator = np.random.default_rng(1)
        self.outside = lambda: shared

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand() + self.numpy_generator.random())
        self.total += 1
        self.fc.bias.data.mul_(0.99)
        noise = torch.rand(8, generator=self.generator) + sum(self.history) + self.calls
        x = self.fc(x) + self.table(torch.tensor(1)) + (noise + self.total) / 100
        return self.lstm(x * self.gain * self.outside())[0]


@pytest.mark.parametrize("kept", ["summary", "full"])
@pytest.mark.parametrize("parts", [1, 2])
def test_training_is_bit_identical_after_overflows_and_a_fault(out_dir, kept, parts):
    def outcome(out_dir):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        shared = nn.Parameter(torch.ones(8))
        model = nn.Sequential(Stateful(shared), Net(reentrant=False))
        hook_calls = []
        model[1].head.weight.register_hook(lambda _: hook_calls.append(1))
        optimizer = torch.optim.Adam([shared, *model.parameters()], 0.01)
        scaler = torch.amp.GradScaler("cpu", 2.0**127)
        train(
            *(out_dir, model, arming(model[1].block.trap, "sqrt_at_0")),
            loss_of=lambda x, y: 1000 * nn.functional.cross_entropy(x, y),
            optimizer=optimizer,
            scaler=scaler,
            parts=parts,
            incidents=kept,
            steps=20,
        )
        state = [shared, *model.state_dict().values(), *(x.grad for x in model.parameters())]
        return [*state, torch.get_rng_state()], (len(hook_calls), random.random())

    (plain, plain_rest), (hooked, hooked_rest) = outcome(None), outcome(out_dir)
    assert [each.data["layer"] for each in incidents(out_dir)] == ["1.block.trap"]
    assert all(torch.equal(*pair) for pair in zip(plain, hooked, strict=True))
    assert plain_rest == hooked_rest


def test_gradients_and_parameters_are_the_same_objects_afterwards(out_dir):
    def outcome(out_dir):
        torch.manual_seed(0)
        model = Net()
        before = list(model.parameters())
        train(out_dir, model, arming(model.block.trap, "sqrt_at_0", at=2), steps=3)
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        assert not any(each._forward_hooks for each in model.modules())
        return [each.grad for each in before] + list(model.buffers())

    torch.testing.assert_close(outcome(out_dir), outcome(None), rtol=0, atol=0, equal_nan=True)


def test_a_replay_that_raises_is_reported_and_undone(out_dir):
    model, factors = Net(), [float("nan")]
    model.block.trap.armed = lambda x: x * factors.pop()
    weight = model.head.weight
    train(out_dir, model, steps=1)
    assert "the replay raised IndexError" in incidents(out_dir)[0].data["detail"]
    assert model.head.weight is weight
