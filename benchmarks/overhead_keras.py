"""What the default hook, rules included, adds to a Keras conv net once tracing is done.

    python benchmarks/overhead_keras.py [--rounds 20]

Plain and hooked `fit` calls of one model alternate in one process, with one compute thread. Each
is 50 steps, two periods of `health`, and a hooked one ends only when its data is written.
"""

import argparse
import statistics
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import smhook_tf

STEPS, BATCH = 50, 64


def conv_net() -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def batches() -> tf.data.Dataset:
    random = np.random.default_rng(0)
    labels = random.integers(10, size=STEPS * BATCH)
    images = random.normal(size=(10, 28, 28, 1))[labels] / 2
    images += random.normal(size=images.shape)
    return tf.data.Dataset.from_tensor_slices((images.astype("float32"), labels)).batch(BATCH)


def milliseconds_a_step(model: keras.Model, data: tf.data.Dataset, callbacks: list) -> np.ndarray:
    """Wall time, and the processor time of all threads."""
    began = np.array([time.perf_counter(), time.process_time()])
    model.fit(data, shuffle=False, verbose=0, callbacks=callbacks)
    return (np.array([time.perf_counter(), time.process_time()]) - began) * 1000 / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    keras.utils.set_random_seed(0)
    model, data = conv_net(), batches()
    plain, hooked, own = [], [], []
    with tempfile.TemporaryDirectory() as folder, smhook_tf.KerasHook(folder, strict=True) as hook:
        milliseconds_a_step(model, data, [hook])  # traces both graphs
        for _ in range(rounds):
            plain.append(milliseconds_a_step(model, data, []))
            before = hook.recorder.own_seconds
            hooked.append(milliseconds_a_step(model, data, [hook]))
            own.append((hook.recorder.own_seconds - before) * 1000 / STEPS)
    added = 100 * (np.array(hooked) / np.array(plain) - 1)
    step, own_time = np.median(plain, axis=0), statistics.median(own)
    for column, clock in enumerate(("wall", "processor")):
        low, middle, high = np.percentile(added[:, column], [25, 50, 75])
        spread = f"(quartiles {low:+.1f}, {high:+.1f})"
        print(f"{clock:9}  step {step[column]:.1f} ms  added {middle:+.1f}% {spread}")
    print(f"in the hook's callbacks: {own_time:.2f} ms a step, {own_time / step[0]:.1%}")


if __name__ == "__main__":
    main()
