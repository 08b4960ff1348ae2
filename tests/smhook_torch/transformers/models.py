"""Tiny transformers with each way of attending and of routing, and tasks for them."""

import contextlib
import functools
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

import smhook
from tests.smhook_torch.diagnosis.trainings import hooked

TEXT = torch.tensor(list("".join(topics.values()).encode()))


def future(length):
    return torch.ones(length, length).triu(1).bool()


def fused(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def logits_of(query, key):
    logits = query @ key.mT / query.shape[-1] ** 0.5
    return logits.masked_fill(future(query.shape[-2]), -torch.inf)


def by_hand(query, key, value):
    return logits_of(query, key).softmax(-1) @ value


def normalised(query, key, value):
    return fused(*(F.layer_norm(x, x.shape[-1:]) for x in (query, key)), value)


class Attention(nn.Module):
    def __init__(self, width, heads, attend):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.heads, self.attend = heads, attend

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        return self.out(self.attend(*self.split(x)).transpose(1, 2).flatten(2))


def mlp(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


def top_two(scores):
    return scores.topk(2).indices


def the_best(scores):
    return scores.max(-1, keepdim=True).indices


class Mixture(nn.Module):
    """Its experts are modules or slices. It may call those that have no tokens."""

    def __init__(self, width, count=8, choose=the_best, experts="listed"):
        super().__init__()
        self.count, self.choose, self.kind = count, choose, experts
        self.gate = nn.Linear(width, count)
        if experts == "stacked":
            self.experts = nn.Parameter(0.1 * torch.randn(count, width, width))
        else:
            self.experts = nn.ModuleList(mlp(width) for _ in range(count))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores = self.gate(tokens).softmax(-1)
        chosen, mixed = self.choose(scores), torch.zeros_like(tokens)
        self.shares = chosen.flatten().bincount(minlength=self.count) / chosen.numel()
        self.imbalance = self.count * self.shares @ scores.mean(0)
        for number, expert in enumerate(self.experts):
            rows = (chosen == number).any(-1).nonzero()[:, 0]
            if len(rows) or self.kind == "always called":
                made = tokens[rows] @ expert if self.kind == "stacked" else expert(tokens[rows])
                mixed = mixed.index_add(0, rows, made * scores[rows, number, None])
        return mixed.view_as(x)


class Block(nn.Module):
    def __init__(self, width, heads, attend, feed):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, heads, attend)
        self.norm2, self.feed = nn.LayerNorm(width), feed(width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.feed(self.norm2(x))


class Model(nn.Module):
    def __init__(self, attend=fused, feed=mlp, width=32, heads=4, depth=1, symbols=256):
        super().__init__()
        self.symbols, self.places = nn.Embedding(symbols, width), nn.Embedding(32, width)
        self.blocks = nn.Sequential(*(Block(width, heads, attend, feed) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, symbols)
        for table in (self.symbols, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids):
        x = self.symbols(ids) + self.places(torch.arange(ids.shape[1]))
        return self.head(self.norm(self.blocks(x)))


def text(rows=8, length=32):
    ids = TEXT[torch.randint(len(TEXT) - length, (rows, 1)) + torch.arange(length + 1)]
    return ids[:, :-1], ids[:, 1:]


def short_text():
    """All of it is in the probes' sample."""
    return text(2, 8)


def runaway(step):
    return 0.5 * (min(1, step / 250) ** 3 + 0.02)


def mixing():
    """FSDP needs a gradient for the same parameters on every rank."""
    model = Model(feed=functools.partial(Mixture, experts="always called"))
    model.symbols.reset_parameters()
    model.places.reset_parameters()
    return model


#: How to make the model, how to train it, and the alarms.
CASES = {
    "logits": (
        Model,
        {"steps": 200, "rate": runaway},
        [("attention_collapse", "blocks.0.attention")],
    ),
    "activations": (
        functools.partial(Model, normalised),
        {"steps": 230, "rate": runaway},
        [("activation_growth", "blocks.0.attention.out")],
    ),
    "router": (mixing, {"steps": 230}, [("router_collapse", "blocks.0.feed")]),
    "balanced": (mixing, {"steps": 230, "balance": 0.1}, []),
}


def train(out_dir, model, steps, rate=3e-3, data=text, balance=0.0, **arguments):
    """With a hook unless `out_dir` is None. `rate` may be a function of the step."""
    optimizer, losses = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95)), []
    mixtures = [each for each in model.modules() if isinstance(each, Mixture) and balance]
    with hooked(out_dir, model, **arguments) if out_dir else contextlib.nullcontext():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate(step) if callable(rate) else rate
            ids, targets = data()
            losses.append(F.cross_entropy(model(ids).flatten(0, 1), targets.flatten()))
            (losses[-1] + balance * sum(each.imbalance for each in mixtures)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor([each.item() for each in losses])


def probed(out_dir, prefix, step=0):
    """The numbers of a step whose names begin so, by the rest of the name."""
    trial = smhook.create_trial(out_dir)
    names = trial.tensor_names(regex=f"^probe/{prefix}/")
    return {x.removeprefix(f"probe/{prefix}/"): float(trial.tensor(x).value(step)) for x in names}


def skipped(out_dir):
    return {each.rule for each in smhook.check(out_dir).skipped}
