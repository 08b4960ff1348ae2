"""Fault: pixels are scaled to 0..1 inside an integer array, so all but the brightest become 0.

Should say: the model's inputs are only 0 and 1, and nine tenths are 0, from step 0.
Report: https://github.com/keras-team/keras/issues/255
"""

import keras
import numpy as np
from _data import FIXED, digits
from keras import layers

keras.utils.set_random_seed(0)


def prepared(images):
    stored = (images * 255).astype("uint8").reshape(-1, 8, 8, 1)
    scaled = np.empty_like(stored, dtype="float32" if FIXED else None)
    for index, image in enumerate(stored):
        scaled[index] = image / 255
    return scaled


x, y, held_x, held_y = digits()
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Conv2D(8, 3, activation="relu"),
        layers.Flatten(),
        layers.Dense(10, "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
held_out = prepared(held_x), held_y
history = model.fit(prepared(x), y, epochs=6, validation_data=held_out, verbose=0).history
print(f"RESULT validation accuracy {history['val_accuracy'][-1]:.3f}")
