"""Verdicts follow from what tensors do, and advice from what the job is."""

import numpy as np
import pytest

import smhook
from smhook.probes import LayerMode
from smhook.values.info import Kind
from tests.rules.helpers import EVAL, Run, falling, skipped
from tests.rules.test_losses import noise
from tests.rules.test_probed import WEIGHTS, probed


def said(result):
    return " ".join([*(f"{x} {x.advice}" for x in result.findings), *skipped(result).values()])


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        ("torch", "model.train()"),
        ("tensorflow", "training=True"),
        ("mxnet", "autograd.record()"),
        ("another", "in training mode"),
    ],
)
def test_advice_is_in_the_frameworks_terms(out_dir, monkeypatch, framework, words):
    monkeypatch.setattr(smhook.BaseHook, "framework", framework)
    run = Run(out_dir)
    probed(run, lambda step: run.probes.layer_modes(step, [LayerMode("drop", "Dropout", False)]))
    (finding,) = run.finish().findings
    assert words in finding.advice
    assert ("model.train()" in finding.advice) == (framework == "torch")


@pytest.mark.parametrize(
    ("training", "validation", "rule"),
    [
        (0.6 * 0.9 ** np.arange(40), 0.6 + np.arange(40) / 100, "overfit"),
        (np.full(40, 0.6), np.full(40, 0.6), "loss_not_decreasing"),
        ([*falling(39), 20], falling(40), "loss_spike"),
        ([*falling(39), np.nan], falling(40), "exploding_tensor"),
    ],
)
def test_trees_hear_nothing_of_networks(out_dir, training, validation, rule):
    run = Run(out_dir)
    for values in zip(training, validation, strict=True):
        step = run.begin()
        for name, value in zip(("train-logloss", "test-logloss"), values, strict=True):
            step.scalar(run.recorder.declare(name, Kind.METRIC), float(value))
    result = run.finish()
    assert [each.rule for each in result.findings] == [rule]
    assert not [x for x in ("dropout", "decay", "batch", "clip", "ReLU") if x in said(result)]


def test_a_large_weight_excuses_only_its_own_layer(out_dir):
    run = Run(out_dir)
    first = run.normal(2.0)
    first[0, 0] = 40
    found = run.train(12, weights=(first, 2.0, 2.0)).found()
    assert found == [("poor_weight_initialization", "fc2", 0)]


@pytest.mark.parametrize(("head", "fires"), [(0.25, False), (5.0, True)])
def test_a_new_head_on_pretrained_layers_is_judged(out_dir, head, fires):
    run = Run(out_dir)
    loaded = run.normal(2.0)
    loaded[0, 0] = 40
    found = run.train(12, weights=(loaded, loaded, head)).found()
    assert found == [("poor_weight_initialization", "fc3", 0)] * fires


@pytest.mark.parametrize(
    ("rule", "parameter", "default", "losses", "tensors"),
    [
        ("weight_update_ratio", "large_threshold", 0.5, falling(80), {"updates": 1.0}),
        ("vanishing_gradient", "threshold", 1e-7, falling(80), {"gradients": (0.1, 1e-9, 0.1)}),
        (
            *("loss_not_decreasing", "diff_percent", 2.0),
            *(np.linspace(2.3, 2.27, 250) * noise(250, 0.002), {"updates": 1e-4}),
        ),
    ],
)
def test_a_threshold_next_to_its_default_is_the_same_test(
    out_dir, rule, parameter, default, losses, tensors
):
    Run(out_dir, rules=False).train(len(losses), losses.item, **tensors).hook.close()
    for value in (default, 1.001 * default):
        assert smhook.check(out_dir, [{rule: {parameter: value}}]).passed == [rule]


def test_a_logged_training_loss_is_no_validation_loss(out_dir):
    run = Run(out_dir)
    for number, losses in enumerate(falling(200).reshape(-1, 20)):
        run.losses(losses).begin(mode=EVAL)
        run.hook.save_scalar("train_loss", losses.mean())
        run.hook.save_scalar("val_loss", 1 + number / 5)
    assert [finding.tensor for finding in run.finish().findings] == ["scalar/val_loss"]


@pytest.mark.parametrize(("at", "fires"), [(199, False), (198, True)])
def test_the_last_batch_of_an_epoch_may_be_one_example(out_dir, at, fires):
    run = Run(out_dir)
    for number, loss in enumerate(falling(220)):
        if run.probes.due(step := run.begin(4 if number == at else loss)):
            run.probes.batch(step, [run.normal(1, (64, 4))], rows=64, batches=20)
    assert run.found() == [("loss_spike", None, at)] * fires


@pytest.mark.parametrize("says", ["optimized", "with_gradient", None])
def test_weights_that_change_are_updated_whatever_else_is_known(out_dir, says):
    run = Run(out_dir)

    def show(step):
        run.network(step, weights=run.normal(0.25), updates=0)
        lists = {"optimized": WEIGHTS, "with_gradient": WEIGHTS} | ({says: []} if says else {})
        run.probes.parameters(step, trainable=WEIGHTS, frozen=[], **lists)

    assert probed(run, show).found() == []
