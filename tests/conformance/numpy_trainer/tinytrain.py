"""A whole framework that knows nothing of smhook: linear regression by gradient descent."""

import numpy as np


class Model:
    def __init__(self, features):
        self.parameters = {"weight": np.zeros(features), "bias": np.zeros(1)}
        #: Each is called before an update, with the model, predictions, loss and gradients.
        self.callbacks = []

    def fit(self, x, y, steps, rate=0.1):
        for _ in range(steps):
            predictions = x @ self.parameters["weight"] + self.parameters["bias"]
            errors = predictions - y
            gradients = {
                "weight": 2 * x.T @ errors / len(x),
                "bias": 2 * errors.mean(keepdims=True),
            }
            for callback in self.callbacks:
                callback(self, predictions, np.mean(errors**2), gradients)
            for name, gradient in gradients.items():
                self.parameters[name] -= rate * gradient
