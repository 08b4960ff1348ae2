"""Routers that leave experts without tokens."""

from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.probe import on_host
from smhook.values import names
from smhook.values.statistics import Array


def show_routing(step: OpenStep, name: str, experts: int, chosen: list[Any], **place: Any) -> None:
    """`chosen` are tensors with the numbers of the experts that a mixture's tokens went to."""

    def measure(*arrays: Array) -> None:
        counts = np.bincount(np.concatenate(arrays, axis=None), minlength=experts)
        step.probe(names.EXPERT_CHOICES + name, counts.sum(), **place)
        for expert, share in enumerate(counts / counts.sum()):
            step.probe(f"{names.EXPERT_SHARE}{name}/{expert}", share, **place)

    on_host(step, chosen, measure)
