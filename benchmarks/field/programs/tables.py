"""scikit-learn's data sets, shuffled, scaled and split."""

from typing import NamedTuple

import numpy as np
from sklearn import datasets


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    held_x: np.ndarray
    held_y: np.ndarray

    def tensors(self):
        import torch

        return Split(*map(torch.from_numpy, self))

    def loaders(self, batch_size=32):
        """Batches are all of one size, so that a validation's loss is the mean of theirs."""
        from torch.utils.data import DataLoader, TensorDataset

        x, y, held_x, held_y = self.tensors()
        training = DataLoader(TensorDataset(x, y), batch_size, shuffle=True, drop_last=True)
        return training, DataLoader(TensorDataset(held_x, held_y), 64)

    def accuracy(self, predict):
        """Of a function from a PyTorch batch to its logits."""
        import torch

        with torch.no_grad():
            return np.mean(predict(torch.from_numpy(self.held_x)).argmax(1).numpy() == self.held_y)


def digits(*shape):
    x, y = datasets.load_digits(return_X_y=True)
    return _split((x / 8 - 1).reshape(-1, *shape or [64]), y, 256)


def cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return _split(_standard(x), y, 128)


def diabetes():
    x, y = datasets.load_diabetes(return_X_y=True)
    return _split(_standard(x), _standard(y).astype("float32")[:, None], 64)


def _standard(x):
    return (x - x.mean(0)) / x.std(0)


def _split(x, y, held):
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order].astype("float32"), y[order]
    return Split(x[held:], y[held:], x[:held], y[:held])
