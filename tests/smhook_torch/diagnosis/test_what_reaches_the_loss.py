"""Losses that are given the wrong arguments, and sound ones that look like them."""

import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from tests.smhook_torch.diagnosis.trainings import alarms, batch, train

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size", "ignore:reduction")


def mlp(outputs, *last):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, outputs), *last)


def numbers(step):
    x = batch(step)[0]
    return x, x[:, 0] - x[:, 1]


def verdict(out_dir, model, loss_of, data=batch, steps=2, **options):
    train(out_dir, model, loss_of=loss_of, data=data, steps=steps, **options)
    return smhook.check(out_dir)


def only(result, rule):
    (finding,) = result.findings
    assert (finding.rule, finding.severity) == (rule, "warning")
    return finding


def line_of(function):
    return f"{__name__.rpartition('.')[2]}.py:{inspect.getsourcelines(function)[1]}"


BROADCASTS = {
    "module": nn.MSELoss(),
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "column of targets": lambda p, y: F.smooth_l1_loss(p[:, 0], y[:, None]),
    "last state of an rnn": lambda p, y: F.mse_loss(p[None], y),
    "square targets": lambda p, y: F.mse_loss(p, y + 0.9 * y[:, None]),
    "by hand": lambda p, y: ((p - y) ** 2).mean(),
    "product": lambda p, y: ((d := y - p) * d).mean().sqrt() + 0.1 * p.square().mean(),
    "weights": lambda p, y: (F.mse_loss(p, y[:, None], reduction="none") * y.abs()).mean(),
    "likelihood": lambda p, y: -((y > 0) * p.sigmoid().log()).mean(),
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_a_loss_that_broadcasts(out_dir, name):
    finding = only(verdict(out_dir, mlp(1), BROADCASTS[name], numbers), "loss_broadcast")
    assert "32, 32)" in finding.message and finding.step == 0


def test_a_broadcast_is_placed_at_the_losss_line_under_a_scaler(anywhere, out_dir):
    loss_of = lambda p, y: F.mse_loss(p, y)  # noqa: E731
    options = {"autocast": torch.bfloat16, "scaler": torch.amp.GradScaler("cpu", 4.0), "parts": 2}
    finding = only(verdict(out_dir, mlp(1), loss_of, numbers, **options), "loss_broadcast")
    assert f"at {line_of(loss_of)} gets predictions of shape (32, 1)" in finding.message


def masks(step):
    x = torch.randn(4, 1, 6, 6)
    return x, (x[:, 0] > 0).float()


def test_a_dice_loss_that_broadcasts_masks(out_dir):
    def dice(scores, y):
        return 1 - 2 * (scores.sigmoid() * y).sum() / (scores.sigmoid().sum() + y.sum() + 1)

    result = verdict(out_dir, nn.Conv2d(1, 1, 1), dice, masks)
    assert "(4, 4, 6, 6)" in only(result, "loss_broadcast").message


def quantiles(p, y):
    errors = y[:, None, None].expand(-1, 1, 32) - p[:, :, None]
    return (errors.abs() * (torch.linspace(0, 1, 32) - (errors < 0).float()).abs()).mean()


PAIRWISE = {
    "matched": (1, lambda p, y: ((p[:, 0] - y) ** 2).mean()),
    "ranking": (1, lambda p, y: (F.softplus(p.T - p) * (y[:, None] > y)).mean()),
    "hinge against a bank": (1, lambda p, y: (1 - (p - y)).relu().mean()),
    "energy distance": (1, lambda p, y: (p - y).abs().mean() - (p - p.T).abs().mean() / 2),
    "nearest": (1, lambda p, y: (p - y).square().min(1).values.mean()),
    "kernel": (1, lambda p, y: -(-(p - y).square()).exp().mean()),
    "transport": (1, lambda p, y: ((p - y).square() * torch.rand(32, 32)).mean()),
    "differences": (1, lambda p, y: ((p - y) - (y[:, None] - y)).square().mean()),
    "cox": (1, lambda p, y: ((p.exp().T * (y[:, None] < y)).sum(1) + 1).log().mean() - p.mean()),
    "contrastive": (4, lambda p, y: F.cross_entropy(p @ p.T, torch.arange(32))),
    "as many heads as rows": (32, lambda p, y: (p - y[:, None]).square().mean()),
    "as many quantiles as rows": (32, quantiles),
    "centred": (32, lambda p, y: (p - p.mean(0)).square().mean()),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_losses_over_pairs_are_sound(out_dir, name):
    outputs, loss_of = PAIRWISE[name]
    result = verdict(out_dir, mlp(outputs), loss_of, numbers)
    assert result.findings == []
    assert name != "matched" or "loss_broadcast" in result.passed


def sequences(length):
    def data(step):
        x = torch.randn(6, length, 8)
        return x, x[..., :4].argmax(-1)

    return data


def pixels(step):
    x = torch.randn(3, 4, 8, 8)
    return x, x.argmax(1)


def hot(y):
    return F.one_hot(y, 4).float()


def conv():
    return nn.Conv2d(4, 4, 1)


WRONG_AXES = {
    "over the batch": (lambda: mlp(4, nn.LogSoftmax(0)), F.nll_loss, batch),
    "then a cross-entropy": (lambda: mlp(4, nn.Softmax(0)), F.cross_entropy, batch),
    "binary loss": (
        *(lambda: mlp(4, nn.Softmax(0)), lambda p, y: F.binary_cross_entropy(p, hot(y)), batch),
    ),
    "over time": (
        lambda: mlp(4, nn.LogSoftmax(1)),
        *(lambda p, y: F.nll_loss(p.flatten(0, 1), y.flatten()), sequences(5)),
    ),
    "as long as it has classes": (lambda: mlp(4), F.cross_entropy, sequences(4)),
    "view for transpose": (
        *(lambda: mlp(4), lambda p, y: F.cross_entropy(p.view(6, 4, 5), y), sequences(5)),
    ),
    "view for permute": (conv, lambda p, y: F.cross_entropy(p.view(-1, 4), y.view(-1)), pixels),
    "soft targets": (lambda: mlp(4), lambda p, y: F.cross_entropy(p, hot(y)), sequences(5)),
    "one class": (lambda: mlp(1), lambda p, y: F.cross_entropy(p, hot(y)[:, :1]), batch),
    "squeezed": (lambda: mlp(1), lambda p, y: F.cross_entropy(p[:, 0], hot(y)[:, 0]), batch),
}


@pytest.mark.parametrize("name", WRONG_AXES)
def test_a_wrong_axis(out_dir, name):
    make, loss_of, data = WRONG_AXES[name]
    only(verdict(out_dir, make(), loss_of, data), "wrong_axis")


def both_ways(p, y):
    similarities, rows = p @ p.T, torch.arange(32)
    return F.nll_loss(similarities.log_softmax(0), rows) + F.cross_entropy(similarities.T, rows)


RIGHT_AXES = {
    "transposed": (lambda: mlp(4), lambda p, y: F.cross_entropy(p.mT, y), sequences(4)),
    "softmax first": (
        *(lambda: mlp(4, nn.LogSoftmax(-1)), lambda p, y: F.nll_loss(p.mT, y), sequences(4)),
    ),
    "pixels": (conv, F.cross_entropy, pixels),
    "permuted": (
        conv,
        lambda p, y: F.cross_entropy(p.permute(0, 2, -1, 1).reshape(-1, 4), y.view(-1)),
        pixels,
    ),
    "spans": (lambda: mlp(2), lambda p, y: F.cross_entropy(p, y[:, :2]), sequences(5)),
    "several heads": (
        lambda: mlp(8),
        lambda p, y: F.cross_entropy(p.view(-1, 4, 2), torch.stack([y, y], 1)),
        batch,
    ),
    "both ways": (lambda: mlp(4), both_ways, batch),
    "listwise": (
        *(lambda: mlp(1), lambda p, y: F.cross_entropy(p[:, 0], y.float().softmax(0)), batch),
    ),
    "soft targets": (lambda: mlp(4), lambda p, y: F.cross_entropy(p.mT, hot(y).mT), sequences(5)),
}


@pytest.mark.parametrize("name", RIGHT_AXES)
def test_a_right_axis(out_dir, name):
    make, loss_of, data = RIGHT_AXES[name]
    result = verdict(out_dir, make(), loss_of, data)
    assert result.findings == [] and "wrong_axis" in result.passed


@pytest.mark.parametrize(
    ("loss_of", "fires"),
    [
        (lambda p, y: F.nll_loss(p, y), True),
        (lambda p, y: F.kl_div(p.softmax(1), hot(y)), True),
        (lambda p, y: F.kl_div(p.log_softmax(1), hot(y)), False),
        (lambda p, y: F.nll_loss(p, y) + p.logsumexp(1).mean(), False),
        (lambda p, y: F.nll_loss((p.softmax(1) + 1e-6).log(), y), False),
    ],
)
def test_logits_for_log_probabilities(anywhere, out_dir, loss_of, fires):
    findings = verdict(out_dir, mlp(4), loss_of).findings
    assert [(x.rule, x.layer) for x in findings] == [("double_softmax", "2")] * fires
    assert all(f"{line_of(loss_of)} takes log-probabilities" in x.message for x in findings)


def test_a_second_softmax_is_placed_at_the_losss_line(out_dir):
    loss_of = lambda p, y: F.cross_entropy(p, y)  # noqa: E731
    result = verdict(out_dir, mlp(4, nn.Softmax(1)), loss_of, steps=6)
    assert line_of(loss_of) in only(result, "double_softmax").message
    assert len(smhook.create_trial(out_dir).notes("squashed_logits")) == 1


def regression(p, y):
    return F.mse_loss(p[:, 0], y)


@pytest.mark.parametrize(
    ("last", "words"), [(nn.Softmax(1), "softmax over one unit"), (nn.ReLU(), "ends in a relu")]
)
def test_a_constant_output_leads(anywhere, out_dir, last, words):
    model = mlp(1, last)
    nn.init.constant_(model[2].bias, -9)
    finding = only(verdict(out_dir, model, regression, numbers, steps=12), "constant_output")
    assert words in finding.message and finding.layer == "3"
    assert "all_zero" in {each.rule for each in finding.consequences}


class Averaged(nn.Module):
    def forward(self, x):
        return x.mean(0).expand_as(x)


def test_the_same_scores_for_every_example(out_dir):
    result = verdict(out_dir, mlp(4, Averaged()), F.cross_entropy, steps=52)
    assert "is the same for every example" in only(result, "constant_output").message


def test_a_head_that_starts_at_zero_is_not_constant(out_dir):
    model = mlp(4)
    model[2].weight.data.zero_()
    result = verdict(out_dir, model, F.cross_entropy, steps=12)
    assert result.findings == [] and "constant_output" in result.passed


def test_equal_inputs_may_have_equal_outputs(out_dir):
    def one_state(step):
        return batch(step)[0][:1].repeat(32, 1), batch(step)[1]

    result = verdict(out_dir, mlp(4), F.cross_entropy, one_state, steps=52)
    assert "constant_output" in {each.rule for each in result.skipped}


def test_a_dead_hidden_layer_is_the_cause_of_a_constant_output(out_dir):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    nn.init.constant_(model[0].bias, -30)
    finding = only(verdict(out_dir, model, F.cross_entropy, steps=52), "dead_relu")
    assert "constant_output" in {each.rule for each in finding.consequences}


class Divides(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 255)


@pytest.mark.parametrize(
    ("kind", "scale", "words"),
    [
        (nn.Sequential, lambda x: x / 255, "1/255 of the usual range"),
        (nn.Sequential, lambda x: (x / 255 - 0.485) / 0.229, "1/255 of the usual range"),
        (Divides, lambda x: x, r"first layer with weights gets \S+ to 0.0039"),
        (Divides, lambda x: x * 255, None),
        (nn.Sequential, lambda x: x / 8 * 2 - 1, None),  # dark, and no more
        (nn.Sequential, lambda x: (x - 0.5) / 250, None),  # small numbers that are no pixels
    ],
)
def test_images_that_are_rescaled_twice(anywhere, out_dir, kind, scale, words):
    model = kind(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(16, 4))
    train(out_dir, model, steps=3, data=lambda x: (scale(torch.rand(32, 1, 4, 4)), batch(x)[1]))
    assert [rule for rule, _ in alarms(out_dir)] == ["check_input_images"] * bool(words)
    assert all(re.search(words, x.message) for x in smhook.check(out_dir).findings)
