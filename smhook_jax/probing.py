"""Showing the probes what a look has brought."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from smhook.adapter import Array, Kind, OpenStep, Recorder, names
from smhook.probes import Probes
from smhook_jax.stages import Layout

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}
#: A compiled step does not show where its data comes from. These libraries do.
_ENVIRONMENTS = ("gymnasium", "gym", "gymnax", "brax", "jumanji", "pgx", "envpool", "dm_env")


class Prober:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._probes = recorder, Probes(recorder)
        #: The models that each optimizer's own loss runs through.
        self._models: dict[int, set[str | None]] = {}
        self._batch_step: OpenStep | None = None

    def parameters(self, step: OpenStep, layout: Layout, moved: list[str]) -> None:
        """Optax freezes a parameter by giving it updates of exactly 0."""
        if moved and layout.parameters:
            self._probes.parameters(
                step,
                trainable=[entry.name for entry in layout.parameters],
                frozen=(),
                optimized=[*moved, *layout.unused],
                with_gradient=set(moved).difference(layout.unused),
            )

    def show(self, step: OpenStep, layout: Layout, samples: Sequence[Array]) -> None:
        inputs: list[Array] = []
        rows = 0
        for (entry, facts), sample in zip(layout.sampled, samples, strict=False):
            function, info = str(facts.activation), entry.info
            if info.kind is Kind.BATCH:
                inputs, rows = [*inputs, sample], rows or facts.spec.shape[0]
                continue
            place: dict[str, Any] = {"layer": info.layer, "order": info.order, "model": info.model}
            values = _FUNCTIONS[function](sample.astype(np.float32))
            self._probes.activation(step, entry.name, function, values, -1, **place)
        # Processes that share a step see one batch, which is no fault of their loaders.
        if inputs and step is not self._batch_step and not self._recorder.worker.rank:
            self._batch_step = step
            self._probes.batch(step, inputs, rows)
        self._show_losses(step, layout, samples)
        self._excuse_loss(step, layout)

    def _show_losses(self, step: OpenStep, layout: Layout, samples: Sequence[Array]) -> None:
        classes: set[int] = set()
        squashed: dict[str, str] = {}
        for facts in layout.compared:
            loss, shape = facts.label.name, facts.spec.shape
            classes.add(shape[-1] if loss.startswith("softmax") else 2)
            if facts.activation is not None and not squashed.get(loss):
                squashed[loss] = facts.activation
        for loss, function in squashed.items():
            self._probes.logits(step, f"optax.{loss}", function or None)
        if len(classes) == 1:
            self._probes.cross_entropy(step, classes.pop())
        if layout.counted is not None:
            scores, labels = (each.astype(np.float32) for each in samples[-2:])
            self._probes.labels(step, labels)
            if layout.counted.label.name.startswith("softmax"):
                self._probes.classes(step, labels, scores)
            elif scores.shape[1:] in ((), (1,)):
                self._probes.classes(step, labels, _FUNCTIONS["sigmoid"](scores))

    def _excuse_loss(self, step: OpenStep, layout: Layout) -> None:
        if layout.serves is not None and names.LOSS in layout.places:
            outputs = [x.info for x, _ in layout.measured if x.info.kind is Kind.PREDICTION]
            self._models[layout.serves] = {info.model for info in outputs}
        # Without Flax, nothing tells which models a loss runs through.
        if len(self._models) > 1 and any(len(each) != 1 for each in self._models.values()):
            self._probes.rivals(step)
        if any(name in sys.modules for name in _ENVIRONMENTS):
            self._probes.moving_loss(step, "choices")
