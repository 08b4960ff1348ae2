import flax.linen as nn
import jax
import numpy as np
import optax

import smhook
from smhook_jax import Hook

TRAIN = smhook.modes.TRAIN
BATCH = 16
_rng = np.random.default_rng(0)
X = _rng.normal(size=(64 * BATCH, 8)).astype(np.float32)
Y = (X @ _rng.normal(size=(8, 4))).argmax(axis=1)


def batch_of(step):
    rows = slice(step % 64 * BATCH, (step % 64 + 1) * BATCH)
    return X[rows], Y[rows]


def cross_entropy(scores, labels):
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4, name="out")(nn.relu(nn.Dense(8, name="fc")(x)))


def first_weights(model):
    return jax.jit(model.init)(jax.random.key(0), X[:BATCH])["params"]


def step_of(model, tx):
    """The usual step, not compiled: it takes and gives `(params, optimizer state)`."""

    def step(state, batch):
        def loss_of(params):
            return cross_entropy(model.apply({"params": params}, batch[0]), batch[1])

        loss, gradients = jax.value_and_grad(loss_of)(state[0])
        updates, inner = tx.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), inner), loss

    return step


def train(model, tx, steps, compile=jax.jit, params=None, batch_of=batch_of):
    params = first_weights(model) if params is None else params
    step, state, losses = compile(step_of(model, tx)), (params, tx.init(params)), []
    for number in range(steps):
        state, loss = step(state, batch_of(number))
        losses.append(loss)
    return state, [float(loss) for loss in losses]


def strict(out_dir, **arguments):
    return Hook(out_dir, strict=True, **arguments)


def values(trial, name, mode=TRAIN):
    return [float(value) for value in trial.tensor(name).values(mode).values()]


def notices(trial):
    return [note.data["message"] for note in trial.notes("notice")]


def as_bytes(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]
