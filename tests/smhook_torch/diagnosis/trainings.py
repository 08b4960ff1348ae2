"""Small models, and a loop in which a fault can be planted."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import smhook
import smhook_torch

#: A step on which `health` takes no statistics.
BAD = 13

FAULTS = {
    "log": lambda x: torch.log(x - 1e3),
    "overflow": lambda x: x + torch.exp(x.abs() * 1e4),
    "times_inf": lambda x: x * float("inf"),
    "sqrt_at_0": lambda x: x + torch.sqrt(x * 0),
}


class Trap(nn.Module):
    """Passes its input on, unless it is armed with a function."""

    armed = None

    def forward(self, x):
        return x if self.armed is None else self.armed(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16)
        self.trap = Trap()
        self.act = nn.ReLU(inplace=True)
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        return self.drop(self.act(self.trap(self.norm(self.fc(x)))))


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.block = Block()
        self.head = nn.Linear(16, 4)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        if self.reentrant is None:
            return self.head(self.block(x))
        return self.head(checkpoint(self.block, x, use_reentrant=self.reentrant))


def batch(number, rows=32, width=8):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(number))
    return x, x[:, :4].argmax(1)


def arming(trap, fault, at=BAD):
    """A `plant` for `train` that arms the trap for one step."""

    def plant(step, part, x):
        trap.armed = FAULTS[fault] if step == at else None
        return x

    return plant


def train(
    out_dir,
    model,
    plant=None,
    *,
    steps=BAD + 3,
    parts=1,
    autocast=None,
    scaler=None,
    clip=None,
    loss_of=F.cross_entropy,
    data=batch,
    optimizer=None,
    **arguments,
):
    """Train, with a hook unless `out_dir` is None. `plant(step, part, x)` gives the input."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with hooked(out_dir, model, **arguments) if out_dir else contextlib.nullcontext():
        for step in range(steps):
            optimizer.zero_grad()
            for part in range(parts):
                x, y = data(step * parts + part)
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = loss_of(model(plant(step, part, x) if plant else x), y)
                scaler.scale(loss / parts).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()


def hooked(out_dir, *models, **arguments):
    hook = smhook_torch.Hook(out_dir, strict=True, **arguments)
    for model in models:
        hook.register_module(model)
    return hook


def incidents(out_dir):
    return smhook.create_trial(out_dir).notes("non_finite")


def the_incident(out_dir):
    """The run's one incident, as (step, origin, layer)."""
    (note,) = incidents(out_dir)
    return note.global_step, note.data["origin"], note.data["layer"]


def alarms(out_dir):
    """The leading errors and warnings, as (rule, layer)."""
    return [(x.rule, x.layer) for x in smhook.check(out_dir).findings if x.severity != "info"]
