"""Fault: cache() comes after the random augmentation, so it is drawn only once.

Should say: every epoch holds the same augmented images as the first, from step 16.
Report: https://github.com/tensorflow/tensorflow/issues/47755
"""

import keras
import tensorflow as tf
from _data import FIXED, digits, off_centre
from keras import layers

keras.utils.set_random_seed(0)


def shifted(image, label):
    return tf.image.random_crop(tf.pad(image, [[1, 1], [1, 1]]), (8, 8)), label


x, y, held_x, held_y = digits(train=512)
train = tf.data.Dataset.from_tensor_slices((x.reshape(-1, 8, 8), y))
train = (
    train.cache().shuffle(512).map(shifted) if FIXED else train.map(shifted).cache().shuffle(512)
)
model = keras.Sequential(
    [keras.Input((8, 8)), layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy", metrics=["accuracy"])
held_out = off_centre(held_x).reshape(-1, 8, 8), held_y
history = model.fit(
    train.batch(32), epochs=20, validation_data=held_out, shuffle=False, verbose=0
).history
print(f"RESULT validation accuracy {history['val_accuracy'][-1]:.3f}")
