"""Loops of the user's own."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import smhook
import smhook_tf
from smhook.exceptions import ConfigError
from smhook_tf import KerasHook, modes
from tests.helpers import notices
from tests.smhook_tf.support import (
    assert_gradients_made_the_updates,
    assert_same_weights,
    batch_of,
    compiled,
    crossentropy,
    data,
    dataset,
    fit,
    hook_for,
    loss_of,
    read,
    sequential,
    values,
)


def make_step(model, optimizer, wrap_tape=lambda tape: tape):
    def step(x, y):
        with wrap_tape(tf.GradientTape()) as tape:
            loss = crossentropy()(y, model(x, training=True))
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def in_block(hook, step):
    def run(x, y):
        with hook.step():
            return step(x, y)

    return run


SIGNATURE = [tf.TensorSpec((None, 5)), tf.TensorSpec((None,), tf.int32)]
STYLES = {
    "tape": lambda hook, m, o: make_step(m, o, hook.wrap_tape),
    "tape and optimizer": lambda hook, m, o: make_step(m, hook.wrap_optimizer(o), hook.wrap_tape),
    "block": lambda hook, m, o: in_block(hook, make_step(m, o)),
    "function": lambda hook, m, o: hook.wrap_step(tf.function(make_step(m, o))),
    "function with wrappers": lambda hook, m, o: hook.wrap_step(
        tf.function(make_step(m, hook.wrap_optimizer(o), hook.wrap_tape), SIGNATURE)
    ),
    "function under xla": lambda hook, m, o: hook.wrap_step(
        tf.function(make_step(m, o), jit_compile=True)
    ),
    "function holding a tape": lambda hook, m, o: tf.function(make_step(m, o, hook.wrap_tape)),
    "function holding wrappers": lambda hook, m, o: tf.function(
        make_step(m, hook.wrap_optimizer(o), hook.wrap_tape)
    ),
    "block around a function": lambda hook, m, o: in_block(
        hook, hook.wrap_step(tf.function(make_step(m, o)))
    ),
}


def model_with_state():
    return sequential(lambda: layers.BatchNormalization(name="bn"), lambda: layers.Dropout(0.5))


@pytest.mark.parametrize("style", STYLES)
def test_each_step_stores_its_own_values_and_training_is_unchanged(out_dir, style):
    plain = model_with_state()
    step = make_step(plain, keras.optimizers.SGD(0.1))
    if "function" in style:
        step = tf.function(step, jit_compile="xla" in style)
    losses = [float(step(x, y)) for x, y in dataset(5)]

    model = model_with_state()
    hook = hook_for(out_dir, save_config=smhook_tf.SaveConfig(save_interval=1, end_step=3))
    hook.get_collection("health").save_config = smhook_tf.SaveConfig(save_interval=2, end_step=3)
    hook.add_collection("health")
    step = STYLES[style](hook, model, keras.optimizers.SGD(0.1))
    for index, (x, y) in enumerate(dataset(5)):
        step(x, y)
        hook.save_scalar("index", index)
    trial = read(hook)
    assert_same_weights(model, plain)
    assert notices(trial) == []
    assert values(trial, "loss", modes.TRAIN).tolist() == losses
    assert trial.tensor("scalar/index").values() == {index: index for index in range(5)}
    assert_gradients_made_the_updates(trial)
    assert not trial.tensor("net/bn/moving_mean").value(0).any()
    for index in range(3):
        x, y = batch_of(data(5), index)
        np.testing.assert_array_equal(trial.inputs(index), [x])
        np.testing.assert_array_equal(trial.labels(index), [y])
        assert loss_of(trial, index, y) == pytest.approx(losses[index], rel=1e-6)
    if not style.endswith("tape"):
        np.testing.assert_allclose(values(trial, "learning_rate"), [0.1] * 5)
        moved = trial.tensor("update/net/fc2/bias").reduction_value(2, "l2")
        gradient = trial.tensor("gradient/net/fc2/bias").value(2)
        assert moved == pytest.approx(0.1 * np.linalg.norm(gradient), rel=1e-4)


@pytest.mark.parametrize("style", ["tape and optimizer", "function", "function holding wrappers"])
def test_the_loss_scale_is_taken_out(out_dir, style):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 1024.0)
    hook = hook_for(out_dir)
    step = STYLES[style](hook, sequential(), optimizer)
    losses = [float(step(x, y)) for x, y in dataset(3)]
    trial = read(hook)
    assert values(trial, "loss").tolist() == losses
    assert_gradients_made_the_updates(trial)


@pytest.mark.parametrize("scales", [(8.0, 2.0**15), (2.0**15, 8.0)])
def test_an_overflow_that_either_of_two_scalers_skips_is_no_finding(out_dir, scales):
    keras.utils.set_random_seed(0)
    models = [keras.Sequential([layers.Dense(1, dtype="mixed_float16")]) for _ in scales]
    scaled = [keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), x) for x in scales]
    with KerasHook(out_dir) as hook:
        optimizers = [hook.wrap_optimizer(each) for each in scaled]
        for x, _ in dataset(4):
            for model, optimizer in zip(models, optimizers, strict=True):
                with hook.wrap_tape(tf.GradientTape()) as tape:
                    error = tf.cast(model(x, training=True), "float32") - 3
                    loss = optimizer.scale_loss(tf.reduce_mean(error**2))
                weights = model.trainable_variables
                optimizer.apply(tape.gradient(loss, weights), weights)
    assert values(smhook.create_trial(out_dir), "update_skipped")[0] == 1
    assert "exploding_tensor" not in [each.rule for each in smhook.check(out_dir).findings]


def test_a_wrapped_optimizer_is_enough_for_weights_and_gradients(out_dir):
    hook = hook_for(out_dir)
    step = make_step(sequential(), hook.wrap_optimizer(keras.optimizers.SGD(0.1)))
    for x, y in dataset(3):
        hook.record_loss(step(x, y))
    trial = read(hook)
    assert trial.tensor("loss").steps(modes.TRAIN) == [0, 1, 2]
    assert_gradients_made_the_updates(trial)


def gan_step(hook, order):
    keras.utils.set_random_seed(0)
    maker, judge = (
        keras.Sequential([keras.Input((5,)), layers.Dense(units, name="fc")], name=name)
        for name, units in (("maker", 5), ("judge", 1))
    )
    optimizers = {model: hook.wrap_optimizer(keras.optimizers.SGD(0.1)) for model in (maker, judge)}

    def train(model, x):
        with hook.wrap_tape(tf.GradientTape()) as tape:
            loss = tf.reduce_mean(judge(maker(x)) ** 2) + tf.reduce_mean(judge(x) ** 2)
        optimizers[model].apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    return train, (maker, judge)[::order]


@pytest.mark.parametrize(
    ("style", "order"), [("eager", 1), ("eager", -1), ("one function", 1), ("two functions", -1)]
)
def test_an_iteration_with_two_optimizers_is_one_step(out_dir, style, order):
    hook = hook_for(out_dir)
    hook.add_collection("health")
    train, models = gan_step(hook, order)
    if style == "two functions":
        train = hook.wrap_step(tf.function(train))

    def iteration(x):
        return sum([train(model, x) for model in models])

    if style == "one function":
        iteration = hook.wrap_step(tf.function(iteration))
    losses = [float(iteration(x)) for x, _ in dataset(3)]
    trial = read(hook)
    assert trial.steps() == [0, 1, 2]
    np.testing.assert_allclose(values(trial, "loss"), losses, rtol=1e-6)
    assert len(trial.tensor_names(collection="gradients")) == 4
    assert_gradients_made_the_updates(trial)
    assert len(trial.tensor_names(regex="^judge_output")) == 4
    assert (
        trial.tensor("probe/rivals").steps() == trial.tensor("learning_rate_2").steps() == [0, 1, 2]
    )


def test_an_optimizer_applied_again_begins_a_step(out_dir):
    hook = hook_for(out_dir, every=2)
    train, (maker, judge) = gan_step(hook, 1)
    losses = [float(train(judge, x)) for x, _ in dataset(3)]
    last = float(train(maker, data(1)[0]))
    trial = read(hook)
    assert trial.tensor("loss").values() == pytest.approx({0: losses[0], 2: losses[2] + last})
    np.testing.assert_array_equal(trial.tensor("maker_input_0").value(2), batch_of(data(3), 2)[0])


@pytest.mark.parametrize("by_keras", [False, True])
def test_micro_batches_are_one_step(out_dir, by_keras):
    hook, model = hook_for(out_dir), sequential()
    options = {"gradient_accumulation_steps": 2} if by_keras else {}
    optimizer = hook.wrap_optimizer(keras.optimizers.SGD(0.1, **options))
    losses, held = [], []
    for x, y in dataset(6):
        with hook.wrap_tape(tf.GradientTape()) as tape:
            losses.append(crossentropy()(y, model(x)))
        held.append(tape.gradient(losses[-1], model.weights))
        if by_keras or len(held) == 2:
            optimizer.apply([tf.add_n(parts) for parts in zip(*held, strict=True)], model.weights)
            held = []
    trial = read(hook)
    sums = np.reshape(losses, (3, 2)).sum(axis=1)
    np.testing.assert_allclose(values(trial, "loss"), sums, rtol=1e-6)
    assert_gradients_made_the_updates(trial)


def test_a_gradient_penalty_is_part_of_the_loss_and_plain_variables_are_named(out_dir):
    hook, weight = hook_for(out_dir), tf.Variable([3.0], name="w")
    x = tf.constant([2.0])
    with hook.wrap_tape(tf.GradientTape()) as tape:
        with hook.wrap_tape(tf.GradientTape()) as inner:
            inner.watch(x)
            y = weight * x
        loss = tf.reduce_sum(inner.gradient(y, x) ** 2)
    tape.gradient(loss, {"weight": weight})
    trial = read(hook)
    assert [values(trial, name).tolist() for name in ("loss", "gradient/w", "w")] == [
        [9],
        [[6]],
        [[3]],
    ]


def test_a_function_without_gradients_is_evaluation_and_can_give_values(out_dir):
    hook, model = hook_for(out_dir, "layers", every=2), sequential()

    @hook.wrap_step
    @tf.function
    def check(x, y):
        loss = crossentropy()(y, model(x))
        if loss > 0:  # needs AutoGraph
            loss = loss + 0
        hook.record_loss(loss)
        hook.save_scalar("largest", tf.reduce_max(x))
        return loss

    losses = [float(check(x, y=y)) for x, y in dataset(4)]
    trial = read(hook)
    assert trial.tensor("loss").values(modes.EVAL) == {0: losses[0], 2: losses[2]}
    np.testing.assert_array_equal(values(trial, "scalar/largest"), data(4)[0].reshape(4, -1).max(1))
    assert trial.tensor("fc1_output_0").steps(modes.EVAL) == [0, 2]
    assert float(check(*batch_of(data(4), 1))) == losses[1]  # after close


def test_evaluation_stores_what_the_loss_object_returned(out_dir):
    hook, model = KerasHook(out_dir, strict=True), sequential()

    def check(x, y):
        return crossentropy()(y, model(x))

    with hook.step(modes.EVAL):
        loss = float(check(*data(1)))
    hook.wrap_step(tf.function(check))(*data(1))
    assert values(read(hook), "loss", modes.EVAL) == pytest.approx([loss, loss])


def test_a_function_that_hides_its_step_in_another_says_so(out_dir):
    hook, inner = KerasHook(out_dir), tf.function(sequential())
    hook.wrap_step(tf.function(lambda x: inner(x)))(data(1)[0])
    assert "remove that one's decorator" in notices(read(hook))[0]


def test_wrappers_inside_an_xla_function_say_what_to_do(out_dir):
    hook, model = hook_for(out_dir), sequential()
    step = make_step(model, hook.wrap_optimizer(keras.optimizers.SGD(0.1)), hook.wrap_tape)
    tf.function(step, jit_compile=True)(*data(1))
    assert "hook.wrap_step" in notices(read(hook))[0]


def test_an_optimizer_wrapped_as_for_smdebug_works_in_fit_and_is_restored(out_dir):
    hook, optimizer = hook_for(out_dir, every=2), keras.optimizers.SGD(0.1)
    fit(compiled(optimizer=hook.wrap_optimizer(optimizer)), hook)
    assert hook.state_dict()["steps"]["TRAIN"] == 4
    trial = read(hook)
    assert trial.tensor("gradient/net/fc1/bias").steps() == [0, 2]
    assert "apply" not in vars(optimizer)


def test_a_persistent_tape_is_freed_at_once(out_dir):
    hook, model = KerasHook(out_dir), sequential()
    gc.disable()
    try:
        with hook.wrap_tape(tf.GradientTape(persistent=True)) as tape:
            loss = tf.reduce_sum(model(data(1)[0]))
        tape.gradient(loss, model.weights)
        alive = weakref.ref(tape)
        del tape
        assert alive() is None
    finally:
        gc.enable()


def test_a_block_that_raises_leaves_keras_alone(out_dir):
    hook, call = KerasHook(out_dir), keras.Operation.__call__
    with pytest.raises(ZeroDivisionError), hook.step():
        raise ZeroDivisionError
    assert keras.Operation.__call__ is call


@pytest.mark.parametrize("method", ["wrap_tape", "wrap_optimizer", "wrap_step", "register_model"])
def test_the_wrong_thing_is_refused_by_name(out_dir, method):
    with pytest.raises(ConfigError, match=f"{method} takes .*, not str"):
        getattr(KerasHook(out_dir), method)("adam")


def test_a_wrapped_method_with_an_input_signature(out_dir):
    hook = hook_for(out_dir)

    class Trainer:
        def __init__(self):
            self.model, self.optimizer = sequential(), keras.optimizers.SGD(0.1)

        @hook.wrap_step
        @tf.function(input_signature=[tf.TensorSpec([None, 5]), tf.TensorSpec([None], "int32")])
        def step(self, x, y):
            with tf.GradientTape() as tape:
                loss = crossentropy()(y, self.model(x))
            variables = self.model.trainable_variables
            self.optimizer.apply(tape.gradient(loss, variables), variables)

    trainer = Trainer()
    for number in range(3):
        trainer.step(*batch_of(data(), number))
    assert len(trainer.step.input_signature) == 2
    assert_gradients_made_the_updates(read(hook))
