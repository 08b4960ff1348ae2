import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from tests.smhook_torch.audit.models import (
    ROWS,
    STEPS,
    WIDTH,
    Net,
    audit,
    block,
    causal,
    classes,
    text,
)

SEQUENCES, TABLE = (ROWS, STEPS, WIDTH), (ROWS, WIDTH)


def layers():
    return {
        "fc": nn.Linear(WIDTH, WIDTH),
        "first": block(),
        "wrong": block(batch_first=False),
        "wrong_too": block(batch_first=False),
        "rnn": nn.GRU(WIDTH, WIDTH),
        "both_ways": nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True),
        "softmax": nn.Softmax(0),
        "norm": nn.BatchNorm1d(WIDTH, track_running_stats=False),
        "critic": nn.Linear(WIDTH + 1, 20),
    }


def pooled(m, x):
    weights = m.softmax(m.fc(x)[..., :1])
    return m.head((weights * x).sum(1))


FAULTS = {
    "wrong.self_attn": lambda m, x: m.head(m.wrong_too(m.wrong(m.first(x))).mean(1)),
    "rnn": lambda m, x: m.head(m.rnn(m.fc(x))[0][:, -1]),
    "softmax": pooled,
    "Net": lambda m, x: m.head(m.both_ways(x)[1].view(ROWS, -1)),
    "Net, by a view": lambda m, x: m.head(m.rnn(m.fc(x).view(STEPS, ROWS, -1))[0].mean(0)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_placed_where_it_begins(out_dir, name):
    verdict = audit(out_dir, Net(FAULTS[name], **layers()), classes(*SEQUENCES))
    assert verdict[0] == f"warning in {name.partition(',')[0]}"


def test_the_finding_has_the_users_line_and_pytorchs_advice(out_dir):
    found, run = [], FAULTS["rnn"]
    audit(out_dir, Net(run, **layers()), classes(*SEQUENCES), on_finding=found.append)
    assert found[:1] == smhook.check(out_dir).findings[:1]
    assert f"rnn (GRU), called at test_sample_mixing.py:{run.__code__.co_firstlineno}" in str(found)
    assert "batch_first=True" in found[0].advice


@pytest.mark.parametrize(
    ("run", "batch", "layer"),
    [
        (lambda m, x: m.head(m.rnn(x)[0]), lambda: classes(*SEQUENCES, per=2), "rnn"),
        (lambda m, x: m.head(m.rnn(x)[0]), lambda: classes(*TABLE), "rnn"),
        (lambda m, x: m.softmax(m.head(x)), lambda: classes(*TABLE), "softmax"),
    ],
)
def test_only_a_loader_tells_these_rows_from_steps(tmp_path, run, batch, layer):
    model = Net(run, **layers())
    assert "may be" in audit(tmp_path / "a", model, batch())[0]
    assert audit(tmp_path / "b", model, batch(), loads=True)[0] == f"warning in {layer}"


def test_labels_that_are_the_next_tokens_tell_the_axis_of_samples(out_dir):
    model = Net(lambda m, x: m.head(m.wrong(m.embed(x))), **layers())
    assert audit(out_dir, model, text())[0] == "warning in wrong.self_attn"


def test_a_branch_that_starts_at_zero_is_caught_once_it_has_opened(out_dir):
    model = Net(lambda m, x: m.head((x + m.fc(m.wrong(x))).mean(1)), **layers())
    nn.init.zeros_(model.fc.weight)
    audit(out_dir, model, classes(*SEQUENCES), steps=5)
    assert [x.step for x in smhook.check(out_dir, ["sample_mixing"]).findings] == [4]


def mixup(m, x):
    return m.head(m.fc(0.6 * x + 0.4 * x.flip(0) if m.training else x))


def capacity(m, x):
    gate, expert = m.fc(x).softmax(-1).max(-1)
    place = F.one_hot(expert, WIDTH).cumsum(0).gather(1, expert[:, None])[:, 0]
    (fits,) = (place <= 6).nonzero(as_tuple=True)
    return m.head(x.index_add(0, fits, m.fc(x[fits]) * gate[fits, None]))


def sorted_by_length(m, x):
    return m.head(m.fc(x[x[:, 0].argsort()]))


@pytest.mark.parametrize(
    ("run", "shape"),
    [
        (lambda m, x: m.head(m.norm(m.fc(x))), TABLE),
        (lambda m, x: m.head(F.batch_norm(m.fc(x), None, None, training=True)), TABLE),
        (lambda m, x: m.head(m.wrong(x.transpose(0, 1)).mean(0)), SEQUENCES),
        (lambda m, x: m.head(m.wrong(x.transpose(0, 1)).mean(0)), (WIDTH,) * 3),
        (lambda m, x: m.head((x - x.max()).softmax(-1)), TABLE),
        (mixup, TABLE),
        (capacity, TABLE),
        (sorted_by_length, TABLE),
    ],
)
def test_healthy_models_that_look_like_it_pass(out_dir, run, shape):
    assert audit(out_dir, Net(run, **layers()), classes(*shape), loads=True)[0] == "passed"


@pytest.mark.parametrize("steps", [STEPS, ROWS])
def test_a_sequence_first_model_passes(out_dir, steps):
    model = Net(lambda m, x: m.head(m.wrong(m.embed(x), causal(steps))).flatten(0, 1), **layers())
    assert audit(out_dir, model, [x.T for x in text(steps=steps)]) == ["passed", "passed"]


def messages(m, x):
    sources, targets = torch.arange(ROWS), torch.arange(ROWS).roll(1)
    return m.head(x.index_add(0, targets, m.fc(x)[sources]))


def contrast(m, x):
    return F.normalize(m.fc(x)) @ F.normalize(m.fc(x + 1)).T


def deviation(m, x):
    x = m.fc(x)
    return m.critic(torch.cat([x, x.std(0).mean().expand(ROWS, 1)], 1))


@pytest.mark.parametrize(
    ("run", "shape", "reason"),
    [
        (messages, TABLE, "graph"),
        (lambda m, x: m.head(torch.rand(ROWS, ROWS) @ m.fc(x)), TABLE, "graph"),
        (lambda m, x: m.head(torch.rand(ROWS, ROWS).to_sparse() @ m.fc(x)), TABLE, "graph"),
        (contrast, TABLE, "contrastive"),
        (contrast, (WIDTH, WIDTH), "contrastive"),
        (deviation, TABLE, "critic"),
    ],
)
def test_mixing_that_is_meant_is_skipped(out_dir, run, shape, reason):
    batch = torch.randn(shape), torch.arange(shape[0])
    assert reason in audit(out_dir, Net(run, **layers()), batch, loads=True)[0]


def test_a_policy_that_unfolds_its_rollout_gets_no_warning(out_dir):
    model = Net(lambda m, x: m.head(m.rnn(x.view(4, 3, -1))[0].flatten(0, 1)), **layers())
    assert "parts of one sample" in audit(out_dir, model, classes(*TABLE))[0]
