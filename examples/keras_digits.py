"""Train a small conv net on scikit-learn's digits twice, once with a fault, and check both runs.

python examples/keras_digits.py runs/digits
"""

import sys
from pathlib import Path

import keras
from keras import layers
from sklearn.datasets import load_digits

import smhook
import smhook_tf


def train(out_dir: Path, hidden_bias: float) -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images = (digits.images[..., None] - digits.images.mean()) / digits.images.std()
    bias = keras.initializers.Constant(hidden_bias)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(8, 3, activation="relu", name="conv"),
            layers.Flatten(),
            layers.Dense(32, activation="relu", bias_initializer=bias, name="hidden"),
            layers.Dense(10, activation="softmax", name="scores"),
        ],
        name="net",
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    with smhook_tf.KerasHook(out_dir, overwrite=True) as hook:
        model.fit(
            images, digits.target, epochs=3, validation_split=0.2, verbose=0, callbacks=[hook]
        )


def main(folder: Path) -> None:
    for name, hidden_bias in (("healthy", 0.0), ("faulty", -5.0)):
        train(folder / name, hidden_bias)
        trial = smhook.create_trial(folder / name)
        losses = list(trial.tensor("loss").values(smhook.modes.TRAIN).values())
        print(f"{name}: the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
        for finding in smhook.check(trial).findings:
            print(f"  {finding.rule} at step {finding.step}: {finding.message}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/digits"))
