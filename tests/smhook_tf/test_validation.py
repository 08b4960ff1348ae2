import keras
import numpy as np
import pytest
import tensorflow as tf

import smhook
import smhook_tf

RULES = ["validation_leak", "data_shift"]
X = np.random.default_rng(0).normal(size=(640, 8)).astype("float32")
Y = X[:, :3].argmax(1)


def fit(out_dir, *data, callbacks=lambda model, hook: [], **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with smhook_tf.KerasHook(out_dir, strict=True) as hook:
        model.fit(*data, epochs=2, verbose=0, callbacks=[*callbacks(model, hook), hook], **options)
    return smhook.check(out_dir, RULES).findings


@pytest.mark.parametrize("reshuffles", [True, False])
def test_take_and_skip_after_a_shuffle(out_dir, reshuffles):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(640, 0, reshuffles).batch(32)
    found = fit(out_dir, data.take(16), validation_data=data.skip(16), shuffle=False)
    assert [x.rule for x in found] == ["validation_leak"] * reshuffles
    assert all("change between epochs" in x.message for x in found)
    assert all("reshuffle_each_iteration" in x.advice for x in found)


def test_a_split_of_sorted_data(out_dir):
    order = Y.argsort()
    (finding,) = fit(out_dir, X[order], Y[order], validation_split=0.25)
    assert finding.rule == "data_shift" and "at test_validation.py:" in finding.message


def test_a_callback_that_evaluates_training_rows(out_dir):
    def callbacks(model, hook):
        def evaluate(epoch, logs):
            model.evaluate(X[:96], Y[:96], verbose=0, callbacks=[hook])

        return [keras.callbacks.LambdaCallback(on_epoch_end=evaluate)]

    held = X[512:], Y[512:]
    assert not fit(out_dir, X[:512], Y[:512], validation_data=held, callbacks=callbacks)
