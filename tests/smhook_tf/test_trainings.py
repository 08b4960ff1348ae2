"""Which of a Keras script's fits and loops are trainings of their own."""

import textwrap

import keras
import numpy as np
import pytest

import smhook
import smhook_tf
from smhook import modes
from tests.helpers import notices, run_cli

X = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")


def made(rate=0.01):
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model


def fit(model, *callbacks):
    model.fit(X, X[:, :1], batch_size=16, verbose=0, callbacks=list(callbacks))


def steps_of(out_dir):
    trainings = smhook.create_trial(out_dir).trainings()
    trials = [smhook.create_trial(out_dir, training=each.number) for each in trainings]
    return [len(trial.tensor("loss").steps(modes.TRAIN)) for trial in trials]


def test_another_model_or_other_weights_begin_a_training_and_another_fit_does_not(out_dir):
    with smhook_tf.KerasHook(out_dir, strict=True) as hook:
        fit(made(0.01), hook)
        initial = (model := made(0.02)).get_weights()
        fit(model, hook)
        fit(model, hook)
        model.set_weights(initial)
        fit(model, hook)
    assert steps_of(out_dir) == [10, 20, 10]
    trainings = smhook.create_trial(out_dir).trainings()
    assert [each.hyperparameters["learning_rate"] for each in trainings] == [0.01, 0.02, 0.02]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_saved_model_continues_at_its_optimizers_step(out_dir, tmp_path):
    with smhook_tf.KerasHook(out_dir, strict=True) as hook:
        fit(model := made(), hook)
        model.save(tmp_path / "model.keras")
        fit(model, hook)
        fit(model, hook)
    with smhook_tf.KerasHook(out_dir, strict=True) as hook:
        fit(keras.models.load_model(tmp_path / "model.keras"), hook)
    assert steps_of(out_dir) == [20]


def test_an_evaluation_after_an_interrupted_fit_can_be_read_when_it_returns(out_dir):
    def interrupt(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    with smhook_tf.KerasHook(out_dir, strict=True) as hook:
        with pytest.raises(KeyboardInterrupt):
            fit(model := made(), hook, keras.callbacks.LambdaCallback(on_batch_end=interrupt))
        model.evaluate(X, X[:, :1], batch_size=40, verbose=0, callbacks=[hook])
        assert smhook.create_trial(out_dir).steps(modes.EVAL) == [0, 1, 2, 3]


def test_a_model_given_to_a_second_hook_leaves_the_first(tmp_path):
    model = made()
    for name, steps in (("a", 2), ("b", 3)):
        (hook := smhook_tf.KerasHook(tmp_path / name, strict=True)).register_model(model)
        for _ in range(steps):
            model.train_on_batch(X, X[:, :1])
    hook.close()
    assert (steps_of(tmp_path / "a"), steps_of(tmp_path / "b")) == ([2], [3])
    assert "was given to a new hook" in notices(smhook.create_trial(tmp_path / "a"))[-1]


FOLDS = """
    import keras, numpy as np, tensorflow as tf

    def made():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="head")])

    x = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    for fold in range(2):
        model, optimizer = made(), keras.optimizers.SGD(0.1)
        model.compile(optimizer, "mse")
        for step in range(6):
            batch = x[:, :3] if (fold, step) == (1, 4) else x
"""
TAPE = """
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(batch) - x[:, :1]) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
"""
ON_BATCH = """
            model.train_on_batch(batch, x[:, :1])
"""


@pytest.mark.parametrize("step", [TAPE, ON_BATCH], ids=["tape", "train_on_batch"])
@pytest.mark.long
def test_the_folds_of_an_unchanged_loop(tmp_path, step):
    (tmp_path / "train.py").write_text(textwrap.dedent(FOLDS + step))
    done = run_cli("run", "--out-dir", "run", "train.py", cwd=tmp_path)
    assert steps_of(tmp_path / "run") == [6, 4]
    assert "error: job_failed in head at TRAIN step 4 of training 1" in done.stderr
