"""Train a Flax NNX model on scikit-learn's digits twice, once with a fault, and check both runs.

python examples/jax_digits.py runs/digits
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import smhook
import smhook_jax


class Net(nnx.Module):
    def __init__(self, hidden_bias: float, rngs: nnx.Rngs) -> None:
        bias = nnx.initializers.constant(hidden_bias)
        self.hidden = nnx.Linear(64, 32, bias_init=bias, rngs=rngs)
        self.scores = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.scores(nnx.relu(self.hidden(images)))


@nnx.jit
def train_step(model: Net, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array) -> None:
    def loss_of(model: Net) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    optimizer.update(model, nnx.grad(loss_of)(model))


def train(out_dir: Path, hidden_bias: float) -> None:
    digits, random = load_digits(), np.random.default_rng(0)
    images = (digits.data - digits.data.mean()) / digits.data.std()
    model = Net(hidden_bias, nnx.Rngs(0))
    with smhook_jax.Hook(out_dir, overwrite=True) as hook:
        optimizer = nnx.Optimizer(model, hook.wrap(optax.adamw(1e-3)), wrt=nnx.Param)
        for rows in random.integers(len(images), size=(150, 32)):
            train_step(model, optimizer, images[rows], digits.target[rows])


def main(folder: Path) -> None:
    for name, hidden_bias in (("healthy", 0.0), ("faulty", -5.0)):
        train(folder / name, hidden_bias)
        trial = smhook.create_trial(folder / name)
        losses = list(trial.tensor("loss").values(smhook.modes.TRAIN).values())
        print(f"{name}: the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
        for finding in smhook.check(trial).findings:
            print(f"  {finding.rule} at step {finding.step}: {finding.message}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/digits"))
