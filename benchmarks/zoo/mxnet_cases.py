"""The zoo's MXNet trainings."""

import itertools
from functools import partial

import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn

import smhook_mx
from benchmarks.zoo import data as datasets
from benchmarks.zoo.case import fault, healthy


def mlp(depth=2, activation="relu", last=(), **second):
    layers = []
    for n in range(depth):
        layers += [nn.Dense(48, **(second if n == 1 else {})), nn.Activation(activation)]
    return [*layers, nn.Dense(10), *(make() for make in last)]


def conv():
    return [nn.Conv2D(8, 3, activation="relu"), nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(10)]


def train(
    out_dir, seed, model=mlp, change=None, rate=None, hybrid=False, grad_req=None, left_out=0
):
    mx.random.seed(seed)
    data = datasets.load("digits", seed)
    data = change(data) if change else data
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(*model())
    net.initialize(mx.init.Xavier())
    if hybrid:
        net.hybridize()
    if grad_req:
        net.collect_params().setattr("grad_req", grad_req)
    name, usual_rate = (("adam", 2e-3), ("nag", 0.2))[seed % 2]
    parameters = list(net.collect_params().values())[left_out:]
    trainer = gluon.Trainer(parameters, name, {"learning_rate": rate or usual_rate})
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    with smhook_mx.Hook(out_dir) as hook:
        hook.register_block(net)
        for rows in itertools.islice(datasets.batches(len(data.x), 32, seed), 150):
            with autograd.record():
                loss = cross_entropy(net(mx.nd.array(data.x[rows])), mx.nd.array(data.y[rows]))
            loss.backward()
            trainer.step(len(rows))


def with_a_nan(data):
    data.x[len(data.x) // 2, 5] = float("nan")
    return data


ok, bad = partial(healthy, train=train), partial(fault, train=train)

CASES = [
    ok("mlp"),
    ok("conv", model=conv, change=datasets.as_images),
    ok("hybridized", model=partial(mlp, 3, "tanh"), hybrid=True),
    bad("nan_in_batch", "exploding_tensor", model=partial(mlp, 2, "tanh"), change=with_a_nan),
    bad(
        "negative_bias", "dead_relu in 3", model=partial(mlp, bias_initializer=mx.init.Constant(-5))
    ),
    bad("deep_sigmoid", "vanishing_gradient in 0", model=partial(mlp, 10, "sigmoid")),
    bad("no_zero_grad", "missing_zero_grad", grad_req="add"),
    bad("not_in_trainer", "parameter_not_updated in 0", left_out=2),
    bad(
        "pixels_to_255",
        "check_input_images",
        model=conv,
        change=partial(datasets.as_images, scale=255),
    ),
]
