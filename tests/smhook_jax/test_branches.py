"""Updates inside `lax.cond` and `lax.while_loop`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import smhook
from smhook_jax import reading
from tests.smhook_jax.support import (
    FIRST,
    TRAIN,
    Net,
    X,
    Y,
    as_bytes,
    assert_first_step,
    batch_of,
    by_hand,
    cross_entropy,
    notices,
    step_of,
    strict,
    train,
    values,
)

BATCHES = X.reshape(64, 16, 8), Y.reshape(64, 16)


def gradient_of(params, batch):
    return jax.grad(lambda x: cross_entropy(Net().apply({"params": x}, batch[0]), batch[1]))(params)


def spoilt_at_12(number):
    x, y = batch_of(number)
    return x * np.float32(np.nan if number == 12 else 1), y


def test_a_step_that_apply_if_finite_skips_is_a_step(out_dir):
    def run(tx):
        return train(Net(), optax.apply_if_finite(tx, 3), 15, params=FIRST, batch_of=spoilt_at_12)

    plain, losses = run(optax.sgd(0.1))
    with strict(out_dir) as hook:
        state, _ = run(hook.wrap(optax.sgd(0.1)))
    trial = smhook.create_trial(out_dir)
    assert as_bytes(state) == as_bytes(plain)
    assert_first_step(trial)
    np.testing.assert_array_equal(values(trial, "loss"), losses)
    assert values(trial, "update_skipped") == [number == 12 for number in range(15)]
    assert trial.tensor("gradient_norm").steps(TRAIN) == [*range(12), 13, 14]
    assert [(x.global_step, x.data["origin"]) for x in trial.notes("non_finite")] == [(12, "batch")]
    assert notices(trial) == []


@pytest.mark.parametrize("is_scanned", [False, True])
def test_batches_that_are_accumulated_by_hand_are_one_step(out_dir, is_scanned):
    with strict(out_dir, include_collections=["updates"]) as hook:
        tx = hook.wrap(optax.sgd(0.1))

        def step(state, batch):
            params, held, count = state
            held = jax.tree.map(lambda x, new: x + new / 2, held, gradient_of(params, batch))

            def apply():
                hook.save_scalar("count", count)
                updates, _ = tx.update(held, tx.init(params), params)
                return optax.apply_updates(params, updates), jax.tree.map(jnp.zeros_like, held)

            return (*lax.cond(count % 2 == 0, lambda: (params, held), apply), count + 1), None

        state = FIRST, jax.tree.map(np.zeros_like, FIRST), np.int32(0)
        if is_scanned:
            jax.jit(lambda x, batches: lax.scan(step, x, batches))(state, BATCHES)
        for number in range(0 if is_scanned else 64):
            state, _ = jax.jit(step)(state, batch_of(number))
    trial = smhook.create_trial(out_dir)
    losses, _, slopes = zip(*(by_hand(FIRST, *batch_of(number)) for number in (0, 1)), strict=True)
    assert values(trial, "scalar/count") == list(range(1, 64, 2))
    assert values(trial, "loss")[0] == pytest.approx(sum(losses), rel=1e-5)
    assert trial.tensor("update/fc/kernel").value(0) == pytest.approx(-0.05 * sum(slopes), abs=1e-7)
    health = trial.with_health()
    assert len(values(health, "gradient_norm")) == 32
    assert {*range(10), 25} <= set(health.tensor("gradient/fc/kernel").steps(TRAIN))
    assert notices(trial) == smhook.check(trial).findings == []


def test_each_iteration_of_a_while_loop_is_a_step(out_dir, monkeypatch):
    monkeypatch.setitem(reading._ROOM, False, 20)
    _, losses = train(Net(), optax.sgd(0.1), 55, params=FIRST)
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))
        one, (xs, ys) = step_of(Net(), tx), map(jnp.asarray, BATCHES)

        @jax.jit
        def several(state, first, last):
            return lax.fori_loop(first, last, lambda at, x: one(x, (xs[at], ys[at]))[0], state)

        state = FIRST, tx.init(FIRST)
        for first, last in ((0, 3), (3, 3), (3, 23), (23, 30), (30, 55)):
            state = several(state, first, last)
    trial = smhook.create_trial(out_dir)
    assert_first_step(trial)
    assert values(trial, "loss") == pytest.approx([*losses[:49], losses[54]], rel=1e-5)
    assert trial.tensor("fc_output_0").steps(TRAIN) == [*range(10), 25]
    assert notices(trial)[0].startswith("Of the 25 iterations of a lax.while_loop")


def test_devices_may_take_different_branches(out_dir):
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))

        def step(x, y):
            slopes, guarded = gradient_of(FIRST, (x, y)), optax.apply_if_finite(tx, 3)
            return guarded.update(slopes, guarded.init(FIRST), FIRST)[0]

        x, y = (np.stack(each) for each in zip(batch_of(0), spoilt_at_12(12), strict=True))
        jax.block_until_ready(jax.pmap(step)(x, y))
    found = smhook.create_trial(out_dir).tensor("gradient/fc/kernel").reduction_value(0, "l2")
    assert found == pytest.approx(np.linalg.norm(by_hand(FIRST, *batch_of(0))[2]), rel=1e-4)


def test_the_passes_of_a_line_search_add_nothing_to_the_loss(out_dir):
    def loss_of(params):
        return ((params["w"] - 3) ** 2).sum()

    with strict(out_dir) as hook:
        tx, params = hook.wrap(optax.lbfgs()), {"w": np.zeros(2, np.float32)}

        @jax.jit
        def step(params, state):
            loss, slope = jax.value_and_grad(loss_of)(params)
            return tx.update(slope, state, params, value=loss, grad=slope, value_fn=loss_of)

        step(params, tx.init(params))
    assert values(smhook.create_trial(out_dir), "loss") == [18]


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x):
        fc = nn.Dense(8, name="fc")
        x = nn.cond(x.sum() > 0, lambda fc, x: fc(x), lambda fc, x: -fc(x), fc, x)
        return nn.Dense(4, name="out")(x)


def test_layers_in_a_condition_are_reported(out_dir):
    with strict(out_dir) as hook:
        train(Dropping(), hook.wrap(optax.sgd(0.1)), 1, params=FIRST)
    trial = smhook.create_trial(out_dir)
    assert trial.tensor_names(regex="^(fc|out)_") == ["out_output_0"]
    assert notices(trial) == ["Layers inside a lax.cond or a lax.while_loop are not recorded."]
