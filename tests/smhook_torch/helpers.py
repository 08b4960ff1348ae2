"""Tiny models and loops."""

import contextlib
import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import optimizer as optimizer_module

import smhook
import smhook_torch
from smhook.values.info import Kind
from smhook_torch.auto import adapter


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.fc2 = nn.Linear(8, 3)  # defined first, run last
        self.fc1 = nn.Linear(4, 8)
        self.relu = nn.ReLU(inplace=True)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.fc2(self.dropout(self.relu(self.fc1(x))))


def seeded(make=Net, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


def batches(count, size=6):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(size, 4, generator=generator), torch.randint(3, (size,), generator=generator))
        for _ in range(count)
    ]


def hook_on(out_dir, *models, every=1, **arguments):
    arguments = {"strict": True, "rules": [], **arguments}
    hook = smhook_torch.Hook(
        out_dir, save_config=smhook.SaveConfig(save_interval=every), **arguments
    )
    for model in models:
        hook.register_module(model)
    return hook


@contextlib.contextmanager
def recording(out_dir, has_hook, *models, **arguments):
    """With a hook on the models, or with the models left to be found, as under `smhook run`."""
    hooks = [hook_on(out_dir, *models, **arguments)] if has_hook else []

    def make_hook(kind):
        if not hooks:
            hooks.append(hook_on(out_dir, **arguments))
        return hooks[0]

    undo = (lambda: None) if has_hook else adapter.auto_attach(make_hook)
    try:
        yield
    finally:
        undo()
        for hook in hooks:
            hook.close()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def train(model, steps, optimizer=None, call=None):
    """Returns each step's loss, weights before it and gradients, by parameter name."""
    optimizer, truth = optimizer or sgd(model), []
    for x, y in batches(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy((model if call is None else call)(x), y)
        loss.backward()
        truth.append({"loss": loss.item(), "weights": weights(model), "grads": gradients(model)})
        optimizer.step()
    return truth


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def gradients(model):
    return {
        name: copy.deepcopy(p.grad) for name, p in model.named_parameters() if p.grad is not None
    }


def norm(tensors):
    return float(torch.cat([each.double().flatten() for each in tensors]).norm())


def assert_same_weights(first, second):
    for one, other in zip(first.state_dict().values(), second.state_dict().values(), strict=True):
        assert torch.equal(one, other)


def assert_stored(trial, name, step, expected, mode=smhook.modes.GLOBAL):
    stored = trial.tensor(name).value(step, mode)
    np.testing.assert_array_equal(stored, expected.detach().to_dense().numpy(), strict=True)


def series(trial, name, mode=smhook.modes.GLOBAL):
    return [float(value) for value in trial.tensor(name).values(mode).values()]


def modes_of(trial):
    return "".join(trial.mode(step).name[0] for step in trial.steps())


def names_of_kind(trial, kind):
    return {name for name in trial.tensor_names() if trial.tensor(name).info.kind is Kind(kind)}


def attached_to(model):
    return (
        torch.autograd.backward,
        torch.amp.GradScaler.scale,
        (F.mse_loss.__code__, F.mse_loss.__kwdefaults__, dict(vars(F.mse_loss))),
        len(optimizer_module._global_optimizer_pre_hooks),
        len(optimizer_module._global_optimizer_post_hooks),
        len(nn.modules.module._global_forward_hooks),
        list(torch.jit._recursive.ignored_attributes),
        [set(vars(module)) for module in model.modules()],
    )
