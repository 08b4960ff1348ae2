"""The zoo's Keras trainings."""

from functools import partial

import keras
import numpy as np
from keras import layers, optimizers

import smhook_tf
from benchmarks.zoo import data as datasets
from benchmarks.zoo.case import fault, healthy, in_mid_run


def mlp(depth=2, activation="relu", last=None, special=None, **options):
    """`special` are options for the layer fc2 alone."""
    hidden = [
        layers.Dense(
            48, activation, name=f"fc{n}", **options | (special if n == 2 and special else {})
        )
        for n in range(1, depth + 1)
    ]
    return [*hidden, layers.Dense(10, last, name="head")]


def conv(rescales=False):
    return [
        *([layers.Rescaling(1 / 255)] if rescales else []),
        layers.Conv2D(8, 3, activation="relu", name="conv"),
        layers.BatchNormalization(momentum=0.8),
        layers.Flatten(),
        layers.Dropout(0.2),
        layers.Dense(10, name="head"),
    ]


def fit(
    out_dir,
    seed,
    model=mlp,
    change=None,
    optimizer=None,
    epochs=5,
    from_logits=True,
    tamper=None,
    onset=0,
):
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    data = datasets.load("digits", seed)
    data = change(data) if change else data
    net = keras.Sequential([keras.Input(data.x.shape[1:]), *model()], name="net")
    usual = (partial(optimizers.Adam, 2e-3), partial(optimizers.SGD, 0.05, 0.9), optimizers.RMSprop)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits)
    net.compile((optimizer or usual[seed % 3])(), loss)
    with smhook_tf.KerasHook(out_dir) as hook:
        options = {"validation_data": data[2:], "validation_batch_size": 180, "verbose": 0}

        def plant(batch, logs):
            if tamper and int(net.optimizer.iterations) == onset:
                tamper(net)

        planted = keras.callbacks.LambdaCallback(on_train_batch_begin=plant)
        net.fit(data.x, data.y, 48, epochs, callbacks=[planted, hook], **options)


def with_a_nan(data):
    data.x[len(data.x) // 2, 5] = np.nan
    return data


def warm_cosine():
    return optimizers.AdamW(optimizers.schedules.CosineDecay(0.0, 110, 0.0, "rate", 5e-3, 40))


images = partial(datasets.as_images, channels_last=True)
pixels = partial(images, scale=255)
constant, normal = keras.initializers.Constant, keras.initializers.RandomNormal
ok, bad = partial(healthy, train=fit), partial(fault, train=fit)

CASES = [
    ok("softmax_output", model=partial(mlp, last="softmax"), from_logits=False, epochs=15),
    ok("conv", model=conv, change=images),
    ok("rescaling_layer", model=partial(conv, rescales=True), change=pixels),
    ok(
        "frozen_and_warm_up",
        model=partial(mlp, special={"trainable": False}),
        optimizer=warm_cosine,
    ),
    bad("nan_in_batch", "exploding_tensor", change=with_a_nan),
    bad(
        "negative_bias",
        "dead_relu in fc2",
        model=partial(mlp, special={"bias_initializer": constant(-5)}),
    ),
    bad(
        "saturated_tanh",
        "saturated_activation in fc1",
        model=partial(mlp, 2, "tanh", kernel_initializer=normal(0, 3)),
    ),
    bad(
        "deep_sigmoid",
        "vanishing_gradient in fc1",
        model=partial(mlp, 10, "sigmoid"),
        optimizer=optimizers.SGD,
    ),
    bad("rate_too_high", "weight_update_ratio", optimizer=partial(optimizers.Adam, 1.0)),
    bad("softmax_twice", "double_softmax in head", model=partial(mlp, last="softmax")),
    bad(
        "memorises_noise",
        "overfit",
        change=datasets.few_and_noisy,
        optimizer=partial(optimizers.Adam, 0.02),
        epochs=40,
    ),
    *in_mid_run(
        bad(
            "dies",
            "dead_relu in fc2",
            epochs=14,
            tamper=lambda net: net.get_layer("fc2").bias.assign(np.full(48, -99.0)),
        )
    ),
]
