"""How far the default hook moves a Keras model's weights, against a second plain run.

python benchmarks/identity_keras.py [CASE ...]

The exit status is 1 if any weight differs.
"""

import sys
import tempfile

import keras
import numpy as np
from keras import layers
from turns import two_processes

import smhook_tf

STEPS, BATCH = 30, 8


def conv(x, **options):
    x = layers.Conv2D(8, 3, activation="relu", **options)(x)
    x = layers.Conv2D(8, 3, activation="relu", **options)(layers.MaxPooling2D()(x))
    return layers.Dropout(0.2)(layers.Flatten()(x))


def residual(x):
    x = layers.Conv2D(8, 3, padding="same")(x)
    for _ in range(2):
        y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(x)))
        y = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(y))
        x = layers.ReLU()(layers.Add()([x, y]))
    return layers.GlobalAveragePooling2D()(x)


def transformer(x):
    x = layers.Dense(16)(layers.Reshape((12, 36))(x))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, activation="gelu")(x)))
    return layers.GlobalAveragePooling1D()(x)


def recurrent(x):
    return layers.LSTM(8)(layers.Reshape((12, 36))(x))


def dense(x):
    x = layers.BatchNormalization()(layers.Dense(16, activation="relu")(layers.Flatten()(x)))
    return layers.Dropout(0.2)(x)


#: The body of the model, its optimizer, its dtype policy, and whether XLA compiles it.
CASES = {
    "dense": (dense, "adam", "float32", False),
    "conv": (conv, "adam", "float32", False),
    "conv-sgd": (conv, "sgd", "float32", False),
    "conv-l2": (lambda x: conv(x, kernel_regularizer="l2"), "rmsprop", "float32", False),
    "residual": (residual, "adamw", "float32", False),
    "residual-sgd": (residual, "sgd", "float32", False),
    "transformer-sgd": (transformer, "sgd", "float32", False),
    "transformer": (transformer, "adam", "float32", False),
    "lstm": (recurrent, "adam", "float32", False),
    "conv-bfloat16": (conv, "adam", "mixed_bfloat16", False),
    "conv-float16": (conv, "adam", "mixed_float16", False),
    "conv-xla": (conv, "adam", "float32", True),
    "residual-xla": (residual, "adamw", "float32", True),
    "transformer-xla": (transformer, "adam", "float32", True),
}


def train(case: str, callbacks: list) -> np.ndarray:
    body, optimizer, policy, jit_compile = CASES[case]
    keras.backend.clear_session()
    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(0)
    inputs = keras.Input((12, 12, 3))
    model = keras.Model(inputs, layers.Dense(4, activation="softmax")(body(inputs)))
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=jit_compile)
    random = np.random.default_rng(0)
    x = random.normal(size=(STEPS * BATCH, 12, 12, 3)).astype("float32")
    model.fit(x, random.integers(4, size=len(x)), BATCH, verbose=0, callbacks=callbacks)
    return np.concatenate([weights.ravel() for weights in model.get_weights()])


def differences(case: str) -> tuple[float, float | None]:
    """Of a hooked run, and if that has any, of a second plain one."""
    plain = train(case, [])
    with tempfile.TemporaryDirectory() as folder, smhook_tf.KerasHook(folder, strict=True) as hook:
        hooked = np.abs(train(case, [hook]) - plain).max()
    return hooked, np.abs(train(case, []) - plain).max() if hooked else None


def main(cases: list[str]) -> int:
    print(f"Largest difference from a plain run after {STEPS} steps")
    print(f"{'':16}{'hooked':>10}{'plain again':>14}")
    misses = 0
    with two_processes() as pool:
        for case, (hooked, again) in zip(cases, pool.map(differences, cases), strict=True):
            misses += bool(hooked)
            control = "" if again is None else f"{again:.1g}"
            print(f"{case:16}{hooked:>10.1g}{control:>14}", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(CASES)))
