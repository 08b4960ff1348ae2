"""Fault: images and masks are listed from two folders in different orders, and then paired.

Should say: the targets are unrelated to the inputs, from step 0, so the model learns only the
average mask.
Report: https://github.com/keras-team/keras/issues/7702
"""

import keras
import numpy as np
from _data import FIXED, digits
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
clean = digits()[0].reshape(-1, 8, 8, 1)
images = (clean + rng.normal(0, 0.2, clean.shape)).astype("float32")
masks = (clean > 0.5).astype("float32")
listed = masks[:1280] if FIXED else masks[rng.permutation(1280)]

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(8, 3, padding="same", activation="relu"),
        layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(1e-2), "binary_crossentropy")
model.fit(images[:1280], listed, epochs=7, validation_split=0.2, verbose=0)
found, true = model.predict(images[1280:], verbose=0) > 0.5, masks[1280:] > 0.5
print(f"RESULT held-out intersection over union {(found & true).sum() / (found | true).sum():.3f}")
