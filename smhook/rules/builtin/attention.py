"""Attention whose logits run away."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.probe import on_host
from smhook.values import names
from smhook.values.statistics import Array

_MASKED = -1e3  # a row with nothing above this has no key to attend to


def show_attention(
    step: OpenStep, calls: Sequence[tuple[str, Mapping[str, Any]]], rows: list[Any]
) -> None:
    """`calls` has a name and a place, as in TensorInfo, for each call of an attention layer.

    `rows` are tensors whose first axes together run through the calls. For some queries of each
    they have the largest logit, the second largest and the entropy.
    """

    def measure(*arrays: Array) -> None:
        worst: dict[str, tuple[float, float]] = {}
        for (name, _), sample in zip(calls, (x for array in arrays for x in array), strict=True):
            first, second, entropy = sample[np.isfinite(sample[:, 2])].T
            if len(first):
                gaps = first-second
                found = float(max(first.max(), np.median(gaps))), float(entropy.mean())
                worst[name] = max(found, worst.get(name, found))
        places = dict(calls)
        for name, (logit, entropy) in worst.items():
            step.probe(names.ATTENTION_LOGIT + name, logit, **places[name])
            step.probe(names.ATTENTION_ENTROPY + name, entropy, **places[name])

    on_host(step, rows, measure)
