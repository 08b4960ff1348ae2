import json
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import smhook
from smhook.profiler import breakdown
from smhook.values import names
from tests.smhook_mx import nets
from tests.smhook_mx.nets import ROWS, batch, watching

UNSAVED_STEP = 12


class Root(nn.HybridBlock):
    """The square root of a sum: NaN forward below zero, and infinite backward at zero."""

    def __init__(self, **options):
        super().__init__(**options)
        self.offset = self.params.get_constant("offset", [9.0])

    def hybrid_forward(self, F, x, offset):
        return F.sqrt(F.broadcast_add(x - F.stop_gradient(x), offset))


def notes(out_dir, kind):
    return [note.data for note in smhook.create_trial(out_dir).notes(kind)]


def last(out_dir, name):
    return smhook.create_trial(out_dir).tensor(name).series().values[-1]


def spoil(fault, net, x, y):
    if fault == "batch":
        x[0, 0] = np.nan
    elif fault == "labels":
        y[0] = np.nan
    elif fault == "weights":
        net[2].weight.data()[0, 0] = np.inf
    elif fault in ("forward", "backward"):
        net[1].offset.data()[:] = -1 if fault == "forward" else 0


def train_with_fault(net, fault, steps=UNSAVED_STEP + 3):
    trainer = nets.sgd(net)
    for number in range(steps):
        x, y = batch(number)
        if number == UNSAVED_STEP:
            spoil(fault, net, x, y)
        with autograd.record():
            loss = gluon.loss.L2Loss()(net(x), y)
            loss = loss / 0 if (number, fault) == (UNSAVED_STEP, "loss") else loss
        loss.backward()
        trainer.step(ROWS)


def fragile_net():
    return nets.sequence(lambda: nn.Dense(3), Root, lambda: nn.Dense(1))


@pytest.mark.parametrize("is_hybridized", [False, True])
@pytest.mark.parametrize(
    ("fault", "origin", "tensor", "layer"),
    [
        ("batch", "batch", "net_input_0", None),
        ("labels", "batch", None, None),
        ("weights", "weights", "net_dense1_weight", "2"),
        ("forward", "forward", "net_root0_output_0", "1"),
        ("loss", "loss", "loss", None),
        ("backward", "backward", "gradient/net_dense0_weight", "0"),
    ],
)
def test_the_first_nan_is_placed(out_dir, is_hybridized, fault, origin, tensor, layer):
    net = fragile_net()
    net.hybridize(is_hybridized)
    with watching(out_dir, net):
        train_with_fault(net, fault)
    (note,) = smhook.create_trial(out_dir).notes(names.NON_FINITE)
    assert note.global_step == UNSAVED_STEP
    assert [note.data[key] for key in ("origin", "tensor", "layer")] == [origin, tensor, layer]


def test_with_incidents_off_nothing_is_replayed(out_dir):
    net = fragile_net()
    with watching(out_dir, net, incidents="off"):
        train_with_fault(net, "forward")
    assert notes(out_dir, names.NON_FINITE)[0]["tensor"] == "net_output_0"


def test_a_rule_stops_training_at_the_next_step(out_dir):
    net = fragile_net()
    with (
        pytest.raises(smhook.StopTraining),
        watching(out_dir, net, on_finding="stop", rules=["exploding_tensor"]),
    ):
        train_with_fault(net, "forward", steps=100)
    trial = smhook.create_trial(out_dir)
    assert (trial.status, trial.steps()[-1]) == ("stopped", UNSAVED_STEP)
    finding = smhook.check(trial).findings[0]
    assert (finding.rule, finding.step, finding.layer) == ("exploding_tensor", UNSAVED_STEP, "1")


def test_dead_and_saturated_units_are_measured_in_hidden_layers_only(out_dir):
    net = nets.sequence(
        lambda: nn.Conv2D(4, 1, activation="relu", in_channels=1),
        lambda: nn.Dense(2, in_units=4 * 9),
        lambda: nn.Activation("tanh"),
        lambda: nn.Dense(3, activation="sigmoid"),
    )
    net[0].bias.set_data(mx.nd.array([-99, -99, -99, 5]))
    net[1].bias.set_data(mx.nd.array([999, 999]))
    with watching(out_dir, net):
        trainer = nets.sgd(net, rate=0.0)
        for number in range(5):
            nets.backward(net, *batch(number, (1, 3, 3), rows=32))
            trainer.step(32)
    probes = smhook.create_trial(out_dir).infos("probe")
    found = {x.layer: last(out_dir, x.name) for x in probes if x.source}
    assert found == {"0": 0.75, "2": 1.0}


@pytest.mark.parametrize("is_zeroed", [True, False])
def test_gradients_that_survive_an_update_are_seen(out_dir, is_zeroed):
    net = nets.mlp()
    net.collect_params().setattr("grad_req", "add")
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        for _ in range(3):
            nets.train(net, 1, trainer)
            if is_zeroed:
                net.collect_params().zero_grad()
    assert last(out_dir, names.STALE_GRADIENTS) == (not is_zeroed)


def test_parameters_that_are_frozen_or_left_out_are_listed(out_dir):
    net = nets.mlp()
    net[1].bias.grad_req = "null"
    with watching(out_dir, net):
        nets.train(net, 2, nets.sgd(net[1]))
    (state,) = notes(out_dir, names.PARAMETERS)
    assert state == {
        "frozen": ["net_dense1_bias"],
        "outside_optimizer": ["net_dense0_weight", "net_dense0_bias"],
        "without_gradient": [],
    }


@pytest.mark.parametrize("train_mode", [True, False])
def test_training_in_predict_mode_is_seen(out_dir, train_mode):
    net = nets.conv_net()
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        with autograd.record(train_mode=train_mode):
            output = net(batch(0, (1, 4, 4))[0])
        output.backward(train_mode=train_mode)
        trainer.step(ROWS)
    wrong = [] if train_mode else [["1", "BatchNorm"], ["2", "Dropout"]]
    assert notes(out_dir, names.LAYER_MODES) == [{"layers": 2, "wrong": wrong}]


@pytest.mark.parametrize(
    ("head", "loss", "function"),
    [
        (nn.Flatten, gluon.loss.SoftmaxCELoss, None),
        (lambda: nn.HybridLambda("softmax"), gluon.loss.SoftmaxCELoss, "softmax"),
        (lambda: nn.Dense(1), gluon.loss.SigmoidBCELoss, None),
        (lambda: nn.Dense(1, activation="sigmoid"), gluon.loss.SigmoidBCELoss, "sigmoid"),
    ],
)
def test_a_loss_for_logits_that_gets_probabilities_is_seen(out_dir, head, loss, function):
    net = nets.sequence(lambda: nn.Dense(3), head)
    with watching(out_dir, net):
        nets.train(net, 2, loss_block=loss())
    (note,) = notes(out_dir, names.SQUASHED_LOGITS)
    assert (note["function"], note["layer"]) == (function, function and "1")


def test_the_same_batch_has_the_same_fingerprint_and_classes_are_counted(out_dir):
    net = nets.mlp()
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        for number in (0, 1, 0):
            nets.backward(net, *batch(number))
            trainer.step(ROWS)
    first, second, third = smhook.create_trial(out_dir).tensor(names.FINGERPRINT).series().values
    assert first == third != second
    by_label = np.sum(notes(out_dir, names.CLASSES)[0]["counts"], axis=1)
    assert by_label.tolist() == np.bincount(batch(0)[1].asnumpy().astype(int), minlength=3).tolist()


@pytest.mark.parametrize(("examples", "fires"), [(ROWS, False), (10 * ROWS, True)])
def test_a_loader_that_is_restarted_on_every_step(out_dir, examples, fires):
    net = nets.mlp()
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(*batch(0, rows=examples)), ROWS)
    with watching(out_dir, net):
        trainer = nets.sgd(net)
        for _ in range(12):
            nets.backward(net, *next(iter(loader)))
            trainer.step(ROWS)
    found = smhook.check(out_dir, "repeated_batch").findings
    assert [finding.severity for finding in found] == ["warning"] * fires


@pytest.mark.parametrize("turns", ["critic, maker", "maker, critic", "both"])
def test_only_losses_of_their_own_make_two_networks_rivals(out_dir, turns):
    maker, critic = nets.sequence(lambda: nn.Dense(4), prefix="maker_"), nets.mlp("critic_")
    trainers = {"maker": nets.sgd(maker), "critic": nets.sgd(critic)}
    with watching(out_dir, maker) as hook:
        hook.register_block(critic)
        for number in range(12):
            for turn in turns.split(", "):
                with autograd.record():
                    fake = maker(batch(number)[0])
                    loss = critic(fake.detach() if turn == "critic" else fake).square()
                loss.backward()
                for name in trainers if turn == "both" else [turn]:
                    trainers[name].step(100 * ROWS)
    (skipped,) = smhook.check(out_dir, "loss_not_decreasing").skipped
    assert ("GAN" in skipped.reason) == (turns != "both")


def test_the_profiler_gives_each_delay_to_its_phase(out_dir):
    class Slow(autograd.Function):
        def forward(self, x):
            time.sleep(0.03)
            return x + 0

        def backward(self, gradient):
            time.sleep(0.04)
            return gradient

    def load(x, y):
        time.sleep(0.02 / ROWS)
        return x, y

    net = nets.mlp()
    model = nn.Sequential()
    model.add(net, nn.Lambda(lambda x: Slow()(x)))
    data = gluon.data.ArrayDataset(*batch(0, rows=5 * ROWS)).transform(load)
    with watching(out_dir, model, profile=True):
        trainer = nets.sgd(model)
        for x, y in gluon.data.DataLoader(data, ROWS):
            nets.backward(model, x, y)
            trainer.step(ROWS)
    phases = breakdown(smhook.create_trial(out_dir)).phases
    for phase, least in {"data_wait": 20, "forward": 30, "backward": 40, "optimizer": 0}.items():
        assert phases[phase].median_ms > least


def test_a_detailed_window_stores_mxnets_own_trace(out_dir):
    net = nets.mlp()
    with watching(out_dir, net, profile={"detailed": {"start_step": 1, "num_steps": 1}}):
        nets.train(net, 3)
    (trace,) = Path(out_dir).rglob("*operators.trace.json")
    assert "FullyConnected" in {
        event.get("name") for event in json.loads(trace.read_text())["traceEvents"]
    }


def test_histograms_layers_and_the_labels_checksum(out_dir):
    net = nets.sequence(lambda: nn.Dense(300, activation="relu"), lambda: nn.Dense(3))
    with watching(out_dir, net):
        nets.train(net, 3)
    trial = smhook.create_trial(out_dir)
    for name in (net[0].weight.name, f"gradient/{net[0].weight.name}"):
        assert 100 < trial.tensor(name).histograms()[0].counts.sum() <= 512
    assert trial.layers().update_ratio > 0
    assert len(set(trial.tensor(names.LABELS).series().values)) == 3
