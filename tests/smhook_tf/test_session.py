import numpy as np
import pytest
import tensorflow as tf

import smhook_tf
from smhook.exceptions import ConfigError
from smhook_tf import SessionHook, modes
from tests.helpers import notices
from tests.smhook_tf.support import (
    assert_gradients_made_the_updates,
    batch_of,
    data,
    dataset,
    read,
    values,
)

v1 = tf.compat.v1
EVERY_STEP = {"save_config": smhook_tf.SaveConfig(save_interval=1), "strict": True}


def network(x, y):
    table = tf.Variable(np.ones((3, 5), "float32"), name="table")
    with tf.name_scope("fc"):
        kernel = tf.Variable(np.linspace(-1, 1, 15, dtype="float32").reshape(5, 3), name="kernel")
        scores = tf.nn.bias_add(
            x * tf.gather(table, y) @ kernel, tf.Variable(tf.zeros(3), name="bias")
        )
    return scores, tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, scores))


def train(hook, arrays=None, wrap=True, prepare=lambda scores, loss: None):
    """Three updates and one evaluation; the losses and the weights."""
    with tf.Graph().as_default():
        x, y = v1.placeholder(tf.float32, (None, 5), "x"), v1.placeholder(tf.int32, (None,), "y")
        scores, loss = network(x, y)
        prepare(scores, loss)
        optimizer = v1.train.GradientDescentOptimizer(0.1)
        update = (hook.wrap_optimizer(optimizer) if hook and wrap else optimizer).minimize(loss)
        losses = []
        with v1.train.MonitoredSession(hooks=[hook] if hook else []) as session:
            for step, fetches in enumerate([[loss, update]] * 3 + [[loss]]):
                feed = dict(zip((x, y), batch_of(arrays or data(), step), strict=True))
                losses.append(session.run(fetches, feed)[0])
                if session.should_stop():
                    return losses, None
            return losses, session.run(v1.trainable_variables())


def test_a_monitored_session_is_recorded_and_unchanged(out_dir):
    hook = SessionHook(out_dir, save_all=True, **EVERY_STEP)
    losses, weights = train(hook)
    np.testing.assert_equal((losses, weights), train(None))
    trial = read(hook)
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 1, 2], [0])
    assert values(trial, "loss").tolist() == losses
    assert_gradients_made_the_updates(trial)
    assert trial.tensor_names(collection="biases") == ["fc/bias"]
    np.testing.assert_array_equal(trial.tensor("x").value(1), batch_of(data(), 1)[0])
    assert trial.tensor("fc/BiasAdd").value(0).shape == (8, 3)
    assert notices(trial) == []


def test_health_and_a_run_that_finds_the_data_exhausted(out_dir):
    hook = smhook_tf.EstimatorHook(out_dir, strict=True)
    with tf.Graph().as_default():
        _, loss = network(*v1.data.make_one_shot_iterator(dataset(3)).get_next())
        update = hook.wrap_optimizer(v1.train.AdamOptimizer(0.5)).minimize(loss)
        with v1.train.MonitoredSession(hooks=[hook]) as session:
            while not session.should_stop():
                session.run(update)
    trial = read(hook)
    assert trial.steps() == trial.tensor("loss").steps() == [0, 1, 2]
    assert values(trial, "learning_rate").tolist() == [0.5] * 3
    assert trial.tensor("update/fc/bias").reduction_value(0, "max", abs=True) == pytest.approx(
        0.5, 1e-3
    )


def test_tensors_added_by_hand_without_an_optimizer(out_dir):
    hook = SessionHook(out_dir, include_collections=["gradients"], **EVERY_STEP)

    def prepare(scores, loss):
        hook.add_to_collection("losses", loss)
        hook.add_to_collection("mine", tf.reduce_max(scores, name="top"))

    losses, _ = train(hook, wrap=False, prepare=prepare)
    trial = read(hook)
    assert values(trial, "loss").tolist() == losses
    assert trial.tensor("top").steps() == [0, 1, 2, 3]
    assert "hook.wrap_optimizer" in notices(trial)[0]


def test_a_finding_stops_the_session(out_dir):
    x, y = data()
    x[8] = np.nan
    assert len(train(SessionHook(out_dir, on_finding="stop"), (x, y))[0]) == 2


def test_a_keras_optimizer_is_refused(out_dir):
    with pytest.raises(ConfigError, match="use KerasHook"):
        SessionHook(out_dir).wrap_optimizer(tf.keras.optimizers.SGD())
