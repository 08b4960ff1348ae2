"""Fault: validation_split takes the last rows, and the rows are sorted by class.

Should say: validation holds classes that training never sees, from the first validation, after
step 35.
Report: https://github.com/keras-team/keras/issues/8346
"""

import keras
from _data import FIXED, digits
from keras import layers

keras.utils.set_random_seed(0)
x, y, held_x, held_y = digits()
if not FIXED:
    by_class = y.argsort(kind="stable")
    x, y = x[by_class], y[by_class]
model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(3e-3), "categorical_crossentropy")
model.fit(x, keras.utils.to_categorical(y), epochs=7, validation_split=0.2, shuffle=True, verbose=0)
print(
    f"RESULT held-out accuracy {(model.predict(held_x, verbose=0).argmax(1) == held_y).mean():.3f}"
)
