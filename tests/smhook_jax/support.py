import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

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


FIRST = jax.device_get(first_weights(Net()))


def by_hand(params, x, y):
    """The loss, the hidden layer's output and the first kernel's gradient, in NumPy."""
    fc, out = (jax.tree.map(np.float64, params[name]) for name in ("fc", "out"))
    hidden = x @ fc["kernel"] + fc["bias"]
    odds = np.exp(np.maximum(hidden, 0) @ out["kernel"] + out["bias"])
    chances, truth = odds / odds.sum(axis=1, keepdims=True), np.eye(4)[y]
    slope = x.T @ ((chances - truth) / len(x) @ out["kernel"].T * (hidden > 0))
    return -np.log(chances[truth > 0]).mean(), hidden, slope


def assert_first_step(trial, with_layers=True):
    loss, hidden, slope = by_hand(FIRST, *batch_of(0))
    expected = {"fc/kernel": FIRST["fc"]["kernel"], "gradient/fc/kernel": slope}
    expected["update/fc/kernel"] = -0.1 * slope
    if with_layers:
        expected["fc_output_0"] = hidden
    assert values(trial, "loss")[0] == pytest.approx(loss, rel=1e-5)
    for name, array in expected.items():
        found = [trial.tensor(name).reduction_value(0, x, TRAIN) for x in ("l2", "std", "max")]
        assert found == pytest.approx([np.linalg.norm(array), array.std(), array.max()], rel=1e-4)
