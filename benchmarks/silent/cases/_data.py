"""Data for the cases, as NumPy arrays. Nothing is downloaded."""

import sys

import numpy as np
from sklearn.datasets import load_digits

FIXED = sys.argv[1:] == ["fixed"]


def digits(train=1408):
    """Training images and labels, then held-out ones. An image is 64 pixels in 0..1."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = (pixels[order] / 16).astype("float32"), labels[order]
    return x[:train], y[:train], x[1408:], y[1408:]


def off_centre(images):
    """Each image moved by up to a pixel each way, as those that a model meets in use are."""
    moves = np.random.default_rng(1).integers(3, size=(len(images), 2))
    padded = np.pad(images.reshape(-1, 8, 8), [(0, 0), (1, 1), (1, 1)])
    moved = [padded[i, top : top + 8, left : left + 8] for i, (top, left) in enumerate(moves)]
    return np.reshape(moved, images.shape)


def sentences(count, length, vocabulary, first=0):
    """Rows of tokens from `first` up, in which each token has two likely successors."""
    rng, size = np.random.default_rng(0), vocabulary - first
    successors = np.stack([rng.permutation(size), rng.permutation(size)])
    tokens = [rng.integers(size, size=count)]
    while len(tokens) < length:
        tokens.append(successors[rng.choice(2, count, p=[0.8, 0.2]), tokens[-1]])
    return np.stack(tokens, 1) + first
