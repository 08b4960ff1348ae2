import keras
import numpy as np
import pytest
import tensorflow as tf

import smhook_tf
from smhook_tf.auto import adapter
from tests.helpers import run_cli
from tests.smhook_tf.support import (
    assert_gradients_made_the_updates,
    assert_same_weights,
    batch_of,
    compiled,
    crossentropy,
    data,
    fit,
    hook_for,
    loss_of,
    read,
    sequential,
    values,
)

SCRIPT = """
import keras, numpy as np
model = keras.Sequential([keras.layers.Dense(1, name="fc")], name="net")
model.compile("sgd", "mse")
model.fit(np.float32([[1], [np.nan]]), np.ones((2, 1)), batch_size=1, shuffle=False, verbose=0)
print("trained")
"""


def test_smhook_run_diagnoses_an_unchanged_script(out_dir, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run_cli("run", "--out-dir", out_dir, tmp_path / "train.py")
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    assert "exploding_tensor" in done.stderr
    assert smhook_tf.create_trial(out_dir).tensor("gradient/net/fc/kernel").steps() == [0, 1]


def test_fit_and_what_follows_it_are_recorded_until_undone(out_dir):
    hook, model, method = hook_for(out_dir, "losses"), compiled(), keras.Model.fit
    undo = adapter.auto_attach(lambda hook_class: hook)
    try:
        model.fit(*data(2), 8, 1, 0, None, validation_data=data(1))
        model.evaluate(*data(1), verbose=0, callbacks=keras.callbacks.CallbackList(model=model))
    finally:
        undo()
    fit(model)
    assert keras.Model.fit is method
    trial = read(hook)
    assert [trial.mode(step).name for step in trial.steps()] == ["TRAIN", "TRAIN", "EVAL", "EVAL"]


def test_a_script_with_its_own_hook_is_left_alone(out_dir):
    asked, hook = [], hook_for(out_dir, "losses")
    undo = adapter.auto_attach(asked.append)
    try:
        fit(compiled(), hook, batches=1)
    finally:
        undo()
    assert asked == []
    assert smhook_tf.get_hook() is hook


def loop_step(model, optimizer):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = crossentropy()(y, model(x, training=True))
            scaled = optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    return step


STEPS = {
    "eager": loop_step,
    "scaled": lambda model, sgd: loop_step(model, keras.optimizers.LossScaleOptimizer(sgd)),
    "graph": lambda model, sgd: tf.function(loop_step(model, sgd)),
    "on_batch": lambda model, sgd: compiled(model, sgd).train_on_batch,
}


@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
def test_a_loop_of_the_scripts_own_is_recorded(out_dir, make_step):
    def script():
        model = sequential()
        step = make_step(model, keras.optimizers.SGD(0.1))
        for number in range(3):
            step(*batch_of(data(), number))
        return model

    hook = hook_for(out_dir)
    undo = adapter.auto_attach(lambda hook_class: hook)
    try:
        model = script()
    finally:
        undo()
    trial = read(hook)
    assert_same_weights(model, script())
    assert_gradients_made_the_updates(trial)
    losses = [loss_of(trial, step, batch_of(data(), step)[1]) for step in range(3)]
    np.testing.assert_allclose(values(trial, "loss"), losses, rtol=1e-6)


def test_a_tape_that_explains_a_fitted_model_is_no_step(out_dir):
    hook, x = hook_for(out_dir, "losses"), tf.constant(data(1)[0])
    undo = adapter.auto_attach(lambda hook_class: hook)
    try:
        fit(model := compiled(), batches=2)
        with tf.GradientTape() as tape:
            scores = model(x)
        tape.gradient(scores, model.trainable_variables)
    finally:
        undo()
    assert read(hook).steps() == [0, 1]
