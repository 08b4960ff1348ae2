"""Fault: a regression ends in a ReLU, which passes no gradient where its input is negative.

Should say: layer `out` gives 0 for about half of the rows, whose targets are negative, from step 0.
Report: https://github.com/ProteomicsML/ProteomicsML/pull/203
"""

import keras
from _data import FIXED
from keras import layers
from sklearn.datasets import make_friedman1
from sklearn.metrics import r2_score

keras.utils.set_random_seed(0)
x, y = make_friedman1(2400, noise=0.5, random_state=0)
x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
model = keras.Sequential(
    [
        keras.Input((10,)),
        layers.Dense(64, "relu"),
        layers.Dense(1, None if FIXED else "relu", name="out"),
    ]
)
model.compile(keras.optimizers.Adam(5e-3), "mse")
model.fit(x[:2048], y[:2048], epochs=5, validation_data=(x[2048:], y[2048:]), verbose=0)
print(f"RESULT validation R2 {r2_score(y[2048:], model.predict(x[2048:], verbose=0)):.3f}")
