"""Names, collections and unusual tensors."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import smhook_tf
from smhook.exceptions import ConfigError
from tests.helpers import notices
from tests.smhook_tf.support import (
    assert_gradients_made_the_updates,
    compiled,
    data,
    fit,
    hook_for,
    read,
    sequential,
    values,
)


class ThreeWeights(layers.Layer):
    def build(self, shape):
        self.parts = [self.add_weight(shape=shape[-1:], name="part") for _ in range(3)]

    def call(self, x):
        return x * self.parts[0] + self.parts[1] * tf.sin(self.parts[2])


class Siblings(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.pair = [layers.Dense(6, name="same") for _ in range(2)]

    def call(self, x):
        return self.pair[0](self.pair[1](self.pair[0](x)))


def tangled():
    return sequential(
        lambda: keras.Sequential([layers.Dense(6, name="fc1")], name="inner"),
        lambda: ThreeWeights(name="three"),
        lambda: Siblings(name="twins"),
    )


def test_every_variable_and_call_has_a_unique_stable_name(tmp_path):
    found = []
    for folder, collections in (("all", ()), ("some", ("weights", "biases"))):
        model, hook = compiled(tangled()), hook_for(tmp_path / folder, *collections)
        initial = model.get_weights()
        fit(model, hook, batches=2)
        trial = read(hook)
        names = trial.tensor_names(collection="weights") + trial.tensor_names(collection="biases")
        stored = {name: trial.tensor(name).value(0).tobytes() for name in names}
        assert sorted(stored.values()) == sorted(each.tobytes() for each in initial)
        found.append(stored)
    assert found[0] == found[1]
    assert {"net/three/part", "net/three/part_2", "net/three/part_3"} <= stored.keys()
    trial = smhook_tf.create_trial(tmp_path / "all")
    assert_gradients_made_the_updates(trial)
    outputs = {
        info.name: info.layer
        for info in trial.infos()
        if "_output_" in info.name and trial.has_tensor(info.name)
    }
    assert outputs == {
        "fc1_output_0": "fc1",
        "inner/fc1_output_0": "inner.fc1",
        "inner_output_0": "inner",
        "three_output_0": "three",
        "twins/same_output_0": "twins.same",
        "twins/same_output_1": "twins.same",
        "twins/same_2_output_0": "twins.same_2",
        "twins_output_0": "twins",
        "fc2_output_0": "fc2",
        "net_output_0": "",
    }


def test_collections_mean_what_they_did_in_smdebug(out_dir):
    model = compiled(sequential(lambda: layers.BatchNormalization(name="bn")), metrics=["accuracy"])
    model.layers[0].trainable = False
    hook = hook_for(out_dir)
    history = fit(model, hook, batches=2).history
    trial = read(hook)
    assert trial.tensor_names(collection="inputs") == ["net_input_0"]
    assert trial.tensor_names(collection="outputs") == ["labels", "net_output_0"]
    assert len(trial.tensor_names(collection="layers")) == 6
    assert {"net/fc1/kernel", "net/bn/moving_mean"} < {*trial.tensor_names(collection="weights")}
    assert trial.tensor_names(regex="gradient/net/fc1") == []
    assert trial.tensor("accuracy").value(1) == history["accuracy"][0]


def test_chosen_layers_and_variables(out_dir):
    model, hook = compiled(), smhook_tf.KerasHook(out_dir, include_collections=["mine"])
    hook.get_collection("mine").add_keras_layer(model.layers[0], inputs=True)
    hook.add_to_collection("mine", model.layers[1].bias)
    hook.add_to_collection("mine", tf.Variable(7.0, name="loose"))
    with pytest.raises(ConfigError, match="use save_tensor"):
        hook.add_to_collection("mine", 3)
    fit(model, hook, batches=1)
    names = ["fc1_input_0", "fc1_output_0", "loose", "loss", "net/fc2/bias"]
    assert read(hook).tensor_names() == names


def test_a_selection_that_grows_during_training(out_dir):
    model, hook = compiled(), hook_for(out_dir, "gradients")
    fit(model, hook, batches=1)
    hook.add_collection("layers")
    fit(model, hook, batches=1)
    assert read(hook).tensor("fc1_output_0").steps() == [1]


def test_dictionaries_strings_embeddings_and_recurrence(out_dir):
    keras.utils.set_random_seed(0)
    inputs = {
        "text": keras.Input((), dtype="string", name="text"),
        "x": keras.Input((5,), name="x"),
    }
    words = layers.TextVectorization(vocabulary=["a", "é"], name="words")(inputs["text"])
    embedded = layers.Embedding(9, 2, name="embed")(words)
    joined = layers.Concatenate()([layers.SimpleRNN(2, name="rnn")(embedded), inputs["x"]])
    outputs = {name: layers.Dense(1, name=name)(joined) for name in "ab"}
    model, hook = keras.Model(inputs, outputs, name="net"), hook_for(out_dir)
    model.compile(keras.optimizers.SGD(0.1), {"a": "mse", "b": "mae"})
    x = data(1)[0][:2]
    batch = {"text": tf.constant(["a é", "a"]), "x": x}, {"a": x[:, :1], "b": x[:, 1:2]}
    batches = tf.data.Dataset.from_tensors(batch).repeat(2)
    model.fit(batches, verbose=0, shuffle=False, callbacks=[hook])
    trial = read(hook)
    assert trial.tensor("net_input_0").value(0).tolist() == ["a é", "a"]
    np.testing.assert_array_equal(trial.labels(0), [x[:, :1], x[:, 1:2]])
    np.testing.assert_array_equal(values(trial, "net_output_1"), values(trial, "b_output_0"))
    assert trial.tensor("gradient/embed/embeddings").value(0).shape == (9, 2)
    assert_gradients_made_the_updates(trial)
    assert trial.tensor_names(regex="cell_(in|out)put") == []
    assert notices(trial) and all("inside a recurrent layer" in each for each in notices(trial))


class Ragged(layers.Layer):
    def call(self, x):
        return tf.RaggedTensor.from_tensor(x)

    def compute_output_shape(self, shape):
        return shape


class Opaque(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.ragged, self.fc = Ragged(name="ragged"), layers.Dense(3, name="fc")
        self.block = Compiled(name="block")

    def call(self, x):
        return self.fc(self.block(self.ragged(x).to_tensor(shape=(None, 5))))


class Compiled(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner = layers.ReLU(name="inner")

    @tf.function
    def call(self, x):
        return self.inner(x)


def test_a_tensor_that_cannot_be_stored_costs_one_notice(out_dir):
    hook = hook_for(out_dir, "none", include_collections=[], include_regex=["output"], strict=False)
    fit(compiled(Opaque()), hook, batches=3)
    trial = read(hook)
    assert trial.tensor_names() == ["block_output_0", "fc_output_0", "loss", "net_output_0"]
    assert sorted(each.split(" is not stored: ")[0] for each in notices(trial)) == [
        "inner_output_0",
        "ragged_output_0",
    ]
