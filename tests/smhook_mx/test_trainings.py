"""Which of a Gluon script's starts and networks are trainings of their own."""

import mxnet
import pytest
from mxnet import autograd, gluon, nd

import smhook
import smhook_mx


def made():
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Dense(8, "tanh", in_units=4), gluon.nn.Dense(1, in_units=8))
    net.initialize(mxnet.init.Xavier())
    return net, gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.05})


def train(net, trainer, steps, columns=4):
    for _ in range(steps):
        x = nd.random.normal(shape=(16, columns))
        with autograd.record():
            loss = (net(x) - x[:, :1]).square().mean()
        loss.backward()
        trainer.step(1)


def steps_of(out_dir):
    trainings = smhook.create_trial(out_dir).trainings()
    return [len(smhook.create_trial(out_dir, training=x.number).steps()) for x in trainings]


def test_folds_are_trainings_and_saved_weights_continue_theirs(out_dir, tmp_path):
    with smhook_mx.Hook(out_dir, strict=True) as hook:
        for _ in range(2):
            net, trainer = made()
            hook.register_block(net)
            train(net, trainer, 25)
    net.save_parameters(str(tmp_path / "net.params"))
    net, trainer = made()
    net.load_parameters(str(tmp_path / "net.params"))
    with smhook_mx.Hook(out_dir, strict=True) as hook:
        hook.register_block(net)
        train(net, trainer, 5)
    assert steps_of(out_dir) == [25, 30]


def test_a_network_that_joins_the_loop_is_part_of_its_training(out_dir):
    first, late = made(), made()
    with smhook_mx.Hook(out_dir, strict=True) as hook:
        hook.register_block(first[0])
        train(*first, 5)
        hook.register_block(late[0], name="late")
        for _ in range(4):
            train(*late, 1)
            train(*first, 1)
    assert len(steps_of(out_dir)) == 1
    assert smhook.create_trial(out_dir).tensor_names(regex="^late")


def test_a_failure_names_its_layer(out_dir):
    net, trainer = made()
    with pytest.raises(mxnet.MXNetError), smhook_mx.Hook(out_dir) as hook:
        hook.register_block(net)
        train(net, trainer, 3)
        train(net, trainer, 1, columns=5)
    finding = smhook.check(out_dir).findings[0]
    assert (finding.rule, finding.layer, finding.step) == ("job_failed", "0", 3)
