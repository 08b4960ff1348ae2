"""What the default hook, rules included, adds to a Keras conv net once tracing is done.

    python benchmarks/overhead_keras.py [--repeats 4]

A plain `fit` and a hooked one take turns, batch by batch, with one compute thread. Each runs 200
steps, two periods of `health`, after the first looks are over. A hooked one ends only when its data
is written. The exit status is 1 if it adds 3%, in wall time or in the CPU time of all threads.
"""

import argparse
import contextlib
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from turns import Turns, compare, two_processes

TARGET = 0.03
FIRST_STEPS, STEPS, BATCH = 60, 200, 64


def conv_net() -> Any:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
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


def batches() -> Any:
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    random = np.random.default_rng(0)
    labels = random.integers(10, size=STEPS * BATCH)
    images = random.normal(size=(10, 28, 28, 1))[labels] / 2
    images += random.normal(size=images.shape)
    data = tf.data.Dataset.from_tensor_slices((images.astype("float32"), labels)).batch(BATCH)
    # A fit ends only when the tuner's thread wakes, and that sleeps ever longer.
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


@contextlib.contextmanager
def prepared() -> Iterator[Callable[[Turns, bool], None]]:
    from keras.callbacks import LambdaCallback

    import smhook_tf

    logging.disable(logging.WARNING)
    # To the hook, a model that has trained without it would begin a new training.
    data, plain, hooked = batches(), conv_net(), conv_net()
    with tempfile.TemporaryDirectory() as folder, smhook_tf.KerasHook(folder, strict=True) as hook:
        # These trace every graph.
        hooked.fit(data.take(FIRST_STEPS), shuffle=False, verbose=0, callbacks=[hook])
        plain.fit(data.take(2), shuffle=False, verbose=0)

        def job(turns: Turns, is_hooked: bool) -> None:
            turn = LambdaCallback(on_train_batch_end=lambda batch, logs: turns.each_step())
            model, callbacks = (hooked, [hook, turn]) if is_hooked else (plain, [turn])
            model.fit(data, shuffle=False, verbose=0, callbacks=callbacks)

        yield job


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=4)
    with two_processes() as pool:
        cost = compare(pool, prepared, parser.parse_args().repeats, steps_in_a_turn=1)
    is_missed = max(cost.share) >= TARGET
    print(
        f"step {1e3 * cost.plain:.1f} ms; added: {cost.share.wall:+.1%} of wall time, "
        f"{cost.share.cpu:+.1%} of CPU time; target {TARGET:.0%}{', missed' * is_missed}"
    )
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
