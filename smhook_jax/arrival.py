"""Storing a step's numbers when they reach the host, which may be some steps later."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smhook.adapter import Array, Blame, Entry, FirstNaN, Kind, OpenStep, Recorder, Signals, names
from smhook_jax.marks import IS_UPDATE
from smhook_jax.measuring import merge
from smhook_jax.probing import Prober
from smhook_jax.stages import HAS_RUN, PARAMETERS, RECORDED_LOSS, Layout, Runs

_NO_LAYERS = "The weights were finite. The hook sees no layer's output in this model."


@dataclass
class Tally:
    """What the stages of one step have brought so far."""

    step: OpenStep
    loss: float | None = None
    gradient_norm: float = 0.0
    is_skipped: bool = False
    sums: list[tuple[list[Entry], Array]] = field(default_factory=list)


class Arrivals:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._signals = Signals(recorder, "float32")
        self._prober, self._first_nan = Prober(recorder), FirstNaN(recorder)

    def store(
        self, tally: Tally, layout: Layout, has_looked: bool, numbers: Array, *samples: Array
    ) -> None:
        step, first = tally.step, len(layout.places)
        named = dict(zip(layout.places, numbers[:first].tolist(), strict=True))
        if not named.pop(HAS_RUN):
            if layout.runs is Runs.UNLESS_SKIPPED:
                self._store_signals(tally, {names.UPDATE_SKIPPED: 1})
                self._look_for_a_nan(tally)
            return
        if layout.runs is Runs.UNLESS_SKIPPED:
            named.setdefault(names.UPDATE_SKIPPED, 0)
        named.pop(RECORDED_LOSS, None)
        if names.LOSS in named:
            loss = named.pop(names.LOSS) / named.get(names.LOSS_SCALE, 1)
            tally.loss = (tally.loss or 0.0) + loss
            self._signals.loss(step, tally.loss)
        last = first + len(layout.checked)
        tally.sums.append((layout.checked, numbers[first:last]))
        if not named.pop(IS_UPDATE, True):  # the optimizer only accumulated the gradients
            return
        self._store_signals(tally, named)
        if has_looked and layout.measured:
            self._statistics(step, layout, numbers[last:], tally.is_skipped)
        if has_looked and Kind.PROBE in step.plan.kinds:
            self._prober.show(step, layout, samples)
        if layout.optimizer is not None and layout.checked:
            self._look_for_a_nan(tally)

    def _store_signals(self, tally: Tally, named: dict[str, float]) -> None:
        """Of several optimizers, the norm is of all their gradients, and any skip counts."""
        for name, value in named.items():
            if name == names.GRADIENT_NORM:
                value = tally.gradient_norm = math.hypot(tally.gradient_norm, value)
            elif name == names.UPDATE_SKIPPED:
                value = tally.is_skipped = tally.is_skipped or bool(value)
            self._signals.store(tally.step, name, value)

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
        if layout.optimizer == 0 and Kind.PROBE in step.plan.kinds:
            sizes = zip(entries, values[:, layout.columns.index("l2")], strict=True)
            moved = [str(x.info.source) for x, l2 in sizes if x.info.kind is Kind.UPDATE and l2]
            self._prober.parameters(step, layout, moved)

    def _look_for_a_nan(self, tally: Tally) -> None:
        loss = tally.loss if tally.loss is not None else tally.step.recorded_loss
        loss_is_bad = loss is not None and not math.isfinite(loss)
        is_bad = loss_is_bad or not (tally.is_skipped or math.isfinite(tally.gradient_norm))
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
