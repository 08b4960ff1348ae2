"""Targets that are misaligned or mostly padding, and sequence models that only seem so."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from tests.smhook_torch.diagnosis.trainings import hooked

WORDS, WIDTH, LENGTH, PAD = 24, 8, 12, 0


def text(shortest=LENGTH, longest=LENGTH):
    tokens, lengths = (
        torch.randint(1, WORDS, (8, LENGTH)),
        torch.randint(shortest, longest + 1, (8, 1)),
    )
    return tokens.masked_fill(torch.arange(LENGTH) >= lengths, PAD)


class Model(nn.Module):
    def __init__(self, kind="attention"):
        super().__init__()
        self.kind, self.embed, self.head = kind, nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        is_recurrent = kind in ("gru", "bottleneck")
        self.mix = (
            nn.GRU(WIDTH, WIDTH, batch_first=True) if is_recurrent else nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        if self.kind == "gru":
            return self.head(self.mix(x)[0])
        if self.kind == "bottleneck":
            return self.head(self.mix(x)[0][:, -1:] + torch.eye(tokens.shape[1], WIDTH))
        if self.kind == "shifts itself":
            x = torch.cat([0 * x[:, :1], x[:, :-1]], 1)
        keys = self.mix(x)
        if self.kind == "by hand":
            later = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
            return self.head(x + (x @ keys.mT).masked_fill(later, -torch.inf).softmax(-1) @ x)
        heads = x[:, None], keys[:, None], x[:, None]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=self.kind != "both ways")
        return self.head(x + mixed.squeeze(1))


def flat(scores, targets, **options):
    return F.cross_entropy(scores.flatten(0, 1), targets.flatten(), **options)


def verdict(out_dir, model, loss_of, tokens=text):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with hooked(out_dir, model):
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model, tokens()).backward()
            optimizer.step()
    return smhook.check(out_dir)


def found(result):
    return [(each.rule, each.severity) for each in result.findings]


def unshifted(model, x):
    return flat(model(x), x)


def shifted(model, x, **options):
    return flat(model(x[:, :-1]), x[:, 1:], **options)


@pytest.mark.parametrize("kind", ["attention", "by hand", "gru"])
def test_a_causal_model_whose_targets_are_its_inputs(anywhere, out_dir, kind):
    result = verdict(out_dir, Model(kind), unshifted)
    assert found(result) == [("label_alignment", "warning")]
    assert "at test_tokens.py:" in result.findings[0].message


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda model, x: -model(x).log_softmax(-1).gather(-1, x[..., None]).mean(), "the same"),
        (lambda model, x: F.cross_entropy(model(x).mT, x, ignore_index=PAD), "the same"),
        (lambda model, x: flat(model(x[:, :-1])[:, :-1], x[:, 2:], ignore_index=PAD), "two"),
    ],
)
def test_other_forms_of_misalignment(out_dir, loss_of, words):
    (finding,) = verdict(out_dir, Model(), loss_of, lambda: text(8)).findings
    assert finding.rule == "label_alignment" and f"{words} positions" in finding.message


@pytest.mark.parametrize("kind", ["both ways", "bottleneck", "shifts itself"])
def test_an_autoencoder_gets_no_warning(out_dir, kind):
    result = verdict(out_dir, Model(kind), unshifted, lambda: text(3, 8))
    assert result.ok and "label_alignment" not in result.passed


def masked(model, x):
    is_hidden = torch.rand(x.shape) < 0.15
    return flat(model(x.masked_fill(is_hidden, 1), labels=x), x)


def copying(model, x):
    """An encoder is fed the very targets."""
    return flat(model(x[:, 1:]) + model(x[:, :-1]), x[:, 1:])


@pytest.mark.parametrize(
    "loss_of",
    [
        shifted,
        masked,
        copying,
        lambda model, x: flat(model(x[:, :-1], x[:, 1:]), x[:, 1:]),
        lambda model, x: flat(model(x, labels=x)[:, :-1], x[:, 1:]),
    ],
)
def test_sound_targets_pass(out_dir, loss_of):
    result = verdict(out_dir, Model(), loss_of)
    assert found(result) == [] and {"label_alignment", "padding_in_loss"} <= set(result.passed)


def test_a_loss_that_leaves_out_the_first_token_is_not_shifted_twice(out_dir):
    result = verdict(out_dir, Model(), lambda model, x: flat(model(x[:, :-1])[:, 1:], x[:, 2:]))
    assert found(result) == []


@pytest.mark.parametrize(
    ("loss_of", "tokens"),
    [
        (shifted, lambda: text(2, 7)),
        (shifted, lambda: text(2, 7).flip(1)),
        (lambda model, x: shifted(model, x, reduction="none").mean(), lambda: text(2, 7)),
        (lambda model, x: flat(model(x.T), x.T % 3), lambda: text(2, 7)),  # tags, time first
    ],
)
def test_padding_in_the_loss(anywhere, out_dir, loss_of, tokens):
    result = verdict(out_dir, Model(), loss_of, tokens)
    assert found(result) == [("padding_in_loss", "warning")]
    assert "ignore_index=0" in result.findings[0].advice


@pytest.mark.parametrize(
    ("loss_of", "tokens"),
    [
        (lambda model, x: shifted(model, x, ignore_index=PAD), lambda: text(2, 7)),
        (
            lambda model, x: shifted(model, x, weight=torch.arange(WORDS).sign().float()),
            lambda: text(2, 7),
        ),
        (
            lambda model, x: (
                shifted(model, x, reduction="none") * x[:, 1:].flatten().sign()
            ).mean(),
            lambda: text(2, 7),
        ),
        (shifted, lambda: text(10)),
        (shifted, lambda: text() * (torch.rand(8, LENGTH) < 0.2)),  # one token is simply common
        (lambda model, x: flat(model(x), (x < 3).long()), text),  # so is one tag
    ],
)
def test_no_padding_in_the_loss(out_dir, loss_of, tokens):
    assert found(verdict(out_dir, Model(), loss_of, tokens)) == []


@pytest.mark.parametrize(
    ("labels_of", "rule"),
    [
        (lambda x: x.masked_fill(x == PAD, -100), None),
        (lambda x: x, "padding_in_loss"),
        (lambda x: x.masked_fill(x == PAD, -100).roll(-1, 1), "label_alignment"),
    ],
)
@pytest.mark.long
def test_a_hugging_face_model(out_dir, labels_of, rule):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes)

    def loss_of(model, x):
        return model(input_ids=x, attention_mask=x != PAD, labels=labels_of(x)).loss

    result = verdict(out_dir, transformers.LlamaForCausalLM(config), loss_of, lambda: text(4, 9))
    assert found(result) == [(rule, "warning")] * bool(rule)
