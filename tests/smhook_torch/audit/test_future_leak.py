import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.smhook_torch.audit.models import (
    ROWS,
    STEPS,
    VOCABULARY,
    WIDTH,
    Net,
    audit,
    block,
    causal,
    cross_entropy,
    text,
)


def layers():
    return {
        "a": block(),
        "b": block(),
        "conv": nn.Conv1d(WIDTH, WIDTH, 3),
        "rnn": nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
        "norm": nn.BatchNorm1d(WIDTH),
        "decoder": nn.TransformerDecoderLayer(WIDTH, 2, 16, batch_first=True),
        "code": nn.Linear(WIDTH, WIDTH),
    }


def of_embeddings(run):
    return Net(lambda m, x: m.head(run(m, m.embed(x))), **layers())


def convolved(padding):
    return lambda m, x: m.norm(m.conv(F.pad(x.mT, padding))).mT


def by_fft(m, x):
    return torch.fft.irfft(torch.fft.rfft(x, 32, 1) * torch.fft.rfft(x.sin(), 32, 1), 32, 1)[:, :9]


@pytest.mark.parametrize(
    ("run", "verdict"),
    [
        (lambda m, x: m.b(m.a(x)), "warning in a.self_attn"),
        (lambda m, x: m.b(m.a(x, causal())), "warning in b.self_attn"),
        (lambda m, x: m.a(x, causal(ahead=1)), "warning in a.self_attn"),
        (lambda m, x: m.a(x, causal().float()), "warning in a.self_attn"),
        (lambda m, x: m.rnn(x)[0], "warning in rnn"),
        (convolved((1, 1)), "warning in conv"),
        (lambda m, x: m.a(x - x.mean(1, True), causal()), "warning in Net"),
        (lambda m, x: m.a(x + m.code(x.mean(1))[:, None], causal()), "info in Net"),
        (lambda m, x: m.b(m.a(x, causal()), causal()), "passed"),
        (convolved((2, 0)), "passed"),
        (by_fft, "passed"),
    ],
)
def test_a_model_of_the_next_token(out_dir, run, verdict):
    assert audit(out_dir, of_embeddings(run), text()) == ["passed", verdict]


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, tokens: cross_entropy(output[:, :-1], tokens[:, 1:]),
        lambda output, tokens: F.cross_entropy(output[:, :-1].mT, tokens[:, 1:], ignore_index=0),
        lambda output, tokens: -output.log_softmax(-1).gather(2, tokens[:, 1:, None]).mean(),
    ],
)
def test_however_the_loss_is_written(out_dir, loss):
    model, (tokens, _) = of_embeddings(lambda m, x: m.a(x)), text()
    assert audit(out_dir, model, (tokens, tokens), loss)[1] == "warning in a.self_attn"


def test_one_hot_tokens_and_a_model_that_returns_only_its_loss(out_dir):
    def run(m, x, y):
        return cross_entropy(m.head(m.a(m.fc(F.one_hot(x, VOCABULARY).float()))), y)

    model = Net(run, a=block(), fc=nn.Linear(VOCABULARY, WIDTH))
    verdict = audit(out_dir, model, (*text(), None), lambda loss, _: loss)
    assert verdict[1] == "warning in a.self_attn"


@pytest.mark.parametrize("predicted", [WIDTH, 1])
def test_a_forecast_of_the_next_values(out_dir, predicted):
    series = torch.randn(ROWS, STEPS + 1, WIDTH)
    model = Net(lambda m, x: m.rnn(x)[0][..., -predicted:], **layers())
    batch = series[:, :-1], series[:, 1:, -predicted:]
    assert audit(out_dir, model, batch, F.mse_loss) == ["passed", "warning in rnn"]


def test_an_encoder_may_read_both_ways(out_dir):
    tokens, _ = text()
    batch = tokens.masked_fill(torch.rand(tokens.shape) < 0.2, 0), tokens
    samples, future = audit(out_dir, of_embeddings(lambda m, x: m.a(x)), batch)
    assert samples == "passed" and "next tokens" in future


@pytest.mark.parametrize(("mask", "verdict"), [(causal(), "passed"), (None, "decoder.self_attn")])
def test_only_the_decoder_is_judged_though_it_copies_its_source(out_dir, mask, verdict):
    def run(m, source, x):
        memory = m.a(m.embed(source))
        return m.head(m.decoder(m.embed(x), memory, mask))

    x, y = text()
    assert audit(out_dir, Net(run, **layers()), (x, x, y))[1].endswith(verdict)


def test_a_prefix_that_the_loss_ignores_may_read_ahead(out_dir):
    (x, y), mask = text(), causal()
    mask[:, :4], labels = False, y.clone()
    labels[:, :3] = -100
    assert audit(out_dir, of_embeddings(lambda m, x: m.a(x, mask)), (x, labels))[1] == "passed"
