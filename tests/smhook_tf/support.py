"""Tiny models, data and hooks."""

import inspect

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import smhook_tf

BATCH = 8


def clear_session():
    """With no slow garbage collection, in the versions of Keras that can leave it out."""
    options = inspect.signature(keras.backend.clear_session).parameters
    keras.backend.clear_session(**dict.fromkeys(options, False))


def data(batches=4, features=5):
    random = np.random.default_rng(0)
    x = random.normal(size=(batches * BATCH, features)).astype("float32")
    return x, (x[:, 0] > 0).astype("int32") + (x[:, 1] > 0)


def dataset(batches=4):
    return tf.data.Dataset.from_tensor_slices(data(batches)).batch(BATCH)


def batch_of(arrays, step):
    return [each[step * BATCH : (step + 1) * BATCH] for each in arrays]


def stack(*middle):
    keras.utils.set_random_seed(0)
    first = layers.Dense(6, activation="relu", name="fc1")
    return [first, *(make() for make in middle), layers.Dense(3, name="fc2")]


def sequential(*middle):
    return keras.Sequential([keras.Input((5,)), *stack(*middle)], name="net")


def crossentropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def compiled(model=None, optimizer=None, **options):
    model = model or sequential()
    model.compile(optimizer or keras.optimizers.SGD(0.1), crossentropy(), **options)
    return model


def fit(model, *callbacks, batches=4, **options):
    options |= {"batch_size": BATCH, "shuffle": False, "verbose": 0}
    return model.fit(*data(batches), callbacks=list(callbacks), **options)


def hook_for(out_dir, *collections, every=1, **options):
    """A strict hook that saves these collections, or everything."""
    selection = {"include_collections": collections} if collections else {"save_all": True}
    schedule = smhook_tf.SaveConfig(save_interval=every)
    return smhook_tf.KerasHook(
        out_dir, **{"save_config": schedule, "strict": True} | selection | options
    )


def read(hook):
    hook.close()
    return smhook_tf.create_trial(hook.out_dir)


def values(trial, name, mode=smhook_tf.modes.GLOBAL):
    return np.array(list(trial.tensor(name).values(mode).values()))


def assert_same_weights(model, other):
    for mine, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(mine, theirs)


def assert_gradients_made_the_updates(trial, rate=0.1):
    """Under plain SGD, only a step's own gradient takes its weights to the next step's."""
    names = trial.tensor_names(collection="gradients")
    assert names
    for name in names:
        weights = values(trial, name.removeprefix("gradient/"), smhook_tf.modes.TRAIN)
        gradients = values(trial, name)
        assert len(weights) == len(gradients) > 1
        np.testing.assert_allclose(weights[1:], (weights - rate * gradients)[:-1], atol=1e-6)
    assert any(values(trial, name).any() for name in names)


def loss_of(trial, step, labels):
    """The loss that follows from a step's stored predictions."""
    return float(crossentropy()(labels, trial.predictions(step)[0].astype("float32")))
