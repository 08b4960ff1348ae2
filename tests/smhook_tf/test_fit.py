"""What `fit`, `evaluate` and `predict` store."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import smhook_tf
from smhook.adapter import Kind
from smhook_tf import KerasHook, modes
from tests.helpers import notices
from tests.smhook_tf.support import (
    BATCH,
    assert_gradients_made_the_updates,
    assert_same_weights,
    batch_of,
    compiled,
    crossentropy,
    data,
    dataset,
    fit,
    hook_for,
    loss_of,
    read,
    sequential,
    stack,
    values,
)

MIDDLE = (lambda: layers.BatchNormalization(name="bn"), lambda: layers.Dropout(0.5, name="drop"))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__(name="net")
        self.parts = stack(*MIDDLE)

    def call(self, x, training=False):
        for layer in self.parts:
            x = layer(x)
        return x


class OwnStep(Subclassed):
    def __init__(self):
        super().__init__()
        self.mean = keras.metrics.Mean(name="loss")

    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = crossentropy()(y, self(x, training=True))
        variables = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        self.mean.update_state(loss)
        return {"loss": self.mean.result()}


class DecoratedStep(OwnStep):
    @tf.function
    def train_step(self, batch):
        if tf.shape(batch[0])[0] > 0:  # needs AutoGraph
            tf.identity(1)
        return super().train_step(batch)


def functional():
    x = inputs = keras.Input((5,))
    for layer in stack(*MIDDLE):
        x = layer(x)
    return keras.Model(inputs, x, name="net")


def mixed(policy):
    keras.config.set_dtype_policy(policy)
    optimizer = keras.optimizers.SGD(0.1)
    if policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
    return compiled(sequential(*MIDDLE), optimizer)


MODELS = {
    "sequential": lambda: compiled(sequential(*MIDDLE)),
    "lazy": lambda: compiled(keras.Sequential(stack(*MIDDLE), name="net")),
    "functional": lambda: compiled(functional()),
    "subclassed": lambda: compiled(Subclassed()),
    "own step": lambda: compiled(OwnStep()),
    "decorated step": lambda: compiled(DecoratedStep()),
    "eager": lambda: compiled(Subclassed(), run_eagerly=True),
    "eager own step": lambda: compiled(OwnStep(), run_eagerly=True),
    "xla": lambda: compiled(sequential(*MIDDLE), jit_compile=True),
    "blocks": lambda: compiled(sequential(*MIDDLE), steps_per_execution=3),
    "bfloat16": lambda: mixed("mixed_bfloat16"),
    "float16": lambda: mixed("mixed_float16"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_each_step_stores_its_own_values_and_training_is_unchanged(out_dir, kind):
    plain = MODELS[kind]()
    history = fit(plain, batches=12).history
    model = MODELS[kind]()
    hook = hook_for(out_dir, save_config=smhook_tf.SaveConfig(save_interval=1, end_step=4))
    hook.add_collection("health")
    assert fit(model, hook, batches=12).history == history
    assert_same_weights(model, plain)
    trial = read(hook)
    assert notices(trial) == []
    assert trial.tensor("loss").steps() == list(range(12))
    is_exact = "16" not in kind
    kernel = next(name for name in trial.tensor_names(collection="weights") if "fc2" in name)
    for step in range(3):
        x, y = batch_of(data(12), step)
        get = lambda name, step=step: trial.tensor(name).value(step).astype("float32")  # noqa: E731
        np.testing.assert_array_equal(get("net_input_0"), x)
        np.testing.assert_array_equal(get("labels"), y)
        assert get("loss") == pytest.approx(loss_of(trial, step, y), rel=1e-6)
        # A second forward pass would have drawn another dropout mask.
        assert (get("drop_output_0") == 0).any()
        expected = get("drop_output_0") @ get(kernel) + get(kernel.replace("kernel", "bias"))
        np.testing.assert_allclose(get("fc2_output_0"), expected, atol=1e-5 if is_exact else 0.1)
        np.testing.assert_array_equal(get("fc2_input_0"), get("drop_output_0"))
        after = trial.tensor(kernel).value(step + 1)
        np.testing.assert_allclose(after, get(kernel) - 0.1 * get(f"gradient/{kernel}"), atol=1e-6)
        moved = trial.tensor(f"update/{kernel}").reduction_value(step, "l2")
        assert moved == pytest.approx(np.linalg.norm(after - get(kernel)), rel=1e-5)
    mean = next(name for name in trial.tensor_names() if name.endswith("moving_mean"))
    assert not trial.tensor(mean).value(0).any()


def test_the_default_hook_stores_health(out_dir):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    model = compiled(sequential(*MIDDLE), keras.optimizers.Adam(schedule), metrics=["accuracy"])
    hook = KerasHook(out_dir, strict=True)
    hook.set_mode(modes.TRAIN)  # as smdebug's scripts do
    fit(model, hook, batches=14, epochs=2, validation_data=data(2))
    trial = smhook_tf.create_trial(out_dir)  # fit has flushed
    assert trial.tensor("loss").steps(modes.TRAIN) == list(range(28))
    assert trial.tensor("loss").steps(modes.EVAL) == list(range(4))
    assert trial.tensor("accuracy").steps(modes.TRAIN) == list(range(28))
    rates = values(trial, "learning_rate", modes.TRAIN)
    np.testing.assert_allclose(rates, 0.1 * 0.9 ** np.arange(28), rtol=1e-5)
    for name in ("net/fc1/kernel", "gradient/net/fc1/kernel", "update/net/fc2/bias", "bn_output_0"):
        assert trial.tensor(name).steps(modes.TRAIN) == [*range(10), 25, 27]
    infos = {info.name: info for info in trial.infos()}
    gradient = infos["gradient/net/fc2/kernel"]
    assert (gradient.layer, gradient.layer_type) == ("fc2", "Dense")
    assert (gradient.kind, gradient.source) == (Kind.GRADIENT, "net/fc2/kernel")
    orders = [infos[f"{layer}_output_0"].order for layer in ("fc1", "bn", "drop", "fc2")]
    assert orders == sorted(set(orders))
    assert infos["net/bn/gamma"].order == orders[1]
    assert infos["net_output_0"].kind is Kind.PREDICTION
    assert notices(trial) == []


def constant_losses(losses, **options):
    """A model whose loss on each batch is that batch's label."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile("sgd", lambda y, predicted: y + 0 * predicted, **options)
    labels = np.repeat(np.array(losses, "float32"), 2)[:, None]
    return model, {"x": labels * 0, "y": labels, "batch_size": 2, "verbose": 0}


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}])
def test_loss_is_the_batchs_own_and_keras_keeps_its_running_mean(out_dir, options):
    model, arguments = constant_losses([1, 1, 100], **options)
    hook, shown = hook_for(out_dir, "losses"), []
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: shown.append(logs["loss"])
    )
    model.fit(**arguments, shuffle=False, callbacks=[hook, spy])
    assert model.evaluate(**arguments, callbacks=[hook]) == 34
    trial = read(hook)
    assert values(trial, "loss", modes.TRAIN).tolist() == [1, 1, 100]
    assert values(trial, "loss", modes.EVAL).tolist() == [1, 1, 100]
    assert shown[-1] == 34


def test_a_small_loss_is_exact_after_huge_ones(out_dir):
    losses = np.float32([1e9] * 11 + [1e-3, 2e-3])
    model, arguments = constant_losses(losses)
    hook = KerasHook(out_dir, strict=True, rules=[])
    model.fit(**arguments, shuffle=False, callbacks=[hook])
    np.testing.assert_array_equal(values(read(hook), "loss"), losses)


class Stamp(layers.Layer):
    """Notes which trace of the model ran last."""

    def __init__(self):
        super().__init__()
        self.traces = 0
        self.last = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.traces += 1
        self.last.assign(self.traces)
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize("health", [False, True])
def test_steps_that_save_no_tensor_run_the_users_own_graph_or_one_for_the_norm(out_dir, health):
    model = compiled(sequential(Stamp))
    stamp, ran = model.layers[1], []
    fit(model)
    own, function = float(stamp.last), model.train_function
    hook = hook_for(out_dir, "gradients", "layers", every=3, health=health)
    hook.get_collection("health").save_config = smhook_tf.SaveConfig(save_interval=3)
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: ran.append(float(stamp.last))
    )
    fit(model, hook, spy, batches=4)
    fit(model, hook, spy, batches=3)
    full, quiet = own + 1, own + 2 * health
    assert ran == [full, quiet, quiet, full, quiet, quiet, full]
    assert model.train_function is function


@pytest.mark.parametrize("saved", [[0, 5, 9, 10, 19], [13]])
def test_any_step_of_a_block_can_be_saved(out_dir, saved):
    plain = compiled(steps_per_execution=4)
    fit(plain, batches=10, epochs=3)
    model = compiled(steps_per_execution=4)
    schedule = smhook_tf.SaveConfig(save_steps=saved, start_step=100)
    hook = hook_for(out_dir, save_config=schedule)
    fit(model, hook, batches=10, epochs=3)
    assert hook.state_dict()["steps"]["TRAIN"] == 30
    trial = read(hook)
    assert trial.steps(modes.TRAIN) == saved
    for step in saved:
        np.testing.assert_array_equal(trial.inputs(step)[0], batch_of(data(10), step % 10)[0])
    assert_same_weights(model, plain)


@pytest.mark.parametrize("block", [1, 2])
def test_data_of_unknown_length_with_a_short_last_batch(out_dir, block):
    batches = dataset(3).unbatch().take(21).batch(BATCH).filter(lambda x, y: True)
    model, hook = compiled(steps_per_execution=block), hook_for(out_dir)
    model.fit(batches, epochs=2, shuffle=False, verbose=0, callbacks=[hook])
    trial = read(hook)
    assert [len(trial.tensor("fc1_output_0").value(s)) for s in trial.steps()] == [8, 8, 5] * 2
    assert_gradients_made_the_updates(trial)


def test_several_calls_and_a_new_optimizer_carry_on_the_count(out_dir):
    model, hook = compiled(), hook_for(out_dir)
    x, y = data(2)
    fit(model, hook, batches=2)
    model.evaluate(x, y, batch_size=BATCH, verbose=0, callbacks=[hook])
    predicted = model.predict(x, batch_size=BATCH, verbose=0, callbacks=[hook])
    fit(compiled(model, keras.optimizers.SGD(0.1)), hook, batches=2)
    trial = read(hook)
    assert [trial.mode(step).name for step in trial.steps()] == [
        *["TRAIN"] * 2, *["EVAL"] * 2, *["PREDICT"] * 2, *["TRAIN"] * 2,
    ]  # fmt: skip
    np.testing.assert_array_equal(
        np.vstack(values(trial, "net_output_0", modes.PREDICT)), predicted
    )
    np.testing.assert_array_equal(np.vstack(values(trial, "net_input_0", modes.PREDICT)), x)
    assert_gradients_made_the_updates(trial)


def test_predict_in_blocks(out_dir):
    model, hook = compiled(steps_per_execution=2), hook_for(out_dir, every=2)
    x, _ = data(3)
    predicted = model.predict(x, batch_size=BATCH, verbose=0, callbacks=[hook])
    np.testing.assert_array_equal(predicted, model.predict(x, batch_size=BATCH, verbose=0))
    np.testing.assert_array_equal(
        values(read(hook), "fc2_output_0"), predicted.reshape(3, 8, 3)[::2]
    )


def test_optimizer_variables_are_those_the_step_began_with(out_dir):
    model = compiled(optimizer=keras.optimizers.SGD(0.1, momentum=0.9, name="SGD"))
    hook = hook_for(out_dir, "optimizer_variables", "gradients")
    fit(model, hook, batches=2)
    trial = read(hook)
    assert values(trial, "SGD/iteration").tolist() == [0, 1]
    momentum = values(trial, "SGD/net_fc2_bias_momentum")
    expected = [np.zeros(3), -0.1 * trial.tensor("gradient/net/fc2/bias").value(0)]
    np.testing.assert_allclose(momentum, expected, atol=1e-7)


def test_accumulated_batches_are_one_step(out_dir):
    def make():
        return compiled(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))

    plain, model, hook = make(), make(), hook_for(out_dir)
    options = {"batches": 3, "epochs": 2, "validation_data": data(1)}
    fit(plain, **options)
    fit(model, hook, **options)
    trial = read(hook)
    assert trial.steps(modes.TRAIN) == [0, 1, 2]
    assert_gradients_made_the_updates(trial)
    x, y = data(2)
    mean_of_both = float(crossentropy()(y, sequential()(x)))
    assert trial.tensor("loss").value(0) == pytest.approx(2 * mean_of_both)
    assert_same_weights(model, plain)


def test_skipped_updates_are_marked(out_dir):
    keras.config.set_dtype_policy("mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**22)
    hook = KerasHook(out_dir, strict=True, on_finding="stop")
    fit(compiled(optimizer=optimizer), hook, batches=14)
    trial = read(hook)
    skipped, scales = values(trial, "update_skipped"), values(trial, "loss_scale")
    assert len(skipped) == 14 and skipped[0] == 1 and skipped[-1] == 0
    np.testing.assert_array_equal(scales, 2.0 ** (22 - np.cumsum([0, *skipped[:-1]])))
    assert trial.notes("non_finite") == []


class Residual(layers.Layer):
    """Sums and products that Grappler regroups unless their partial results are used."""

    def __init__(self):
        super().__init__(name="residual")
        self.norm = layers.BatchNormalization(name="bn")

    def call(self, x, training=False):
        return self.norm(x, training=training) + x


def test_returning_a_tensor_does_not_change_how_the_graph_rounds(out_dir):
    plain, model, hook = (
        compiled(sequential(Residual)),
        compiled(sequential(Residual)),
        hook_for(out_dir),
    )
    fit(plain, batches=12)
    fit(model, hook, batches=12)
    assert_same_weights(model, plain)
    trial = read(hook)
    parts = values(trial, "bn_output_0") + values(trial, "fc1_output_0")
    np.testing.assert_allclose(values(trial, "residual_output_0"), parts, atol=1e-5)
    assert_gradients_made_the_updates(trial)


class Noise(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


def test_seeded_noise_is_not_drawn_twice(out_dir):
    plain = compiled(sequential(Noise))
    fit(plain, batches=6)
    model = compiled(sequential(Noise))
    hook = hook_for(out_dir, save_config=smhook_tf.SaveConfig(save_steps=[3], start_step=100))
    fit(model, hook, batches=6)
    assert_same_weights(model, plain)
    (notice,) = notices(read(hook))
    assert "seeded tf.random" in notice


def methods_of(classes):
    return [{name: x for name, x in vars(each).items() if callable(x)} for each in classes]


def test_the_model_is_left_as_it_was(out_dir, tmp_path):
    model, hook = compiled(), hook_for(out_dir)
    classes = (keras.Operation, keras.optimizers.Optimizer, tf.GradientTape, keras.metrics.Mean)
    before = methods_of(classes)
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=2)
    fit(model, copy.deepcopy(hook), checkpoint)
    assert methods_of(classes) == before
    saved = keras.saving.load_model(tmp_path / "model.keras")
    for other in (saved, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_weights(other, model)
    fit(other)
    fit(model)
    assert read(hook).steps() == [0, 1, 2, 3]


def test_the_users_own_errors_are_theirs(out_dir):
    model, hook = compiled(), KerasHook(out_dir)
    with pytest.raises(ValueError, match="incompatible"):
        model.fit(*data(features=4), verbose=0, callbacks=[hook])
    fit(model, hook)
    trial = read(hook)
    assert notices(trial) == []
    assert len(trial.tensor("gradient/net/fc1/kernel").steps()) == 4


class OnlyOnce(Stamp):
    def call(self, x):
        if self.traces:
            raise RuntimeError("traced twice")
        return super().call(x)


def test_training_goes_on_when_the_step_cannot_be_traced_again(out_dir):
    model, hook = compiled(sequential(OnlyOnce)), hook_for(out_dir, strict=False)
    fit(model)
    fit(model, hook)
    trial = read(hook)
    assert any("traced twice" in notice for notice in notices(trial))
    assert trial.tensor("loss").steps() == trial.tensor("net/fc1/kernel").steps() == [0, 1, 2, 3]


def test_extra_looks_trace_nothing_and_the_last_step_gets_one(out_dir):
    model, hook, traces = compiled(sequential(Stamp)), KerasHook(out_dir, strict=True), []
    (layer,) = [each for each in model.layers if isinstance(each, Stamp)]

    def between(batch, logs):
        traces.append(layer.traces)
        if batch == 12:  # the model's own graph and its twin have both run by now
            hook.recorder.look_closely(2)

    fit(model, hook, keras.callbacks.LambdaCallback(on_train_batch_end=between), batches=18)
    assert traces[-1] == traces[12] > 0
    assert read(hook).tensor("gradient/net/fc1/kernel").steps() == [*range(10), 13, 14, 17]


def test_a_step_function_of_the_users_own_gets_what_a_callback_sees(out_dir):
    model, arguments = constant_losses([1, 1, 100])
    model.make_train_function()
    inner = model.train_function
    model.train_function = lambda iterator: inner(iterator)
    hook = hook_for(out_dir)
    model.fit(**arguments, shuffle=False, callbacks=[hook])
    trial = read(hook)
    assert values(trial, "loss").tolist() == [1, 1, 100]
    assert trial.tensor_names(collection="weights")
    (notice,) = notices(trial)
    assert "train_function is not the one that Keras made" in notice


@pytest.mark.parametrize("kind", ["plain", "scaled", "accumulated"])
def test_every_step_has_the_norm_of_its_gradients(out_dir, kind):
    def run(folder, *selection):
        keras.utils.set_random_seed(0)
        stack = [layers.Embedding(3, 4), layers.Flatten(), layers.Dense(3)]
        batches = 2 if kind == "accumulated" else 1
        optimizer = keras.optimizers.SGD(
            gradient_accumulation_steps=batches if batches > 1 else None
        )
        if kind == "scaled":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        model = compiled(keras.Sequential([keras.Input((5,), dtype="int32"), *stack]), optimizer)
        x, y = data(13 * batches)
        with KerasHook(folder, include_collections=selection, strict=True) as hook:
            hook.get_collection("gradients").save_config = smhook_tf.SaveConfig(save_interval=1)
            model.fit(x > 0, y, BATCH, shuffle=False, verbose=0, callbacks=[hook])
        return smhook_tf.create_trial(folder)

    whole = run(f"{out_dir}-whole", "gradients")
    gradients = [values(whole, name) for name in whole.tensor_names(collection="gradients")]
    norms = np.sqrt(sum((each.reshape(13, -1) ** 2).sum(axis=1) for each in gradients))
    np.testing.assert_allclose(values(run(out_dir), "gradient_norm"), norms, rtol=1e-5)
