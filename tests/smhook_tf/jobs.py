"""Trainings that test_processes.py runs, each in a process of its own."""

import contextlib
import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import smhook
from smhook_tf import KerasHook
from tests.smhook_tf.support import (
    BATCH,
    assert_same_weights,
    batch_of,
    compiled,
    crossentropy,
    data,
    fit,
    hook_for,
    sequential,
)


def train(strategy, hook, style, arrays):
    with strategy.scope():
        model, optimizer = sequential(), keras.optimizers.SGD(0.1)
        optimizer.build(model.weights)
    wraps_parts = hook and style != "function"
    if wraps_parts:
        hook.wrap_optimizer(optimizer)

    def on_replica(x, y):
        with hook.wrap_tape(tf.GradientTape()) if wraps_parts else tf.GradientTape() as tape:
            loss = tf.reduce_sum(crossentropy(reduction=None)(y, model(x))) / BATCH
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    def step(batch):
        return strategy.experimental_local_results(strategy.run(on_replica, args=batch))[0]

    if style != "eager":
        step = tf.function(step)
    if hook and style == "function":
        step = hook.wrap_step(step)
    losses = []
    with hook or contextlib.nullcontext(), contextlib.suppress(smhook.StopTraining):
        for index in range(len(arrays[0]) // BATCH):

            def share(replica, index=index):
                halves = (np.split(each, 2) for each in batch_of(arrays, index))
                return tuple(tf.constant(x[replica.replica_id_in_sync_group]) for x in halves)

            losses.append(float(step(strategy.experimental_distribute_values_from_function(share))))
    return {"losses": losses, "weights": [each.tolist() for each in model.get_weights()]}


def mirrored(folder):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        plain, model = compiled(), compiled()
    fit(plain, batches=3)
    with hook_for(folder / "fit") as hook:
        fit(model, hook, batches=3)
    assert_same_weights(model, plain)
    for style in ("function", "eager"):
        hooked = train(strategy, hook_for(folder / style), style, data(3))
        assert hooked == train(strategy, None, style, data(3))


def worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    role = strategy.cluster_resolver.task_type
    is_chief, broken = role == "chief", data(12)
    broken[0][2 * BATCH] = np.nan
    # The chief changes graphs after the third step, while its peer stays on one.
    early = {"save_config": smhook.SaveConfig(save_interval=1, end_step=3)}
    cases = {
        "plain": lambda path: None,
        "all": lambda path: hook_for(path, include_workers="all", **early),
        "chief only": lambda path: hook_for(path, **early) if is_chief else None,
        "embedded": lambda path: hook_for(path, **early),
        "stop": lambda path: KerasHook(path, on_finding="stop"),
        "stop alone": lambda path: KerasHook(path, on_finding="stop") if is_chief else None,
    }
    results = {}
    for name, make in cases.items():
        style = "embedded" if name == "embedded" else "function"
        arrays = broken if "stop" in name else data(5)
        results[name] = train(strategy, make(folder / name), style, arrays)
    (folder / f"{role}.json").write_text(json.dumps(results))


def other_backend(folder):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="fc")], name="net")
    labels = np.float32([[1], [1], [100]])
    with hook_for(folder) as hook:
        hook.add_collection("health")
        optimizer = hook.wrap_optimizer(keras.optimizers.Adam())
        model.compile(optimizer, lambda y, predicted: y + 0 * predicted)
        model.fit(labels, labels, batch_size=1, shuffle=False, verbose=0, callbacks=[hook])
        model.predict(labels, verbose=0, callbacks=[hook])


def small_losses(folder):
    """Each batch's loss is its label. The later ones vanish in a float32 total."""
    labels = np.float32([[3e6], [9e-4], [7e-4]])

    class OwnStep(keras.Sequential):
        def compute_metrics(self, *args, **kwargs):
            logs = super().compute_metrics(*args, **kwargs)
            return logs | {"twice": 2 * logs["loss"]}

    def run(route, hooks):
        keras.utils.set_random_seed(0)
        kind = OwnStep if route == "own step" else keras.Sequential
        model, shown = kind([keras.Input((1,)), keras.layers.Dense(1)]), []
        stop = keras.ops.stop_gradient
        model.compile("sgd", lambda y, predicted: y + (predicted - stop(predicted)))
        if keras.backend.backend() == "tensorflow":
            model.train_function = tf.function(lambda data: model.train_step(next(data)))
            model.test_function = tf.function(lambda data: model.test_step(next(data)))
        keep = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: shown.append(dict(logs))
        )
        data = {"x": labels * 0 + 1, "y": labels, "batch_size": 1, "verbose": 0}
        if route == "on batch":
            for hook in hooks:
                hook.register_model(model)
            shown += [model.train_on_batch(y[None] * 0 + 1, y[None]) for y in labels]
        else:
            model.fit(**data, shuffle=False, callbacks=[keep, *hooks, keep])
            shown.append(model.evaluate(**data, callbacks=hooks))
        assert "update_state" not in vars(model.metrics[0])
        return shown, [each.tobytes() for each in model.get_weights()]

    routes = {"tensorflow": ["fit", "own step"], "jax": ["fit", "on batch"]}
    for route in routes.get(keras.backend.backend(), ["fit", "own step", "on batch"]):
        with KerasHook(folder / route, strict=True) as hook:
            assert run(route, [hook]) == run(route, []), route


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
