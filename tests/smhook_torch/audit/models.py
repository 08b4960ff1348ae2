"""Models from a function of their layers, and a short audited training."""

import contextlib
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import smhook
import smhook_torch

RULES = ["sample_mixing", "future_leak"]
ROWS, STEPS, WIDTH, VOCABULARY = 12, 9, 8, 20


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def block(batch_first=True):
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=batch_first)


def causal(steps=STEPS, ahead=0):
    return torch.ones(steps, steps, dtype=torch.bool).triu(1 + ahead)


def classes(*shape, per=1):
    """Floats, and a class for each index of their first `per` axes."""
    return torch.randn(shape), torch.randint(VOCABULARY, shape[:per])


def text(rows=ROWS, steps=STEPS):
    tokens = torch.randint(VOCABULARY, (rows, steps + 1))
    return tokens[:, :-1], tokens[:, 1:]


def cross_entropy(output, labels):
    return F.cross_entropy(output.flatten(0, -2), labels.flatten())


def verdicts(out_dir):
    """For each rule "passed", the reason to skip it, or the severity and the layer."""
    result = smhook.check(out_dir, RULES)
    found = [x for each in result.findings for x in (each, *each.consequences)]
    said = dict.fromkeys(result.passed, "passed") | {x.rule: x.reason for x in result.skipped}
    said |= {x.rule: f"{x.severity} in {x.layer}" for x in found[::-1]}
    return [said[rule] for rule in RULES]


def audit(out_dir, model, batch, loss=cross_entropy, *, loads=False, steps=1, call=None, **more):
    """With `loads`, a DataLoader gives the batch. Without `out_dir` there is no hook."""
    batches = itertools.repeat(batch, steps)
    if loads:
        batches = DataLoader(list(zip(*batch, strict=True)) * steps, len(batch[0]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with contextlib.ExitStack() as stack:
        if out_dir:
            hook = smhook_torch.Hook(out_dir, **{"audit": True, "strict": True, **more})
            stack.enter_context(hook).register_module(model)
        for *inputs, labels in batches:
            optimizer.zero_grad()
            loss((call or model)(*inputs), labels).backward()
            optimizer.step()
    return out_dir and verdicts(out_dir)
