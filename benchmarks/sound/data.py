"""Toy data. A function that splits returns x, y, x_val, y_val."""

import os
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from sklearn.datasets import load_digits

SEED = int(os.environ.get("SEED", "0"))


def split(x, y, standardize=False):
    x, y = (a.astype("float32" if a.dtype.kind == "f" else "int64") for a in (x, y))
    val, train = np.split(np.random.permutation(len(x)), [len(x) // 5])
    if standardize:
        x = (x - x[train].mean(0)) / x[train].std(0)
    return x[train], y[train], x[val], y[val]


def digits(*shape):
    x, y = load_digits(return_X_y=True)
    return split(x.reshape(-1, *shape) / 16, y)


def prose():
    """Python's reference manual as numbers below 27, where 0 is a space; no paragraph twice."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).lower().split("\n\n"))
    text = "`".join(re.findall("[a-z]+", " ".join(paragraphs)))
    return np.array([ord(letter) - ord("`") for letter in text])


def source_lines():
    """Distinct lines of four standard modules as 16 word numbers (0 pads), with their module."""
    stdlib, modules = Path(sysconfig.get_path("stdlib")), {}
    for label, name in enumerate(["argparse", "tarfile", "_pydecimal", "inspect"]):
        for line in (stdlib / f"{name}.py").read_text("utf-8").lower().splitlines():
            if len(words := tuple(re.findall("[a-z]+", line)[:16])) >= 4:
                modules[words] = label
    ids = {word: i for i, word in enumerate(sorted(set().union(*modules)), 1)}
    x = [[ids[word] for word in words] + [0] * (16 - len(words)) for words in modules]
    return split(np.array(x), np.array(list(modules.values())))


def seasonal_windows():
    """The last 24 hours of a noisy series and the next hour, split by time."""
    hour = np.arange(3000)
    series = np.sin(hour * np.pi / 12) + np.sin(hour * np.pi / 84) / 2 + np.random.randn(3000) / 7
    rows = np.lib.stride_tricks.sliding_window_view(series, 25).astype("float32")
    return rows[:2400, :-1, None], rows[:2400, -1:], rows[2425:, :-1, None], rows[2425:, -1:]


def learnt(error, baseline):
    print(f"RESULT held-out error {error:.4f}, to beat {baseline:.4f}")
    return error < baseline
