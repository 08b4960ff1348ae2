import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import smhook
import smhook_tf

RULES = ["sample_mixing", "future_leak"]
TOKENS = np.random.default_rng(0).integers(20, size=(24, 10))


def fit(out_dir, middle, epochs=1, **options):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((9,))
    hidden = middle(layers.Embedding(20, 8)(tokens))
    model = keras.Model(tokens, layers.Dense(20, "softmax")(hidden))
    model.compile("sgd", "sparse_categorical_crossentropy", **options)
    hooks = [smhook_tf.KerasHook(out_dir, audit=True, strict=True)] if out_dir else []
    model.fit(TOKENS[:, :-1], TOKENS[:, 1:], 12, epochs, verbose=0, callbacks=hooks)
    for hook in hooks:
        hook.close()
    return model


def attention(is_causal):
    def middle(x):
        x = layers.BatchNormalization()(x)
        return x + layers.MultiHeadAttention(2, 4, name="mha")(x, x, use_causal_mask=is_causal)

    return middle


@pytest.mark.parametrize(
    ("middle", "found"),
    [
        (attention(True), []),
        (attention(False), [("future_leak", "mha")]),
        (lambda x: layers.Softmax(0, name="soft")(layers.Dense(8)(x)), [("sample_mixing", "soft")]),
    ],
)
def test_a_leak_is_placed(out_dir, middle, found):
    fit(out_dir, middle)
    result = smhook.check(out_dir, RULES)
    assert [(x.rule, x.layer) for x in result.findings] == found
    assert len(result.passed) == 2 - len(found)


class Noisy(layers.Layer):
    """Draws and counts in inference too."""

    def build(self, shape):
        self.seeds = keras.random.SeedGenerator(1)
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1)
        noise = keras.random.normal(ops.shape(x), seed=self.seeds) + tf.random.normal(ops.shape(x))
        return x + noise + keras.random.normal(ops.shape(x)) * np.random.rand()


def test_training_is_the_same_bit_for_bit(out_dir):
    plain, audited = (fit(x, lambda x: Noisy()(x), run_eagerly=True) for x in (None, out_dir))
    assert smhook.check(out_dir, RULES).passed == RULES
    for one, other in zip(plain.variables, audited.variables, strict=True):
        np.testing.assert_array_equal(one, other)
