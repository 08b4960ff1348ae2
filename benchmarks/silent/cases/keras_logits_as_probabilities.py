"""Fault: the model gives logits to a loss that takes them for probabilities.

Should say: the outputs of `out` are not probabilities, and from_logits is false, from step 0.
Report: https://github.com/keras-team/keras-hub/pull/1008
"""

import keras
from _data import FIXED, digits
from keras import layers

keras.utils.set_random_seed(0)
x, y, held_x, held_y = digits()
model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10, name="out")]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=FIXED)
model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
history = model.fit(x, y, epochs=6, validation_data=(held_x, held_y), verbose=0).history
print(f"RESULT validation accuracy {history['val_accuracy'][-1]:.3f}")
