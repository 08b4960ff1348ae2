"""The first NaN, the rules' probes, and stopping."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import smhook
from smhook_tf import KerasHook, modes
from tests.smhook_tf.support import (
    BATCH,
    assert_same_weights,
    compiled,
    data,
    dataset,
    fit,
    read,
    sequential,
    values,
)
from tests.smhook_tf.test_loops import STYLES

UNSAVED = 12


class Fault(layers.Layer):
    """Passes its input on, until the step at which it adds `function` of zeros."""

    def __init__(self, function, step=UNSAVED):
        super().__init__(name="fault")
        self.function, self.step = function, step
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        healthy = tf.cast(self.calls.value != self.step, x.dtype)
        self.calls.assign_add(1)
        return x + 0.01 * self.function(x - tf.stop_gradient(x) + healthy)

    def compute_output_shape(self, shape):
        return shape


def incident_of(hook):
    (note,) = read(hook).notes("non_finite")
    return note.global_step, note.data["origin"], note.data["layer"], note.data["tensor"]


@pytest.mark.parametrize(
    ("function", "step", "incidents", "expected"),
    [
        (tf.math.log, UNSAVED, "summary", ("unknown", None, "loss")),
        (tf.math.log, 3, "summary", ("forward", "fault", "fault_output_0")),
        (tf.math.log, UNSAVED, "full", ("forward", "fault", "fault_output_0")),
        (tf.sqrt, UNSAVED, "summary", ("backward", "fc1", "gradient/net/fc1/kernel")),
        (tf.sqrt, UNSAVED, "full", ("backward", "fault", "gradient/net/fc1/kernel")),
    ],
)
def test_the_first_nan_is_placed(out_dir, function, step, incidents, expected):
    hook = KerasHook(out_dir, incidents=incidents, strict=True)
    fit(compiled(sequential(lambda: Fault(function, step))), hook, batches=15)
    assert incident_of(hook) == (step, *expected)
    (finding,) = [x for x in smhook.check(out_dir).findings if x.rule == "exploding_tensor"]
    assert (finding.step, finding.layer) == (step, expected[1])


def give_up(finding):
    raise smhook.StopTraining(finding.message)


@pytest.mark.parametrize("on_finding", ["stop", give_up])
def test_a_nan_in_the_batch_is_blamed_on_it_and_stops_fit_on_that_step(out_dir, on_finding):
    x, y = data(16)
    x[UNSAVED * BATCH, 0] = np.nan
    hook, model = KerasHook(out_dir, on_finding=on_finding), compiled(steps_per_execution=5)
    model.fit(x, y, BATCH, epochs=2, shuffle=False, verbose=0, callbacks=[hook])
    assert model.optimizer.iterations == UNSAVED + 1
    assert incident_of(hook) == (UNSAVED, "batch", None, "net_input_0")
    assert smhook.create_trial(out_dir).status == "stopped"


def test_a_nan_from_the_loss_function_and_not_from_a_mask(out_dir):
    mask = layers.Lambda(lambda x: x + tf.constant([0, 0, 0, 0, 0, -np.inf]))
    model, hook = sequential(lambda: mask, layers.Softmax), KerasHook(out_dir, incidents="full")
    model.compile("sgd", lambda y, scores: tf.math.log(-tf.abs(scores)))
    fit(model, hook, batches=1)
    assert incident_of(hook) == (0, "loss", None, "loss")


def test_watching_every_step_leaves_training_unchanged(out_dir):
    plain, model = compiled(), compiled()
    fit(plain, batches=12)
    fit(model, KerasHook(out_dir, incidents="full", strict=True), batches=12)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("style", ["tape", "tape and optimizer", "block", "function"])
def test_a_loop_is_stopped_on_the_step_of_the_nan(out_dir, style):
    hook, model = KerasHook(out_dir, on_finding="stop"), sequential(lambda: Fault(tf.math.log, 2))
    step = STYLES[style](hook, model, keras.optimizers.SGD(0.1))
    with pytest.raises(smhook.StopTraining, match="exploding_tensor"):
        for x, y in dataset(5):
            step(x, y)
    assert model.layers[1].calls == 3
    assert incident_of(hook) == (2, "forward", "fault", "fault_output_0")


class AlwaysDropping(layers.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.drop, self.unused = layers.Dropout(0.5, name="drop"), layers.Dense(1, name="unused")

    def call(self, x):
        self.unused(x)
        return self.drop(x, training=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_probes_see_what_the_rules_need(out_dir):
    dead = layers.Dense(
        4, activation="relu", name="dead", bias_initializer=keras.initializers.Constant(-50)
    )
    final = layers.Dense(3, activation="softmax", name="head")
    model = keras.Sequential([keras.Input((5,)), AlwaysDropping(), dead, final], name="net")
    hook = KerasHook(out_dir, strict=True)
    fit(compiled(model), hook, batches=26, epochs=2, validation_data=data(1))
    trial = read(hook)
    notes = {x.kind: x.data for x in trial.notes()}
    assert set(values(trial, "probe/dead/dead_output_0")) == {1}
    assert trial.tensor("probe/batch/batches").value(0, modes.TRAIN) == 26
    assert notes["squashed_logits"]["layer"] == "head"
    assert notes["layer_modes"]["wrong"] == [["block.drop", "Dropout"]]
    assert [x.split("/")[-2] for x in notes["parameters"]["without_gradient"]] == ["unused"] * 2
    assert np.sum(notes["classes"]["counts"]) == BATCH


def swallowing(width=5, *before):
    """Its ReLU turns NaN into 0, as a fused one does on some CPUs, so the loss stays finite."""
    relu = layers.Dense(8, lambda x: tf.where(x > 0, x, 0.0), name="fc1")
    return compiled(
        keras.Sequential([keras.Input((width,)), *before, relu, layers.Dense(6)], name="net")
    )


@pytest.mark.parametrize("incidents", ["summary", "full"])
def test_a_nan_in_the_batch_that_an_activation_swallows_is_still_the_batchs(out_dir, incidents):
    x, y = data(15)
    x[UNSAVED * BATCH, 0] = np.nan
    hook = KerasHook(out_dir, incidents=incidents, strict=True)
    history = swallowing().fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[hook]).history
    assert np.isfinite(history["loss"]).all()
    assert incident_of(hook) == (UNSAVED, "batch", None, "net_input_0")


def test_a_layers_nan_that_an_activation_swallows_is_still_that_layers(out_dir):
    hook = KerasHook(out_dir, incidents="full", strict=True)
    fit(swallowing(5, Fault(lambda x: tf.sqrt(x - 0.5))), hook, batches=15)
    assert incident_of(hook) == (UNSAVED, "forward", "fault", "fault_output_0")


def test_a_swallowed_nan_in_a_large_kernel_is_found_by_the_gradient_norm(out_dir):
    x, y = np.ones((30 * BATCH, 600), np.float32), data(30)[1]
    x[UNSAVED * BATCH, 0] = np.nan
    hook = KerasHook(out_dir, strict=True)
    swallowing(600).fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[hook])
    assert incident_of(hook)[:2] == (UNSAVED, "batch")


def test_missing_values_that_the_model_fills_in_are_not_blamed_for_a_backward_nan(out_dir):
    x, y = data(15)
    x[:, 0] = np.nan
    fill = layers.Lambda(lambda x: tf.where(tf.math.is_nan(x), 0.0, x))
    stack = [keras.Input((5,)), fill, layers.Dense(8, name="fc1"), Fault(tf.sqrt), layers.Dense(6)]
    hook, model = KerasHook(out_dir, strict=True), compiled(keras.Sequential(stack, name="net"))
    model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[hook])
    assert incident_of(hook)[:3] == (UNSAVED, "backward", "fc1")


class Pair(keras.Model):
    """Two networks with an optimizer each, trained on one loss or against each other."""

    def __init__(self, are_rivals):
        super().__init__()
        self.are_rivals = are_rivals
        self.maker = keras.Sequential([keras.Input((5,)), layers.Dense(5)], name="maker")
        self.critic = keras.Sequential([keras.Input((5,)), layers.Dense(1)], name="critic")
        self.optimizers = [keras.optimizers.SGD(0.01) for _ in range(2)]
        self.built = True

    def train_step(self, x, wrap=lambda tape: tape):
        with wrap(tf.GradientTape(persistent=True)) as tape:
            score = self.critic(self.maker(x))
            loss = other = tf.reduce_mean(tf.nn.softplus(score))
            if self.are_rivals:
                other = tf.reduce_mean(tf.nn.softplus(-score) + tf.nn.softplus(self.critic(x)))
        parts = zip((self.maker, self.critic), (loss, other), self.optimizers, strict=True)
        for model, target, optimizer in parts:
            optimizer.apply(tape.gradient(target, model.weights), model.weights)
        return {"loss": loss}


@pytest.mark.parametrize("are_rivals", [True, False])
@pytest.mark.parametrize("style", ["fit", "loop"])
def test_only_losses_of_their_own_make_two_networks_rivals(out_dir, style, are_rivals):
    pair, hook = Pair(are_rivals), KerasHook(out_dir, strict=True)
    batches = dataset(12).map(lambda x, y: x)
    if style == "fit":
        pair.compile()
        pair.fit(batches, callbacks=[hook], verbose=0)
    else:
        pair.optimizers = [hook.wrap_optimizer(each) for each in pair.optimizers]
        for x in batches:
            pair.train_step(x, hook.wrap_tape)
    (skipped,) = smhook.check(read(hook), "loss_not_decreasing").skipped
    assert ("GAN" in skipped.reason) == are_rivals


def test_a_smdebug_rule_ends_fit(out_dir):
    class Third(smhook.Rule):
        action_str = '{"name": "stoptraining"}'

        def invoke_at_step(self, step):
            return step == 3

    hook = KerasHook(out_dir, rules=["default", Third], strict=True)
    compiled().fit(dataset(12), callbacks=[hook], verbose=0, shuffle=False)
    trial = read(hook)
    assert (trial.steps(), trial.status) == ([0, 1, 2, 3], "stopped")


def test_histograms_layers_and_the_labels_checksum(out_dir):
    hook, model = KerasHook(out_dir, strict=True), compiled()
    first = model.get_weights()[0]
    fit(model, hook)
    trial = read(hook)
    found = trial.tensor("net/fc1/kernel").histograms()[0]
    assert (found.counts.sum(), found.edges[0]) == (first.size, first.min())
    assert trial.tensor("gradient/net/fc1/kernel").histograms()[0].counts.sum() == first.size
    assert trial.layers()["fc1"].update_ratio > 0 and trial.layers()["fc1"].dead is not None
    assert len(set(values(trial, "probe/batch/labels"))) == 4
