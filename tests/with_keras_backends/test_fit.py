import sys

import keras
import numpy as np
import pytest
from keras import layers

import smhook
from smhook.testing import Conformance, Driver
from smhook_tf import KerasHook, auto

BATCH, TRAIN = 8, smhook.modes.TRAIN
_rng = np.random.default_rng(0)
X = _rng.normal(size=(40 * BATCH, 5)).astype("float32")
Y = X[:, :3] - X[:, 2:]
FIRST = [(0.4 * _rng.normal(size=x)).astype("float32") for x in ((5, 6), (6,), (6, 3), (3,))]
PATHS = [f"net/{layer}/{own}" for layer in ("fc1", "fc2") for own in ("kernel", "bias")]


def compiled(optimizer=None, **options):
    keras.backend.clear_session(free_memory=False)
    stack = [
        layers.Dense(6, "relu", kernel_initializer="zeros", name="fc1"),
        layers.Dense(3, kernel_initializer="zeros", name="fc2"),
    ]
    model = keras.Sequential([keras.Input((5,)), *stack], name="net")
    model.set_weights(FIRST)
    model.compile(optimizer() if optimizer else keras.optimizers.SGD(0.1), "mse", **options)
    return model


def fit(model, hook, first, last, **options):
    rows, callbacks = slice(first * BATCH, last * BATCH), [hook] if hook else []
    model.fit(X[rows], Y[rows], BATCH, shuffle=False, verbose=0, callbacks=callbacks, **options)


def by_hand(steps, rate=0.1):
    weights = FIRST
    for x, y in zip(*(each.reshape(40, BATCH, -1)[:steps] for each in (X, Y)), strict=True):
        hidden = np.maximum(x @ weights[0] + weights[1], 0)
        scores = hidden @ weights[2] + weights[3]
        late = 2 * (scores - y) / y.size
        early = late @ weights[2].T * (hidden > 0)
        slopes = [x.T @ early, early.sum(axis=0), hidden.T @ late, late.sum(axis=0)]
        found = {"loss": ((scores - y) ** 2).mean(), "fc1_output_0": hidden, "net_output_0": scores}
        found |= dict(zip(PATHS, weights, strict=True))
        yield found | {f"gradient/{path}": x for path, x in zip(PATHS, slopes, strict=True)}
        weights = [w - rate * slope for w, slope in zip(weights, slopes, strict=True)]


def norm_of(*batches):
    means = [np.mean([x[f"gradient/{path}"] for x in batches], axis=0) for path in PATHS]
    return np.sqrt(sum((each**2).sum() for each in means))


def values(trial, name):
    return [float(x) for x in trial.tensor(name).values(TRAIN).values()]


class FitDriver(Driver):
    hook_class, adapter = KerasHook, auto.adapter
    collections = ("weights", "biases", "gradients", "layers", "outputs")
    tolerance = 1e-5

    def __init__(self):
        self.model, self.steps = compiled(), 0
        self.model.make_train_function()

    def train(self, steps, hook=None):
        self.steps += steps
        fit(self.model, hook, self.steps - steps, self.steps)

    def reference(self, steps):
        return list(by_hand(steps))

    def poison(self):
        layer = self.model.layers[1]
        layer.kernel.assign(np.full((6, 3), np.nan))
        return layer.name

    def state(self):
        return self.model.get_weights()

    def attachments(self):
        return self.model.train_function, keras.Operation.__call__, keras.Optimizer.apply

    def patched_functions(self):
        return [(keras.Model, "fit"), (keras.Optimizer, "apply")]

    def to_tensor(self, array):
        return keras.ops.convert_to_tensor(array)


class TestFit(Conformance):
    driver = FitDriver


def scaling():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))


@pytest.mark.parametrize("optimizer", [None, scaling])
def test_every_step_has_its_loss_and_gradient_norm(out_dir, optimizer):
    model = compiled(optimizer)
    with KerasHook(out_dir, strict=True) as hook:
        fit(model, hook, 0, 30, validation_data=(X[-BATCH:], Y[-BATCH:]))
        scores = model.predict(X[-BATCH:], verbose=0, callbacks=[hook])
    trial, expected = smhook.create_trial(out_dir), list(by_hand(30))
    assert values(trial, "loss") == pytest.approx([x["loss"] for x in expected], rel=1e-4)
    assert values(trial, "gradient_norm") == pytest.approx([*map(norm_of, expected)], rel=1e-4)
    largest = trial.tensor("net_output_0").reduction_value(0, "max", smhook.modes.PREDICT)
    assert largest == scores.max()
    validation = trial.tensor("loss").value(0, smhook.modes.EVAL)
    assert validation == pytest.approx(((scores - Y[-BATCH:]) ** 2).mean(), rel=1e-5)
    assert trial.notes("notice") == smhook.check(trial).findings == []
    assert "tensorflow" not in sys.modules


def test_accumulated_batches_are_one_step(out_dir):
    model = compiled(lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    with KerasHook(out_dir, strict=True) as hook:
        fit(model, hook, 0, 24)
    trial, first = smhook.create_trial(out_dir), list(by_hand(2, rate=0))
    assert len(values(trial, "gradient_norm")) == 12
    assert values(trial, "gradient_norm")[0] == pytest.approx(norm_of(*first), rel=1e-4)
    assert values(trial, "loss")[0] == pytest.approx(sum(x["loss"] for x in first), rel=1e-5)


def test_dead_units_are_named_beside_a_recurrent_layer(out_dir):
    dead = layers.Dense(8, "relu", bias_initializer=keras.initializers.Constant(-9), name="dead")
    stack = [layers.Reshape((5, 1)), layers.SimpleRNN(4), dead, layers.Dense(3)]
    model = keras.Sequential([keras.Input((5,)), *stack])
    model.compile("sgd", "mse")
    with KerasHook(out_dir, strict=True) as hook:
        model.fit(X, Y, 32, epochs=2, verbose=0, callbacks=[hook])
    assert [(x.rule, x.layer) for x in smhook.check(out_dir).findings] == [("dead_relu", "dead")]


def test_train_on_batch(out_dir):
    with KerasHook(out_dir, strict=True) as hook:
        hook.register_model(compiled()).train_on_batch(X[:BATCH], Y[:BATCH])
    norms = values(smhook.create_trial(out_dir), "gradient_norm")
    assert norms == pytest.approx([norm_of(*by_hand(1))], rel=1e-4)
