"""Tiny Gluon models, and the loop that trains them."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import smhook_mx

TRAIN, EVAL = smhook_mx.modes.TRAIN, smhook_mx.modes.EVAL
ROWS = 8


def sequence(*makers, prefix="net_"):
    """A seeded network. Layers are made in its scope, so that their names are always the same."""
    mx.random.seed(0)
    np.random.seed(0)
    net = nn.HybridSequential(prefix=prefix)
    with net.name_scope():
        net.add(*(make() for make in makers))
    net.initialize(mx.init.Xavier())
    return net


def mlp(prefix="net_"):
    return sequence(lambda: nn.Dense(5, activation="relu"), lambda: nn.Dense(3), prefix=prefix)


def conv_net():
    return sequence(
        lambda: nn.Conv2D(4, 2, activation="relu"),
        nn.BatchNorm,
        lambda: nn.Dropout(0.3),
        lambda: nn.Dense(3),
    )


def batch(number, shape=(4,), rows=ROWS):
    random = np.random.RandomState(number)
    return mx.nd.array(random.normal(size=(rows, *shape))), mx.nd.array(
        random.randint(3, size=rows)
    )


def cross_entropy():
    return gluon.loss.SoftmaxCrossEntropyLoss(prefix="ce_")


def sgd(net, rate=0.1, **options):
    return gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": rate}, **options)


def backward(net, x, y, loss_block=None):
    with autograd.record():
        loss = (loss_block or cross_entropy())(net(x), y)
    loss.backward()
    return loss.asnumpy()


def train(net, steps, trainer=None, shape=(4,), loss_block=None):
    """Each step's loss vector."""
    trainer, losses = trainer or sgd(net), []
    for number in range(steps):
        losses.append(backward(net, *batch(number, shape), loss_block))
        trainer.step(ROWS)
    return losses


def weights(net):
    return {name: x.list_data()[0].asnumpy() for name, x in net.collect_params().items()}


def gradients(net):
    parameters = [x for x in net.collect_params().values() if x.grad_req != "null"]
    return {f"gradient/{x.name}": sum(g.asnumpy() for g in x.list_grad()) for x in parameters}


def norm(arrays):
    return np.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in arrays.values()))


def watching(out_dir, *blocks, **arguments):
    """A strict hook on these blocks."""
    hook = smhook_mx.Hook(out_dir, **{"strict": True} | arguments)
    for block in blocks:
        hook.register_block(block)
    return hook


def watching_all(out_dir, *blocks, every=1, **arguments):
    schedule = smhook_mx.SaveConfig(save_interval=every)
    selection = {"include_collections": ["all", "health", "updates"], "save_config": schedule}
    return watching(out_dir, *blocks, **selection | arguments)


def assert_stored(trial, step, expected, mode=TRAIN, **tolerances):
    assert expected
    for name, value in expected.items():
        found = trial.tensor(name).value(step, mode)
        assert found.shape == np.shape(value), name
        np.testing.assert_allclose(found, value, **{"rtol": 0} | tolerances, err_msg=name)
