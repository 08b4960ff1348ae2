import pickle

import numpy as np
import pytest
import tensorflow as tf

import smhook
import smhook_tf
from tests.smhook_tf.support import (
    assert_gradients_made_the_updates,
    assert_same_weights,
    batch_of,
    compiled,
    data,
    hook_for,
    loss_of,
    read,
    values,
)


def run(model):
    results = [model.train_on_batch(*batch_of(data(), step)) for step in range(3)]
    return [*results, model.test_on_batch(*data(1)), model.predict_on_batch(data(1)[0]).sum()]


def test_each_call_is_a_step_and_returns_what_it_would(out_dir):
    hook, plain, model = hook_for(out_dir), compiled(), compiled()
    assert run(hook.register_model(model)) == run(plain)
    assert_same_weights(pickle.loads(pickle.dumps(model)), plain)
    trial = read(hook)
    assert [trial.mode(x).name for x in trial.steps()] == ["TRAIN"] * 3 + ["EVAL", "PREDICT"]
    assert_gradients_made_the_updates(trial)
    losses = [loss_of(trial, step, batch_of(data(), step)[1]) for step in range(3)]
    np.testing.assert_allclose(values(trial, "loss")[:3], losses, rtol=1e-6)
    np.testing.assert_array_equal(trial.tensor("net_input_0").value(1), batch_of(data(), 1)[0])
    assert "train_on_batch" not in vars(model)


def test_a_nan_in_the_batch_stops_the_loop(out_dir):
    hook = smhook_tf.KerasHook(out_dir, on_finding="stop", strict=True)
    model, (x, y) = hook.register_model(compiled()), data(1)
    model.train_on_batch(x, y)
    with pytest.raises(smhook.StopTraining, match="in the batch"):
        model.train_on_batch(x * np.nan, y)


def test_a_step_that_fails_leaves_the_running_loss_as_it_was(out_dir):
    hook, (x, y) = smhook_tf.KerasHook(out_dir, strict=True), data(1)
    hook.get_collection("health").save_config = smhook_tf.SaveConfig(save_interval=100)
    plain, model = compiled(), hook.register_model(compiled())
    for each in (plain, model):
        for _ in range(3):
            each.train_on_batch(x, y)
        with pytest.raises(tf.errors.InvalidArgumentError):
            each.train_on_batch(x, y + 5)
    assert model.get_metrics_result() == plain.get_metrics_result()
    assert model.train_on_batch(x, y) == plain.train_on_batch(x, y)
    hook.close()


def test_a_block_that_sees_nothing_says_so(out_dir):
    hook, model = hook_for(out_dir), compiled()
    with hook.step():
        model.train_on_batch(*data(1))
    assert "blind block" in [each.data["key"] for each in read(hook).notes("notice")]
