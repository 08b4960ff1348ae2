import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from smhook.testing import Conformance, Driver
from smhook_jax import Hook, _private, auto
from tests.smhook_jax.support import Net, batch_of, cross_entropy, first_weights

FIRST = first_weights(Net())


def adam(rate):
    return optax.inject_hyperparams(optax.adam)(rate)


def loss_of(params, x, y):
    return cross_entropy(Net().apply({"params": params}, x), y)


def step(optimizers, params, states, batch):
    gradients, params, states = jax.grad(loss_of)(params, *batch), dict(params), list(states)
    for at, (tx, layers) in enumerate(optimizers):
        own, slopes = ({name: tree[name] for name in layers} for tree in (params, gradients))
        updates, states[at] = tx.update(slopes, states[at], own)
        params |= optax.apply_updates(own, updates)
    return params, states


class LinenDriver(Driver):
    hook_class, adapter = Hook, auto.adapter
    tolerance = 1e-5  # the reference runs op by op

    def __init__(self):
        self.params, self.steps, self.compiled = dict(FIRST), 0, {}
        self.optimize([(adam(0.01), ("fc", "out"))])

    def optimize(self, optimizers):
        self.optimizers = optimizers
        self.states = [tx.init({x: FIRST[x] for x in layers}) for tx, layers in optimizers]

    def add_optimizer(self):
        self.optimize([(adam(0.01), ("fc",)), (adam(0.25), ("out",))])
        return True

    def train(self, steps, hook=None):
        if hook not in self.compiled:
            wrapped = [(hook.wrap(tx) if hook else tx, layers) for tx, layers in self.optimizers]
            self.compiled[hook] = jax.jit(functools.partial(step, wrapped))
        for _ in range(steps):
            batch = batch_of(self.steps)
            self.params, self.states = self.compiled[hook](self.params, self.states, batch)
            self.steps += 1

    def reference(self, steps):
        found = []
        for number in range(steps):
            (x, y), params = batch_of(number), self.params
            loss, gradients = jax.value_and_grad(loss_of)(params, x, y)
            hidden = x @ params["fc"]["kernel"] + params["fc"]["bias"]
            scores = np.maximum(hidden, 0) @ params["out"]["kernel"] + params["out"]["bias"]
            found.append({"loss": loss, "fc_output_0": hidden, "Net_output_0": scores})
            for layer in ("fc", "out"):
                for own in ("kernel", "bias"):
                    found[-1][f"{layer}/{own}"] = params[layer][own]
                    found[-1][f"gradient/{layer}/{own}"] = gradients[layer][own]
            self.train(1)
        return found

    def poison(self):
        self.params["out"] = self.params["out"] | {"kernel": self.params["out"]["kernel"] * np.nan}
        return "out"

    def state(self):
        return jax.tree.leaves((self.params, self.states))

    def attachments(self):
        return [getattr(owner, name) for owner, name in self.patched_functions()]

    def patched_functions(self):
        return [
            (_private.pjit, _private.RUN_COMPILED),
            (_private.api, "vjp"),
            (optax.MultiSteps, "update"),
        ]

    def to_tensor(self, array):
        return jnp.asarray(array)


class TestLinen(Conformance):
    driver = LinenDriver
