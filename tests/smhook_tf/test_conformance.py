import keras
import numpy as np
import tensorflow as tf

from smhook_tf import KerasHook
from tests.conformance.driver import Driver
from tests.conformance.suite import Conformance
from tests.smhook_tf.support import BATCH, batch_of, clear_session, compiled, crossentropy, data

DATA = data(12)


class FitDriver(Driver):
    hook_class = KerasHook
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

    def to_tensor(self, array):
        return tf.constant(array)


class TapeDriver(FitDriver):
    def train(self, steps, hook=None):
        model = self.model
        optimizer = hook.wrap_optimizer(model.optimizer) if hook else model.optimizer
        for step in range(self.steps, self.steps + steps):
            x, y = batch_of(DATA, step)
            with hook.wrap_tape(tf.GradientTape()) if hook else tf.GradientTape() as tape:
                loss = crossentropy()(y, model(x))
            optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        self.steps += steps


class TestFit(Conformance):
    driver = FitDriver


class TestTape(Conformance):
    driver = TapeDriver
