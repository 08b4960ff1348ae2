"""Keeps the recent steps' gradient norms, and notes what is known when the loss or norm jumps.

Each note says which step it is `of`. Those of one step and worker are read as one.
"""

import io
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.looks import Allowance
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.rules.builtin import spike_evidence as evidence
from smhook.rules.builtin.spike_signs import SURGE, Climb, stands_out
from smhook.rules.context import is_training
from smhook.values import names
from smhook.values.spread import LAG, Jump, Spread
from smhook.values.statistics import Floats
from smhook.values.step import Step

_RING, _LOOKS = 32, 3
_FEWEST_STEPS = 16
_STEPS_FOR_A_SPIKE = 2000


class _Norms(NamedTuple):
    global_step: int
    step: int
    parameters: Sequence[Any]
    values: Floats


class SpikeProbe:
    """`name_of` gives a parameter's name and its layer's. Every rank has one, and may write."""

    def __init__(self, recorder: Recorder, name_of: Callable[[Any], tuple[str, str]]) -> None:
        self._recorder, self._name_of = recorder, name_of
        self._loss, self._norm = Spread(), Spread()
        self._climb: Climb[int] = Climb()
        #: The latest steps; and one in 16 of those before, for a slow climb.
        self._ring: deque[_Norms] = deque(maxlen=_RING)
        self._sparse: deque[_Norms] = deque(maxlen=_RING)
        self._looks: deque[Step] = deque(maxlen=4)
        self._rate = 0.0
        self._allowance = Allowance(_STEPS_FOR_A_SPIKE)
        #: For the loss and for the norm: the step that was last noted, and its value.
        self._noted: dict[Spread, tuple[int, float]] = {}
        #: By step, what its norms are wanted for: the step that a spike or a climb is of.
        self._awaited: dict[int, int] = {}
        #: The step of a spike for which the adapter should call `weights`, before its next update.
        self.wants_weights: int | None = None

    def loss(self, step: OpenStep, loss: float) -> Jump | None:
        """Once for each update. If it returns a jump, the adapter should call `batch`."""
        if not math.isfinite(loss):
            return None
        spread, climb, now = self._loss, self._climb, step.global_step
        size = spread.add(loss)
        is_full = climb.add(loss, place=now)
        if is_full and climb.has_climbed(spread.first, spread.jitter) and climb.began is not None:
            self._climb = Climb()
            if self._recorder.scope is Scope.ALL and self._allowance.take(now):
                self._await_norms(step, climb.began)
        if size <= 2 * spread.rise or spread.count < _FEWEST_STEPS:
            return None
        if not (stands_out(spread.latest, spread.first) and self._is_news(spread, now, size)):
            return None
        self._await_norms(step, now)
        self.wants_weights = now
        if self._recorder.scope is Scope.ALL:
            self._recorder.look_closely(_LOOKS)
        step.note(names.SPIKE, of=now, loss=list(spread.latest), first_loss=spread.first)
        return spread.latest

    def batch(self, step: OpenStep, **facts: Any) -> None:
        step.note(names.SPIKE, of=step.global_step, **facts)

    def norms(self, step: OpenStep, parameters: Sequence[Any], values: Floats) -> None:
        """Each parameter's gradient norm. This may come late, and on any thread."""
        ring, spread, now = self._ring, self._norm, step.global_step
        norm = math.sqrt(np.dot(values, values))
        if not math.isfinite(norm) or (ring and ring[-1].global_step == now):
            return
        ring.append(_Norms(now, step.mode_step, parameters, values))
        if not spread.count % 16:
            self._sparse.append(ring[-1])
        spread.add(norm)
        if now in self._awaited:
            self._note_norms(step, self._awaited.pop(now))
        elif (
            norm > SURGE * (spread.level + spread.rise)
            and spread.count >= _FEWEST_STEPS
            and self._recorder.scope is Scope.ALL
            and self._is_news(spread, now, norm)
        ):
            self._note_norms(step, now)
            self.wants_weights = now

    def step_ended(self, step: Step) -> None:
        self._rate = step.scalars.get(names.LEARNING_RATE, self._rate)
        if step.blocks and is_training(step):
            self._looks.append(replace(step, tensors={}))

    def weights(self, step: OpenStep, measure: Callable[[], Mapping[str, float]]) -> None:
        """`measure` gives each parameter's l2 norm, as this rank stores it."""
        of, self.wants_weights = self.wants_weights, None
        looks = [each for each in self._looks if of is not None and each.global_step < of]
        changed = looks and evidence.rescaled_weights(measure(), step.mode_step, self._rate, looks)
        if changed:
            step.note(names.SPIKE, of=of, weights=changed)

    def _is_news(self, spread: Spread, now: int, size: float) -> bool:
        """The steps that follow a spike are part of it, unless they are far worse."""
        then, noted = self._noted.get(spread, (-math.inf, 0.0))
        if (now - then <= LAG and size < 2 * noted) or not self._allowance.take(now):
            return False
        self._noted[spread] = (now, size)
        return True

    def _await_norms(self, step: OpenStep, of: int) -> None:
        with self._recorder.commits.lock:
            if self._ring and self._ring[-1].global_step == step.global_step:
                self._note_norms(step, of)
            else:
                self._awaited[step.global_step] = of

    def _note_norms(self, step: OpenStep, of: int) -> None:
        is_climb, kept = of < step.global_step, list(self._ring)
        if is_climb:
            kept = [x for x in self._sparse if x.global_step < kept[0].global_step] + kept
        parameters, norms = self._table(kept)
        layers = list(dict.fromkeys(layer for _, layer in parameters))
        place = {layer: column for column, layer in enumerate(layers)}
        squares = np.zeros((len(layers), len(kept)))
        np.add.at(squares, [place[layer] for _, layer in parameters], norms.T**2)
        steps = [each.step for each in kept]
        usual = sum(x.global_step < of for x in kept) if is_climb else len(kept) - LAG
        facts: dict[str, Any] = {"norm": list(self._norm.latest)}
        if usual > 1:
            facts["layers"] = evidence.moved_layers(layers, steps, np.sqrt(squares.T), usual)
            was_frozen = ~squares[:, : len(kept) // 4].any(axis=1)
            facts["thawed"] = bool(squares[was_frozen, -1].any())
        if self._recorder.scope is Scope.ALL:
            file, facts["ring"] = io.BytesIO(), f"spike-{step.global_step}-norms.npz"
            np.savez(file, steps=steps, parameters=[x for x, _ in parameters], norms=norms)
            self._recorder.attach(facts["ring"], file.getvalue())
        step.note(names.SPIKE, of=of, **facts)

    def _table(self, kept: Sequence[_Norms]) -> tuple[list[tuple[str, str]], Floats]:
        """A row for each step, with 0 for a parameter that had no gradient."""
        lists = {id(each.parameters): each.parameters for each in kept}
        columns: dict[tuple[str, str], int] = {}
        places = {
            key: [columns.setdefault(self._name_of(x), len(columns)) for x in parameters]
            for key, parameters in lists.items()
        }
        norms = np.zeros((len(kept), len(columns)))
        for row, each in zip(norms, kept, strict=True):
            row[places[id(each.parameters)]] = each.values
        return list(columns), norms
