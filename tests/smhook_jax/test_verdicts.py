"""Planted faults and their healthy twins, in Linen, NNX and Equinox, with default settings."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import smhook
from tests.smhook_jax.support import X, batch_of, cross_entropy, notices, strict, train

STEPS = 130


class Deep(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, x):
        bias = nn.initializers.constant(-9.0 if self.fault == "dead" else 0.0)
        x = nn.relu(nn.Dense(32, bias_init=bias, name="first")(x))
        x = nn.tanh(nn.Dense(32, name="second")(x * (100 if self.fault == "loud" else 1)))
        if self.fault == "forgotten":
            nn.Dense(4, name="aside")(x)
        return nn.Dense(4, name="head")(x)


def leading(out_dir):
    return [(x.rule, x.layer, x.step) for x in smhook.check(out_dir).findings[:1]]


def run(out_dir, model, tx, steps=STEPS, **more):
    with strict(out_dir) as hook:
        train(model, hook.wrap(tx), steps, **more)
    return leading(out_dir)


def test_the_healthy_twin_is_silent_and_was_judged(out_dir):
    assert run(out_dir, Deep(), optax.sgd(0.1), 320) == []
    judged = {"dead_relu", "saturated_activation", "exploding_tensor", "vanishing_gradient"}
    judged |= {"parameter_not_updated", "weight_update_ratio", "poor_weight_initialization"}
    assert judged <= set(smhook.check(out_dir).passed)
    assert notices(smhook.create_trial(out_dir)) == []


@pytest.mark.parametrize(
    ("fault", "rule", "layer"),
    [
        ("dead", "dead_relu", "first"),
        ("loud", "saturated_activation", "second"),
        ("forgotten", "parameter_not_updated", "aside"),
    ],
)
def test_a_fault_in_the_model_is_named(out_dir, fault, rule, layer):
    assert run(out_dir, Deep(fault), optax.sgd(0.1)) == [(rule, layer, 0)]


def test_a_rate_that_is_far_too_low_is_named(out_dir):
    assert run(out_dir, Deep(), optax.sgd(1e-8))[0][0] == "weight_update_ratio"


def test_a_nan_in_one_example_is_traced_to_the_batch_between_looks(out_dir):
    def spoilt(number):
        x, y = batch_of(number)
        return np.where((number == 37) & (x == x[3, 2]), np.float32(np.nan), x), y

    assert run(out_dir, Deep(), optax.sgd(0.1), 40, batch_of=spoilt)[0][::2] == (
        "exploding_tensor",
        37,
    )
    assert "in the batch" in smhook.check(out_dir).findings[0].message


def test_a_part_that_is_frozen_on_purpose_is_no_fault(out_dir):
    parts = {"first": "frozen", "second": "trained", "head": "trained"}
    tx = optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.sgd(0.1)}, parts)
    assert run(out_dir, Deep(), tx) == []


class Log(nnx.Module):
    def __call__(self, x, floor):
        return jnp.log(jnp.abs(x) + floor)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.fc, self.log = nnx.Linear(8, 8, rngs=rngs), Log()

    def __call__(self, x, floor):
        return x + 0.1 * self.log(self.fc(x), floor)


class Tower(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([Block(rngs), Block(rngs)])

    def __call__(self, x, floor):
        x = self.blocks[0](x, 1.0)
        return self.blocks[1](x, floor)[:, :4]


def test_a_nan_is_placed_in_an_nnx_layer_between_looks(out_dir):
    @nnx.jit
    def step(model, optimizer, x, y, floor):
        gradients = nnx.grad(lambda model: cross_entropy(model(x, floor), y))(model)
        optimizer.update(model, gradients)

    model = Tower(nnx.Rngs(0))
    kernel = np.array(model.blocks[0].fc.kernel[...])
    with strict(out_dir) as hook:
        optimizer = nnx.Optimizer(model, hook.wrap(optax.sgd(0.1)), wrt=nnx.Param)
        for number in range(20):
            step(model, optimizer, *batch_of(number), np.float32(-1 if number == 17 else 1))
    assert leading(out_dir) == [("exploding_tensor", "blocks.1.log", 17)]
    trial = smhook.create_trial(out_dir)
    found = trial.tensor("blocks/0/fc_output_0").reduction_value(0, "l2")
    assert found == pytest.approx(np.linalg.norm(X[:16] @ kernel), rel=1e-5)
    info = trial.tensor("gradient/blocks/0/fc/kernel").info
    assert (info.layer, info.layer_type) == ("blocks.0.fc", "Linear")


def test_an_equinox_model_that_starts_too_large_is_named(out_dir):
    model = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0))
    model = eqx.tree_at(lambda x: x.layers[0].weight, model, replace_fn=lambda x: 100 * x)
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(1e-3))

        @eqx.filter_jit
        def step(model, state, x, y):
            gradients = eqx.filter_grad(lambda m: cross_entropy(jax.vmap(m)(x), y))(model)
            updates, state = tx.update(gradients, state, model)
            return eqx.apply_updates(model, updates), state

        state = tx.init(eqx.filter(model, eqx.is_array))
        for number in range(12):
            model, state = step(model, state, *batch_of(number))
    assert leading(out_dir) == [("poor_weight_initialization", "layers.0", 0)]
