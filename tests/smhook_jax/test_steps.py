"""The shapes that a JAX training step takes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from jax.sharding import AxisType, NamedSharding

import smhook
from tests.smhook_jax.support import (
    FIRST,
    TRAIN,
    Net,
    as_bytes,
    assert_first_step,
    batch_of,
    by_hand,
    cross_entropy,
    first_weights,
    notices,
    step_of,
    strict,
    train,
    values,
)


def donating(step):
    return jax.jit(step, donate_argnums=0)


def test_a_step_that_donates_its_state_is_recorded_and_compiles_only_at_first(out_dir):
    compiles = []

    def count(event, seconds, fun_name=None, **details):
        compiles.extend([fun_name] * event.endswith("backend_compile_duration"))

    plain, losses = train(Net(), optax.sgd(0.1), 120, donating, jax.device_put(FIRST))
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))
        step, state = donating(step_of(Net(), tx)), (jax.device_put(FIRST), tx.init(FIRST))
        for number in range(120):
            if number == 2:
                jax.monitoring.register_event_duration_secs_listener(count)
            state, _ = step(state, batch_of(number))
        jax.monitoring.unregister_event_duration_listener(count)
    trial = smhook.create_trial(out_dir)
    assert compiles == []
    assert as_bytes(state) == as_bytes(plain)
    assert_first_step(trial)
    assert values(trial, "loss") == losses
    assert len(values(trial, "gradient_norm")) == 120
    assert {9, 100, 119} <= set(trial.tensor("fc/kernel").steps(TRAIN))
    assert notices(trial) == []


def test_no_call_waits_for_the_device(out_dir):
    """The step's first input is still being computed when the calls return."""

    @jax.jit
    def slowly(x):
        grown = jax.lax.fori_loop(
            0, 40, lambda _, a: jnp.tanh(a @ a), jnp.full((600, 600), x[0, 0])
        )
        return x + 0 * grown[0, 0]

    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))
        step, state = jax.jit(step_of(Net(), tx)), jax.device_put((FIRST, tx.init(FIRST)))
        x, y = jax.device_put(batch_of(0))
        slowly(x).block_until_ready()
        for _ in range(3):
            state, loss = step(state, (x, y))
            hook.record_loss(loss)
        late = slowly(x)
        for _ in range(2):
            state, loss = step(state, (late, y))
            hook.record_loss(loss)
        assert not late.is_ready()
    assert len(values(smhook.create_trial(out_dir), "loss")) == 5


def test_each_iteration_of_a_scan_is_a_step(out_dir):
    _, losses = train(Net(), optax.sgd(0.1), 28, params=FIRST)
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))
        one = step_of(Net(), tx)

        def saving(state, batch):
            state, loss = one(state, batch)
            hook.save_scalar("twice", 2 * loss)
            return state, None

        several = jax.jit(lambda state, batches: jax.lax.scan(saving, state, batches)[0])
        state = FIRST, tx.init(FIRST)
        for first in range(0, 28, 7):
            batches = zip(*map(batch_of, range(first, first + 7)), strict=True)
            state = several(state, tuple(map(np.stack, batches)))
    trial = smhook.create_trial(out_dir)
    assert_first_step(trial)
    assert values(trial, "loss") == pytest.approx(losses, rel=1e-5)
    assert values(trial, "scalar/twice") == pytest.approx(2 * np.array(losses), rel=1e-5)
    assert trial.tensor("fc_output_0").steps(TRAIN) == [*range(10), 25]


@pytest.mark.parametrize("is_outside", [True, False])
def test_the_batches_of_multi_steps_are_one_step(out_dir, is_outside):
    with strict(out_dir) as hook:
        inner = optax.sgd(0.1)
        tx = optax.MultiSteps(inner if is_outside else hook.wrap(inner), 2)
        _, losses = train(Net(), hook.wrap(tx) if is_outside else tx, 60, params=FIRST)
    trial = smhook.create_trial(out_dir)
    assert values(trial, "loss") == pytest.approx(np.reshape(losses, (30, 2)).sum(axis=1))
    mean = (by_hand(FIRST, *batch_of(0))[2] + by_hand(FIRST, *batch_of(1))[2]) / 2
    gradient = trial.tensor("gradient/fc/kernel")
    assert gradient.reduction_value(0, "l2") == pytest.approx(np.linalg.norm(mean), rel=1e-4)
    assert {*range(10), 25} <= set(gradient.steps(TRAIN))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_statistics_of_sharded_arrays_are_of_the_whole(out_dir, axis_type):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(axis_type,))

    def spread(tree, spec):
        return jax.device_put(tree, NamedSharding(mesh, spec))

    with strict(out_dir) as hook, jax.set_mesh(mesh):
        params = spread(FIRST, jax.P())
        if axis_type is AxisType.Auto:
            params["fc"] = spread(FIRST["fc"], jax.P("data"))

        def twice(step):
            return donating(
                lambda x, batch: (jax.lax.scan(lambda x, _: step(x, batch), x, length=2)[0], 0)
            )

        state, _ = train(
            *(Net(), hook.wrap(optax.sgd(0.1)), 1, twice, params),
            batch_of=lambda number: spread(batch_of(number), jax.P("data")),
        )
    assert len(state[0]["fc"]["kernel"].sharding.device_set) == 8
    assert_first_step(smhook.create_trial(out_dir))


def test_the_devices_of_a_pmap_take_one_step(out_dir):
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))

        def step(params, x, y):
            slopes = jax.grad(lambda p: cross_entropy(Net().apply({"params": p}, x), y))(params)
            updates, _ = tx.update(jax.lax.pmean(slopes, "devices"), tx.init(params), params)
            return optax.apply_updates(params, updates)

        x, y = batch_of(0)
        jax.pmap(step, "devices", in_axes=(None, 0, 0))(FIRST, x.reshape(8, 2, 8), y.reshape(8, 2))
    trial = smhook.create_trial(out_dir)
    assert trial.steps() == [0]
    assert_first_step(trial, with_layers=False)


@pytest.mark.parametrize("compile_gradient", [jax.jit, lambda function: function])
def test_a_loop_need_not_be_one_compiled_function(out_dir, compile_gradient):
    def loss_of(params, x, y):
        return cross_entropy(Net().apply({"params": params}, x), y)

    with strict(out_dir) as hook:
        tx, params = hook.wrap(optax.sgd(0.1)), FIRST
        gradient, state = compile_gradient(jax.grad(loss_of)), tx.init(params)
        for number in range(2):
            updates, state = tx.update(gradient(params, *batch_of(number)), state, params)
            params = optax.apply_updates(params, updates)
    trial = smhook.create_trial(out_dir)
    assert trial.steps() == [0, 1]
    assert_first_step(trial)


def test_values_are_saved_inside_jit_and_outside(out_dir):
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.5, 0, 2)))

        def loss_of(params, x):
            hook.save_tensor("inside", params["w"] * x)
            hook.record_loss(7 * x)
            return (params["w"] * x).sum()

        @jax.jit
        def step(params, state, x):
            jax.grad(lambda x: 100 * x)(x)  # of an input, so no part of the loss
            updates, state = tx.update(jax.grad(loss_of)(params, x), state)
            return optax.apply_updates(params, updates), state

        params = {"w": jnp.ones(3)}
        state = tx.init(params)
        for x in (1.0, 2.0):
            params, state = step(params, state, x)
            hook.save_tensor("outside", params["w"])
        jax.jit(lambda w: hook.record_loss(w.sum()))(params["w"] + 3)
    trial = smhook.create_trial(out_dir)
    assert [x.tolist() for x in trial.tensor("inside").values().values()] == [[1] * 3, [1] * 3]
    assert [x.tolist() for x in trial.tensor("outside").values().values()] == [[0.5] * 3, [0] * 3]
    assert (values(trial, "loss"), values(trial, "loss", smhook.modes.EVAL)) == ([7, 14], [9])
    assert values(trial, "learning_rate") == [0.5, 0.25]
    assert trial.tensor("w").reduction_value(1, "max") == 0.5  # though `update` did not get it


def test_the_optimizers_state_is_as_without_the_hook(out_dir):
    plain = optax.adamw(1e-3)
    with strict(out_dir) as hook:
        states = [jax.eval_shape(tx.init, FIRST) for tx in (plain, hook.wrap(plain))]
        with pytest.raises(smhook.exceptions.ConfigError, match="Optax optimizer"):
            hook.wrap(optax.adamw)
    assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])


def test_a_step_that_is_compiled_ahead_of_time_is_reported(out_dir):
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))
        jax.jit(step_of(Net(), tx)).lower((FIRST, tx.init(FIRST)), batch_of(0))
    assert "ahead of time" in notices(smhook.create_trial(out_dir))[0]


def test_a_checkpoint_is_known_again(out_dir):
    params = FIRST
    for _ in range(2):
        with strict(out_dir) as hook:
            (params, _), _ = train(Net(), hook.wrap(optax.sgd(0.1)), 20, params=params)
    assert smhook.create_trial(out_dir).steps(TRAIN) == list(range(40))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(8, name="fc")(x)), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return blocks(name="blocks")(x, None)[0][:, :4]


def test_a_scan_over_recomputed_layers_shows_each_layer_once(out_dir):
    params = first_weights(Stack())
    with strict(out_dir) as hook:
        train(Stack(), hook.wrap(optax.sgd(0.1)), 1, params=params)
    trial, (x, _) = smhook.create_trial(out_dir), batch_of(0)
    assert trial.tensor_names(regex="^blocks/fc_") == [f"blocks/fc_output_{n}" for n in range(3)]
    for number, kernel in enumerate(np.asarray(params["blocks"]["fc"]["kernel"])):
        found = trial.tensor(f"blocks/fc_output_{number}").reduction_value(0, "l2")
        assert found == pytest.approx(np.linalg.norm(x @ kernel), rel=1e-4)
        x = x + np.tanh(x @ kernel)


def test_each_trial_of_a_sweep_is_a_training(out_dir):
    with strict(out_dir) as hook:
        for _ in range(2):
            train(Net(), hook.wrap(optax.sgd(0.1)), 20, params=jax.device_put(FIRST))
    for number in range(2):
        trial = smhook.create_trial(out_dir, training=number)
        assert trial.steps() == list(range(20))
        assert_first_step(trial)


def test_an_overflow_of_a_loss_scale_is_no_fault(out_dir):
    with strict(out_dir) as hook:
        tx = hook.wrap(optax.sgd(0.1))

        @jax.jit
        def step(scaler, params):
            gradient = scaler.value_and_grad(
                lambda x: (3 * x["w"].astype("float16")).sum().astype(float)
            )
            scaler, _, _, slopes = gradient(params)
            return scaler, tx.update(slopes, tx.init(params), params)

        scaler = DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**16))
        for _ in range(3):
            scaler, _ = step(scaler, {"w": np.ones(2, np.float32)})
    trial = smhook.create_trial(out_dir)
    assert (values(trial, "loss"), values(trial, "update_skipped")) == ([6, 6, 6], [1, 1, 0])
    assert smhook.check(trial).findings == []
