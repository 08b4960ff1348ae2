"""What is a router, and what is said of the experts that it leaves out."""

import functools

import pytest
import torch
from torch import nn

import smhook
from tests.smhook_torch.diagnosis.trainings import alarms
from tests.smhook_torch.transformers.models import (
    Mixture,
    Model,
    mlp,
    probed,
    short_text,
    skipped,
    the_best,
    top_two,
    train,
)


def twice_the_best(scores):
    first = torch.argmax(scores, dim=-1, keepdim=True)
    return torch.cat([first, scores.scatter(-1, first, 0).argmax(-1, True)], -1)


def among_the_best(scores):
    """As DeepSeek does, it first narrows the choice."""
    fourth = scores.topk(4).values[:, -1:]
    return torch.topk(scores.where(scores >= fourth, 0), k=2, dim=-1, sorted=False)[1]


def mixing(**options):
    return Model(feed=functools.partial(Mixture, **options), width=8)


def assert_shares(out_dir, name, mixture):
    expected = {f"{name}/{at}": share for at, share in enumerate(mixture.shares.tolist())}
    assert probed(out_dir, "experts/share") == pytest.approx(expected)


@pytest.mark.parametrize("experts", ["listed", "stacked"])
@pytest.mark.parametrize("choose", [the_best, top_two, twice_the_best, among_the_best])
def test_each_experts_share_is_true(out_dir, choose, experts):
    model = mixing(count=6, choose=choose, experts=experts)
    train(out_dir, model, 1, data=short_text)
    assert_shares(out_dir, "Model_blocks.0.feed", model.blocks[0].feed)


class Router(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width))

    def forward(self, tokens):
        return (tokens @ self.weight.T).softmax(-1).topk(2)


class Stack(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width, width))

    def forward(self, x, weights, chosen):
        return torch.einsum("btk,btd,btkde->bte", weights, x, self.weight[chosen])


class Sparse(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stack, self.router = Stack(width, 5), Router(width, 5)

    def forward(self, x):
        weights, chosen = self.router(x)
        self.shares = chosen.flatten().bincount(minlength=5) / chosen.numel()
        return self.stack(x, weights, chosen)


def test_a_router_of_its_own_is_filed_under_the_mixture(out_dir, anywhere):
    train(out_dir, model := Model(feed=Sparse, width=8), 1, data=short_text)
    assert_shares(out_dir, "Model_blocks.0.feed", model.blocks[0].feed)


class Classifier(nn.Module):
    """It has as many blocks as classes, and chooses among the classes in its forward pass."""

    def __init__(self, use):
        super().__init__()
        self.symbols, self.blocks = nn.Embedding(4, 8), nn.ModuleList(mlp(8) for _ in range(4))
        self.convolution, self.head, self.use = nn.Conv1d(4, 4, 3, padding=1), nn.Linear(8, 4), use

    def forward(self, ids):
        for _ in range(2):  # the second time, on what it has decoded
            x = self.convolution(self.symbols(ids))
            for block in self.blocks:
                x = x + block(x)
            ids = self.use(logits := self.head(x))
        return logits


def sampled(logits):
    values, classes = logits.topk(2)
    return classes.gather(-1, torch.distributions.Categorical(logits=values).sample()[..., None])


def searched(logits):
    return logits.log_softmax(-1).flatten(1).topk(4).indices % 4


@pytest.mark.parametrize("use", [lambda x: x.argmax(-1), lambda x: sampled(x)[..., 0], searched])
def test_decoding_sampling_and_beam_search_are_no_routers(out_dir, use):
    train(out_dir, Classifier(use), 3, data=lambda: torch.randint(4, (2, 3, 4)))
    assert probed(out_dir, "experts") == {} and "router_collapse" in skipped(out_dir)


@pytest.mark.parametrize("experts", ["listed", "always called"])
def test_one_idle_expert_is_no_bug_in_the_loop(out_dir, experts):
    model = mixing(count=4, choose=top_two, experts=experts)
    model.blocks[0].feed.gate.bias.data[1] = -100
    train(out_dir, model, 10)
    assert probed(out_dir, "experts/share", 9)["Model_blocks.0.feed/1"] == 0
    assert smhook.check(out_dir).findings == []


def test_an_expert_that_is_chosen_and_never_runs_is_one(out_dir):
    class OffByOne(nn.ModuleList):
        def __iter__(self):
            return iter(list(super().__iter__())[:-1])

    model = mixing(count=3, choose=top_two)
    model.blocks[0].feed.experts.__class__ = OffByOne
    train(out_dir, model, 10)
    assert alarms(out_dir) == [("parameter_not_updated", "blocks.0.feed.experts.2.0")]
