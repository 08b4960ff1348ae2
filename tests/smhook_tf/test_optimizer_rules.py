"""What a Keras optimizer loses, and what changes behind its back."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import smhook
from smhook_tf import KerasHook

X = np.random.default_rng(0).normal(size=(256, 8)).astype("float32")
Y = X[:, :3].argmax(1)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(dtype=None):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(32, "relu", dtype=dtype, name="hidden")
    norm = layers.LayerNormalization(dtype=dtype, name="norm")
    return keras.Sequential([keras.Input((8,)), hidden, norm, layers.Dense(3, name="head")])


def warnings(out_dir):
    return [each for each in smhook.check(out_dir).findings if each.severity != "info"]


@pytest.mark.parametrize("compiles_again", [True, False])
def test_compiling_before_each_epoch(out_dir, compiles_again):
    model = network()
    with KerasHook(out_dir, strict=True) as hook:
        for epoch in range(3):
            if compiles_again or not epoch:
                model.compile(optimizers.Adam(3e-3), LOSS, run_eagerly=True)
            model.fit(X, Y, 64, verbose=0, callbacks=[hook])
    found = warnings(out_dir)
    assert [(x.rule, x.step) for x in found] == [("optimizer_state_lost", 4)] * compiles_again
    assert all("Compile the model once" in each.advice for each in found)


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16"])
def test_weights_in_16_bits(out_dir, policy):
    model = network(policy)
    model.compile(optimizers.Adam(3e-4), LOSS)
    model.fit(X, Y, 16, verbose=0, callbacks=[KerasHook(out_dir, strict=True)])
    found = [(each.rule, each.layer) for each in warnings(out_dir)]
    assert found == [("updates_rounded_away", "hidden")] * (policy == "bfloat16")


@pytest.mark.parametrize("is_reset", [True, False])
def test_a_callback_that_overwrites_a_layer(out_dir, is_reset):
    def overwrite(epoch, logs):
        kernel = model.get_layer("head").kernel
        if epoch == 7:
            kernel.assign(np.roll(kernel.numpy(), int(is_reset), axis=1))

    model = network()
    model.compile(optimizers.Adam(3e-3), LOSS)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=overwrite), KerasHook(out_dir)]
    model.fit(X, Y, 16, epochs=10, verbose=0, callbacks=callbacks)
    found = [(each.rule, each.layer) for each in warnings(out_dir)]
    assert found == [("weights_changed_outside", "head")] * is_reset


@pytest.mark.parametrize("clips_by_hand", [True, False])
def test_clipping_gradients_that_carry_the_loss_scale(out_dir, clips_by_hand):
    model = network()
    inner = optimizers.Adam(3e-3, global_clipnorm=None if clips_by_hand else 1.0)
    optimizer = optimizers.LossScaleOptimizer(inner)
    with KerasHook(out_dir, strict=True) as hook:
        hook.register_model(model)
        for rows in np.split(np.arange(160), 10):
            with hook.wrap_tape(tf.GradientTape()) as tape:
                loss = optimizer.scale_loss(LOSS(Y[rows], model(X[rows], training=True)))
            gradients = tape.gradient(loss, model.trainable_variables)
            if clips_by_hand:
                gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
            optimizer.apply(gradients, model.trainable_variables)
    assert [each.rule for each in warnings(out_dir)] == ["scaled_clipping"] * clips_by_hand
    stored = smhook.create_trial(out_dir).tensor("loss").value(9)
    assert stored == pytest.approx(float(loss / optimizer.dynamic_scale))


@pytest.mark.parametrize("decay_steps", [30, 192])
def test_a_schedule_that_is_shorter_than_the_training(out_dir, decay_steps):
    model = network()
    model.compile(optimizers.Adam(optimizers.schedules.CosineDecay(3e-3, decay_steps)), LOSS)
    model.fit(X, Y, 16, epochs=12, verbose=0, callbacks=[KerasHook(out_dir, strict=True)])
    assert [x.rule for x in warnings(out_dir)] == ["weight_update_ratio"] * (decay_steps == 30)
