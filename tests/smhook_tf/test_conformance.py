import keras
import numpy as np
import tensorflow as tf

from smhook.testing import Conformance, Driver
from smhook_tf import KerasHook, auto
from tests.smhook_tf.support import BATCH, batch_of, clear_session, compiled, crossentropy, data

DATA = data(12)


class FitDriver(Driver):
    hook_class, adapter = KerasHook, auto.adapter
    collections = ("weights", "biases", "gradients", "layers", "outputs")
    tolerance = 1e-5  # the reference runs op by op

    def __init__(self):
        clear_session()  # or the optimizer's name would count up
        self.model = compiled()
        self.model.make_train_function()
        self.steps = 0

    def train(self, steps, hook=None):
        x, y = (each[self.steps * BATCH : (self.steps + steps) * BATCH] for each in DATA)
        self.steps += steps
        self.model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[hook] if hook else [])

    def reference(self, steps):
        model, found = self.model, []
        for step in range(steps):
            x, y = batch_of(DATA, step)
            with tf.GradientTape() as tape:
                hidden = model.layers[0](x)
                scores = model.layers[1](hidden)
                loss = crossentropy()(y, scores)
            gradients = tape.gradient(loss, model.weights)
            values = {"loss": loss, "fc1_output_0": hidden, "net_output_0": scores}
            for variable, gradient in zip(model.weights, gradients, strict=True):
                values |= {variable.path: variable, f"gradient/{variable.path}": gradient}
            found.append({name: np.array(value) for name, value in values.items()})
            model.optimizer.apply(gradients, model.weights)
        return found

    def poison(self):
        layer = self.model.layers[1]
        layer.kernel.assign(layer.kernel * np.nan)
        return layer.name

    def state(self):
        return self.model.get_weights()

    def attachments(self):
        model = self.model
        methods = (keras.Operation.__call__, tf.GradientTape.gradient, keras.Optimizer.apply)
        shadowed = [set(vars(x)) & {"call", "apply"} for x in (model.optimizer, *model.layers)]
        return model.train_function, methods, shadowed

    def reading_functions(self):
        return [
            (tf.raw_ops, "ReadVariableOp"),
            (type(self.model.weights[0].value), "_read_variable_op"),
        ]

    def patched_functions(self):
        return [(keras.Model, "fit"), (tf.GradientTape, "__init__"), (keras.Optimizer, "apply")]

    def to_tensor(self, array):
        return tf.constant(array)


class TapeDriver(FitDriver):
    second = None

    def add_optimizer(self):
        self.second = keras.optimizers.SGD(0.25)
        return True

    def train(self, steps, hook=None):
        model = self.model
        optimizers = list(filter(None, [model.optimizer, self.second]))
        shares = [slice(0, 2), slice(2, None)] if self.second else [slice(None)]
        for optimizer in optimizers if hook else ():
            hook.wrap_optimizer(optimizer)
        for step in range(self.steps, self.steps + steps):
            x, y = batch_of(DATA, step)
            with hook.wrap_tape(tf.GradientTape()) if hook else tf.GradientTape() as tape:
                loss = crossentropy()(y, model(x))
            gradients = tape.gradient(loss, model.weights)
            for optimizer, share in zip(optimizers, shares, strict=True):
                optimizer.apply(gradients[share], model.weights[share])
        self.steps += steps


class TestFit(Conformance):
    driver = FitDriver


class TestTape(Conformance):
    driver = TapeDriver
