"""Planted faults and their healthy twins, in Linen, NNX and Equinox, with default settings."""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import smhook
from tests.smhook_jax.support import X, batch_of, cross_entropy, notices, strict, train, values

STEPS = 130


#: Each test is run with its fault, and as a twin that differs only in that.
with_twin = pytest.mark.parametrize("is_faulty", [True, False], ids=["fault", "twin"])


class Deep(nn.Module):
    bias: float = 0.0
    gain: float = 1.0
    #: Whether it adds a further layer's result, if it has that layer.
    uses_aside: bool | None = None
    last: Callable = lambda scores: scores

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(32, bias_init=nn.initializers.constant(self.bias), name="first")(x))
        x = nn.tanh(nn.Dense(32, name="second")(x * self.gain))
        aside = 0 if self.uses_aside is None else nn.Dense(4, name="aside")(x)
        scores = nn.Dense(4, name="head")(x)
        return self.last(scores + aside if self.uses_aside else scores)


def leading(out_dir):
    return [(x.rule, x.layer, x.step) for x in smhook.check(out_dir).findings[:1]]


def run(out_dir, model, tx, steps=STEPS, **more):
    with strict(out_dir) as hook:
        train(model, hook.wrap(tx), steps, **more)
    return leading(out_dir)


def test_the_healthy_twin_is_silent_and_was_judged(out_dir):
    assert run(out_dir, Deep(), optax.sgd(0.1), 1420) == []  # confusion needs 100 late examples
    judged = {"dead_relu", "saturated_activation", "exploding_tensor", "vanishing_gradient"}
    judged |= {"parameter_not_updated", "weight_update_ratio", "poor_weight_initialization"}
    judged |= {"repeated_batch", "double_softmax", "class_imbalance", "confusion"}
    assert judged <= set(smhook.check(out_dir).passed)
    assert notices(smhook.create_trial(out_dir)) == []


@with_twin
@pytest.mark.parametrize(
    ("rule", "layer", "faulty", "twin"),
    [
        ("dead_relu", "first", Deep(bias=-9.0), Deep(bias=-0.5)),
        ("saturated_activation", "second", Deep(gain=100), Deep(gain=2)),
        ("parameter_not_updated", "aside", Deep(uses_aside=False), Deep(uses_aside=True)),
        ("double_softmax", None, Deep(last=nn.softmax), Deep(last=nn.log_softmax)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_the_model_is_named(out_dir, rule, layer, faulty, twin, is_faulty):
    found = run(out_dir, faulty if is_faulty else twin, optax.sgd(0.1))
    assert found == [(rule, layer, 0)] * is_faulty


@with_twin
def test_a_rate_that_stays_far_too_low_is_named(out_dir, is_faulty):
    rate = 1e-8 if is_faulty else optax.linear_schedule(1e-8, 0.1, 60)
    found = run(out_dir, Deep(), optax.sgd(rate))
    assert [rule for rule, _, _ in found] == ["weight_update_ratio"] * is_faulty


@with_twin
def test_a_nan_in_one_example_is_traced_to_the_batch_between_looks(out_dir, is_faulty):
    def spoilt(number):
        x, y = batch_of(number)
        odd = np.float32(np.nan if is_faulty else 6)
        return np.where((number == 37) & (x == x[3, 2]), odd, x), y

    found = run(out_dir, Deep(), optax.sgd(0.1), 40, batch_of=spoilt)
    assert found == [("exploding_tensor", "", 37)] * is_faulty
    assert all("in the batch" in each.message for each in smhook.check(out_dir).findings)


@with_twin
def test_a_loader_that_gets_stuck_is_named(out_dir, is_faulty):
    def batches(number):
        return batch_of(min(number, 7) if is_faulty else number % 8)

    found = run(out_dir, Deep(), optax.sgd(0.1), batch_of=batches)
    assert found == [("repeated_batch", None, 7)] * is_faulty


@with_twin
def test_a_rare_class_is_named_unless_the_loss_weights_it(out_dir, is_faulty):
    x = np.random.default_rng(1).normal(size=(STEPS, 128, 8)).astype(np.float32)
    y = (x[..., 0] > 2.2).astype(np.int32)

    def loss_of(params, x, y):
        losses = optax.sigmoid_binary_cross_entropy(x @ params["w"] + params["b"], y)
        return (losses if is_faulty else losses * (1 + 20 * y)).mean()

    with strict(out_dir) as hook:
        tx, params = hook.wrap(optax.sgd(0.1)), {"w": x[0, 0] / 3, "b": np.float32(0)}

        @jax.jit
        def step(params, x, y):
            updates, _ = tx.update(jax.grad(loss_of)(params, x, y), tx.init(params), params)
            return optax.apply_updates(params, updates)

        for batch in zip(x, y, strict=True):
            params = step(params, *batch)
    assert [rule for rule, _, _ in leading(out_dir)] == ["class_imbalance"] * is_faulty


class Critic(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(x)


def test_the_losses_of_a_gan_need_not_fall(out_dir):
    maker, critic = nn.Dense(8), Critic()
    losses = [
        lambda own, other, x: nn.softplus(-critic.apply(other, maker.apply(own, x[::-1]))),
        lambda own, other, x: (
            nn.softplus(critic.apply(own, maker.apply(other, x[::-1])))
            + nn.softplus(-critic.apply(own, x))
        ),
    ]
    with strict(out_dir) as hook:
        txs = [hook.wrap(optax.apply_if_finite(optax.sgd(0.01), 1)), hook.wrap(optax.sgd(0.01))]
        txs[1] = optax.apply_if_finite(txs[1], 1)

        @jax.jit
        def step(both, x):
            squares = 0
            for at, (tx, loss) in enumerate(zip(txs, losses, strict=True)):
                slopes = jax.grad(lambda *x, loss=loss: loss(*x).mean())(both[at], both[1 - at], x)
                both[at] = optax.apply_updates(both[at], tx.update(slopes, tx.init(both[at]))[0])
                squares += optax.tree.norm(slopes, squared=True)
            return both, squares**0.5

        both, norms = [each.init(jax.random.key(0), X[:1]) for each in (maker, critic)], []
        for number in range(30):
            both, norm = step(both, batch_of(number)[0])
            norms.append(float(norm))
    verdict = smhook.check(out_dir)
    assert values(smhook.create_trial(out_dir), "gradient_norm") == pytest.approx(norms, rel=1e-5)
    assert verdict.findings == []
    assert "GAN" in next(x.reason for x in verdict.skipped if x.rule == "loss_not_decreasing")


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


@with_twin
def test_a_nan_is_placed_in_an_nnx_layer_between_looks(out_dir, is_faulty):
    @nnx.jit
    def step(model, optimizer, x, y, floor):
        gradients = nnx.grad(lambda model: cross_entropy(model(x, floor), y))(model)
        optimizer.update(model, gradients)

    model = Tower(nnx.Rngs(0))
    kernel = np.array(model.blocks[0].fc.kernel[...])
    with strict(out_dir) as hook:
        optimizer = nnx.Optimizer(model, hook.wrap(optax.sgd(0.1)), wrt=nnx.Param)
        for number in range(20):
            floor = (-1 if is_faulty else 0.5) if number == 17 else 1
            step(model, optimizer, *batch_of(number), np.float32(floor))
    assert leading(out_dir) == [("exploding_tensor", "blocks.1.log", 17)] * is_faulty
    trial = smhook.create_trial(out_dir)
    found = trial.tensor("blocks/0/fc_output_0").reduction_value(0, "l2")
    assert found == pytest.approx(np.linalg.norm(X[:16] @ kernel), rel=1e-5)
    info = trial.tensor("gradient/blocks/0/fc/kernel").info
    assert (info.layer, info.layer_type) == ("blocks.0.fc", "Linear")


@with_twin
def test_an_equinox_model_that_starts_too_large_is_named(out_dir, is_faulty):
    gain = 100 if is_faulty else 2
    model = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0))
    model = eqx.tree_at(lambda x: x.layers[0].weight, model, replace_fn=lambda x: gain * x)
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
    assert leading(out_dir) == [("poor_weight_initialization", "layers.0", 0)] * is_faulty
