"""Storing a step's numbers when they reach the host, which may be some steps later."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smhook.adapter import Array, Blame, Entry, FirstNaN, Kind, OpenStep, Recorder, Signals, names
from smhook.probes import Probes
from smhook_jax.marks import IS_UPDATE
from smhook_jax.measuring import merge
from smhook_jax.stages import PARAMETERS, RECORDED_LOSS, Layout

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "tanh": np.tanh,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}
_NO_LAYERS = "The weights were finite. The hook sees no layer's output in this model."


@dataclass
class Tally:
    """What the stages of one step have brought so far."""

    step: OpenStep
    loss: float | None = None
    sums: list[tuple[list[Entry], Array]] = field(default_factory=list)


class Arrivals:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._signals = Signals(recorder, "float32")
        self._probes, self._first_nan = Probes(recorder), FirstNaN(recorder)

    def store(
        self, tally: Tally, layout: Layout, has_looked: bool, numbers: Array, *samples: Array
    ) -> None:
        step, first = tally.step, len(layout.places)
        named = dict(zip(layout.places, numbers[:first].tolist(), strict=True))
        named.pop(RECORDED_LOSS, None)
        if names.LOSS in named:
            tally.loss = (tally.loss or 0.0) + named.pop(names.LOSS) / named.get(
                names.LOSS_SCALE, 1
            )
            self._signals.loss(step, tally.loss)
        sums, rows = np.split(numbers[first:], [len(layout.checked)])
        tally.sums.append((layout.checked, sums))
        if not named.pop(IS_UPDATE, True):  # the optimizer only accumulated the gradients
            return
        for name, value in named.items():
            self._signals.store(step, name, value)
        if has_looked and layout.measured:
            self._statistics(step, layout, rows, bool(named.get(names.UPDATE_SKIPPED)))
        if has_looked and Probes.due(step):
            self._activations(step, layout, samples)
        if layout.optimizer is not None and layout.checked:
            self._look_for_a_nan(tally, named)

    def _statistics(self, step: OpenStep, layout: Layout, rows: Array, is_skipped: bool) -> None:
        """The script throws away the updates of a step that its loss scaler skips."""
        measured = layout.measured
        kept = [not (is_skipped and entry.info.kind is Kind.UPDATE) for entry, _ in measured]
        entries = [entry for entry, _ in itertools.compress(measured, kept)]
        specs = [facts.spec for _, facts in itertools.compress(measured, kept)]
        values = np.empty((len(specs), 0))
        if layout.columns:
            values = merge(rows.reshape(len(measured), -1)[kept], specs, layout.columns)
        step.statistics(entries, specs, layout.columns, values)
        if layout.optimizer == 0 and Probes.due(step):
            sizes = zip(entries, values[:, layout.columns.index("l2")], strict=True)
            moved = [str(x.info.source) for x, l2 in sizes if x.info.kind is Kind.UPDATE and l2]
            self._parameters(step, layout, moved)

    def _parameters(self, step: OpenStep, layout: Layout, moved: list[str]) -> None:
        """Optax freezes a parameter by giving it updates of exactly 0."""
        if moved and layout.parameters:
            self._probes.parameters(
                step,
                trainable=[entry.name for entry in layout.parameters],
                frozen=(),
                optimized=[*moved, *layout.unused],
                with_gradient=set(moved).difference(layout.unused),
            )

    def _activations(self, step: OpenStep, layout: Layout, samples: Sequence[Array]) -> None:
        for (entry, facts), sample in zip(layout.sampled, samples, strict=True):
            function, info = str(facts.activation), entry.info
            place: dict[str, Any] = {"layer": info.layer, "order": info.order, "model": info.model}
            values = _FUNCTIONS[function](sample.astype(np.float32))
            self._probes.activation(step, entry.name, function, values, -1, **place)

    def _look_for_a_nan(self, tally: Tally, named: dict[str, float]) -> None:
        loss = tally.loss if tally.loss is not None else tally.step.recorded_loss
        loss_is_bad = loss is not None and not math.isfinite(loss)
        is_applied = not named.get(names.UPDATE_SKIPPED)
        is_bad = loss_is_bad or (
            is_applied and not math.isfinite(named.get(names.GRADIENT_NORM, 0))
        )
        if self._first_nan.is_news(is_bad):
            sums = [pair for each in tally.sums for pair in zip(*each, strict=True)]
            self._blame(sums, loss_is_bad).record(tally.step)

    def _blame(self, sums: list[tuple[Entry, Any]], loss_is_bad: bool) -> Blame:
        def of(*kinds: Kind) -> list[tuple[Entry, Any]]:
            return [(entry, np.array(x)) for entry, x in sums if entry.info.kind in kinds]

        outputs = of(Kind.OUTPUT, Kind.PREDICTION)
        bad = [entry for entry, squares in of(Kind.GRADIENT) if not np.isfinite(squares)]
        # With a finite loss, a NaN in the forward pass was masked there, but not on the way back.
        blame = self._first_nan.in_forward_pass(
            of(Kind.BATCH), of(*PARAMETERS), outputs, loss_is_bad
        )
        if blame is not None:
            return blame
        if bad and not loss_is_bad:
            return Blame.on_gradient(bad)
        return Blame("loss", names.LOSS) if outputs else Blame("unknown", detail=_NO_LAYERS)
