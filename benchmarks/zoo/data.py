"""The zoo's data, all of it installed already.

Digits, wine, breast cancer and diabetes are the public data sets that scikit-learn bundles. The
text is the Python language reference, from the standard library.
"""

import functools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


@functools.cache
def _bundled(name: str) -> tuple[np.ndarray, np.ndarray]:
    from sklearn import datasets

    return getattr(datasets, f"load_{name}")(return_X_y=True)


def load(name: str, seed: int, raw: bool = False) -> Data:
    """A shuffled split. Unless `raw`, pixels are from 0 to 1 and other features standardised."""
    x, y = _bundled(name)
    if not raw:
        x = x / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)
    if name == "diabetes":
        y = (y if raw else (y - y.mean()) / y.std()).astype(np.float32)[:, None]
    order = np.random.default_rng(seed).permutation(len(x))
    train, test = np.split(order, [len(x) * 4 // 5])
    x = x.astype(np.float32)
    return Data(x[train], y[train], x[test], y[test])


def as_images(data: Data, channels_last: bool = False, scale: float = 1.0) -> Data:
    shape = (-1, 8, 8, 1) if channels_last else (-1, 1, 8, 8)
    return data._replace(x=scale * data.x.reshape(shape), x_test=scale * data.x_test.reshape(shape))


def shuffled_labels(data: Data) -> Data:
    return data._replace(y=np.random.default_rng(0).permutation(data.y))


def few_and_noisy(data: Data) -> Data:
    """96 examples, a third of them with a wrong label."""
    y = data.y[:96].copy()
    y[::3] = (y[::3] + np.arange(32) % data.y.max() + 1) % (data.y.max() + 1)
    return data._replace(x=data.x[:96], y=y)


def one_class_rare(data: Data, share: float) -> Data:
    """Two classes: a `share` of the examples, all eights, against the rest."""
    eights, rest = np.flatnonzero(data.y == 8), np.flatnonzero(data.y != 8)
    kept = np.sort([*eights[: int(share * len(rest))], *rest])
    return Data(data.x[kept], (data.y[kept] == 8) * 1, data.x_test, (data.y_test == 8) * 1)


def batches(count: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """Indices for ever, reshuffled in each epoch, whose last batch may be short."""
    random = np.random.default_rng(seed)
    while True:
        yield from np.split(random.permutation(count), range(size, count - 1, size))


@functools.cache
def text() -> str:
    return "\n".join(topics[name] for name in sorted(topics))


def characters() -> np.ndarray:
    return np.frombuffer(text().encode("ascii", "ignore"), np.uint8).astype(np.int64)


def lines() -> tuple[list[str], np.ndarray]:
    """Lines of the text, labelled by whether they are indented, as code and lists are."""
    found = [line for line in text().splitlines() if len(line.split()) > 3]
    return [line.strip() for line in found], np.array([line[0] == " " for line in found], np.int64)
