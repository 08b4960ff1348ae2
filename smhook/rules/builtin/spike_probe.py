"""Keeps the recent steps' gradient norms, and notes what is known when the loss or norm jumps.

Each note says which step it is `of`. Those of one step and worker are read as one.
"""

import io
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from smhook.capture.looks import Allowance
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.rules.builtin import spike_evidence as evidence
from smhook.rules.builtin.spike_signs import STRETCH, SURGE, Climb, stands_out
from smhook.rules.context import is_training
from smhook.values import names
from smhook.values.spread import LAG, Jump, Spread
from smhook.values.statistics import Floats
from smhook.values.step import Step

_RING, _LOOKS = 32, 3
_STEPS_FOR_A_SPIKE = 2000


#: A step's global number and that within its mode, its parameters, and their gradients' norms.
_Norms = tuple[int, int, Sequence[Any], Floats]


class SpikeProbe:
    """`name_of` gives a parameter's name and its layer's. Every rank has one, and may write.

    A calm step only appends to lists: any arithmetic would find the processor's caches cold.
    """

    def __init__(self, recorder: Recorder, name_of: Callable[[Any], tuple[str, str]]) -> None:
        self._recorder, self._name_of = recorder, name_of
        self._spread = Spread()
        self._climb: Climb[int] = Climb()
        #: The steps and losses that those two have yet to see, and how many may wait.
        self._waiting: list[tuple[int, float]] = []
        self._room = STRETCH
        #: A loss within the margin of the floor is no spike.
        self._floor, self._margin = math.inf, math.inf
        #: The latest steps; and one in 16 of those before, for a slow climb.
        self._ring: deque[_Norms] = deque(maxlen=_RING)
        self._sparse: deque[_Norms] = deque(maxlen=_RING)
        self._looks: deque[Step] = deque(maxlen=8)
        self._high_norm = 0.0
        self._allowance = Allowance(_STEPS_FOR_A_SPIKE)
        #: The step of the last spike that was noted, and the size of its jump.
        self._noted = (-math.inf, 0.0)
        #: By step, what its norms are wanted for: the step that a spike or a climb is of.
        self._awaited: dict[int, int] = {}
        #: The step of a spike for which the adapter should call `weights`, before its next update.
        self.wants_weights: int | None = None

    def is_calm(self, loss: float) -> bool:
        """Whether this loss would surely be no spike."""
        return loss - self._floor <= self._margin

    def loss(self, step: OpenStep, loss: float) -> Jump | None:
        """Once for each update. If it returns a jump, the adapter should call `batch`."""
        self._waiting.append((step.global_step, loss))
        if loss < self._floor:
            self._floor = loss
        if loss - self._floor <= self._margin and len(self._waiting) < self._room:
            return None
        self._catch_up(step)
        spread, now = self._spread, step.global_step
        if not math.isfinite(loss) or spread.count < STRETCH:
            return None
        if not (stands_out(jump := spread.latest, spread.first) and self._is_news(now, jump.size)):
            return None
        self._await_norms(step, now)
        self.wants_weights = now
        if self._recorder.scope is Scope.ALL:
            self._recorder.look_closely(_LOOKS)
        step.note(names.SPIKE, of=now, loss=list(jump), first_loss=spread.first)
        return jump

    def batch(self, step: OpenStep, **facts: Any) -> None:
        step.note(names.SPIKE, of=step.global_step, **facts)

    def norms(self, step: OpenStep, parameters: Sequence[Any], values: Floats) -> None:
        """Each parameter's gradient norm. This may come late, and on any thread."""
        self._ring.append((step.global_step, step.mode_step, parameters, values))
        if self._awaited and (of := self._awaited.pop(step.global_step, None)) is not None:
            self._note_norms(step, of, step.global_step)

    def step_ended(self, step: Step) -> None:
        if step.blocks and is_training(step):
            self._looks.append(replace(step, tensors={}))
        if (norm := step.scalars.get(names.GRADIENT_NORM, math.nan)) <= self._high_norm:
            self._high_norm *= 0.98
        elif math.isfinite(norm):
            # The loss of this rank may not have jumped, or not enough to stand out.
            surges = norm > SURGE * self._high_norm and len(self._ring) > STRETCH
            if surges and self._recorder.scope is Scope.ALL and self._is_news(step.global_step, 0):
                self.wants_weights = step.global_step
            self._high_norm = norm

    def weights(
        self, step: OpenStep, rate: float, measure: Callable[[], Mapping[str, float]]
    ) -> None:
        """`measure` gives each parameter's l2 norm, as this rank stores it."""
        of, self.wants_weights = self.wants_weights, None
        if of is None:
            return
        if of < step.global_step:
            self._note_norms(step, of, of)
        looks = [each for each in self._looks if each.global_step < of]
        changed = looks and evidence.rescaled_weights(measure(), step.mode_step, rate, looks)
        if changed:
            step.note(names.SPIKE, of=of, weights=changed)

    def _catch_up(self, step: OpenStep) -> None:
        spread, climb, waiting, self._waiting = self._spread, self._climb, self._waiting, []
        for place, loss in waiting:
            if math.isfinite(loss):
                spread.add(loss)
                if climb.add(loss, place=place):
                    self._end_stretch(step)
        self._room, self._floor = STRETCH - spread.count % STRETCH, spread.floor
        self._margin = 1.8 * spread.rise  # it takes twice the rise, which fades slowly

    def _end_stretch(self, step: OpenStep) -> None:
        spread, began = self._spread, self._climb.began
        self._sparse.extend(list(self._ring)[-1:])
        if self._climb.has_climbed(spread.first, spread.jitter) and began is not None:
            self._climb = Climb()
            if self._recorder.scope is Scope.ALL and self._allowance.take(step.global_step):
                self._await_norms(step, began)

    def _is_news(self, now: int, size: float) -> bool:
        """The steps that follow a spike are part of it, unless they are far worse."""
        then, noted = self._noted
        if (now - then <= LAG and size <= 2 * noted) or not self._allowance.take(now):
            return False
        self._noted = (now, size)
        return True

    def _await_norms(self, step: OpenStep, of: int) -> None:
        with self._recorder.commits.lock:
            if self._ring and self._ring[-1][0] == step.global_step:
                self._note_norms(step, of, step.global_step)
            else:
                self._awaited[step.global_step] = of

    def _note_norms(self, step: OpenStep, of: int, last: int) -> None:
        """Of the steps up to `last`. For a climb that is later than `of`."""
        known = [*self._sparse, *self._ring] if of < last else list(self._ring)
        by_step = {x[0]: x for x in known if x[0] <= last and np.isfinite(x[3]).all()}
        if last not in by_step:
            return
        kept, spread = [by_step[each] for each in sorted(by_step)], Spread()
        parameters, norms = self._table(kept)
        for whole in np.linalg.norm(norms, axis=1).tolist():
            spread.add(whole)
        layers = list(dict.fromkeys(layer for _, layer in parameters))
        place = {layer: column for column, layer in enumerate(layers)}
        squares = np.zeros((len(layers), len(kept)))
        np.add.at(squares, [place[layer] for _, layer in parameters], norms.T**2)
        steps = [each[1] for each in kept]
        usual = sum(each < of for each in by_step) if of < last else len(kept) - LAG
        facts: dict[str, Any] = {"norm": list(spread.latest), "is_climb": of < last}
        if usual > 1:
            facts["layers"] = evidence.moved_layers(layers, steps, np.sqrt(squares.T), usual)
            was_frozen = ~squares[:, : len(kept) // 4].any(axis=1)
            facts["thawed"] = bool(squares[was_frozen, -1].any()) and of == last
            is_usual, is_on = np.median(squares[:, :usual], axis=1) > 0, squares[:, -1] > 0
            facts["swapped"] = bool((is_usual > is_on).any() and (is_on > is_usual).any())
        if self._recorder.scope is Scope.ALL:
            file, facts["ring"] = io.BytesIO(), f"spike-{of}-norms.npz"
            np.savez(file, steps=steps, parameters=[x for x, _ in parameters], norms=norms)
            self._recorder.attach(facts["ring"], file.getvalue())
        step.note(names.SPIKE, of=of, **facts)

    def _table(self, kept: Sequence[_Norms]) -> tuple[list[tuple[str, str]], Floats]:
        """A row for each step, with 0 for a parameter that had no gradient."""
        lists = {id(parameters): parameters for _, _, parameters, _ in kept}
        columns: dict[tuple[str, str], int] = {}
        places = {
            key: [columns.setdefault(self._name_of(x), len(columns)) for x in parameters]
            for key, parameters in lists.items()
        }
        norms = np.zeros((len(kept), len(columns)))
        for row, (_, _, parameters, values) in zip(norms, kept, strict=True):
            row[places[id(parameters)]] = values
        return list(columns), norms
