"""Choosing, step by step, between the user's own graph and a twin of it."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from smhook.adapter import HEALTH, Entry, Kind, Plan
from smhook_tf.framework import tf
from smhook_tf.graphs.twin import StepCode, TwinGraph, draws_seeded_noise
from smhook_tf.steps.recording import Recording
from smhook_tf.watching.seen import (
    NUMBERS,
    Role,
    SeenTensor,
    of_first_replica,
    updates_in,
    with_role,
)
from smhook_tf.watching.watch import Watch, unwatched

#: What only the inside of a step can give.
INNER_KINDS = frozenset({Kind.GRADIENT, Kind.INPUT, Kind.OUTPUT, Kind.PREDICTION, Kind.PROBE})
_OF_LOSSES = (Role.LABELS, Role.SCORES)
_FOR_INCIDENTS = (Role.OUTPUT, Role.GRADIENT, Role.INPUT_GRADIENT, Role.OUTPUT_GRADIENT)
_SEEDED_NOISE = (
    "The step draws seeded tf.random noise, which a second graph would draw again. So the "
    "instrumented graph runs on every step, and its noise starts from the seed. With keras.random "
    "and a SeedGenerator, steps that save nothing run the model's own graph."
)


def without_tape_gradients(seen_tensors: Sequence[SeenTensor]) -> list[SeenTensor]:
    """What an optimizer got stands for what the tape gave, if it can be seen."""
    applied = (x for x in with_role(seen_tensors, Role.GRADIENT) if x.context is not None)
    if not any(each.value is not None for each in applied):
        return list(seen_tensors)
    return [x for x in seen_tensors if x.role is not Role.GRADIENT or x.context is not None]


def roots_in(seen_tensors: Sequence[SeenTensor]) -> list[Any]:
    return list(dict.fromkeys(each.context for each in with_role(seen_tensors, Role.OUTPUT)))


class Graphs:
    """One step function has up to three graphs.

    The user's own runs when it can. A full twin returns every tensor that any selected collection
    holds, so schedules never cause a new trace. A lean twin returns only numbers: the gradient
    norm, and a loss that cannot be had otherwise.
    """

    def __init__(
        self, recording: Recording, own: Callable[..., Any], source: StepCode, model: Any = None
    ) -> None:
        self._recording = recording
        self._own = own
        self._source = source
        self._model = model  # that of `fit`, whose batch is taken outside the graph
        self._full: TwinGraph | None = None
        self._lean: TwinGraph | None = None
        self._offered: set[Entry] = set()
        self._kept: set[Entry] = set()
        self._needs: weakref.WeakKeyDictionary[Plan, bool] = weakref.WeakKeyDictionary()
        self._gives_values = self._has_norm = False
        self._gave_up = False
        self._unreported: Exception | None = None
        #: What a step does, without its tensors. Empty until `survey`.
        self.outline: list[SeenTensor] = []
        self.updates: dict[Any, list[Any]] = {}
        self.roots: list[Any] = []
        self.is_noisy = False

    @property
    def is_surveyed(self) -> bool:
        return self._full is not None or self._gave_up

    @property
    def may_be_nested(self) -> bool:
        """Whether the user's graph is known to do the same when another graph calls it."""
        return self._full is not None and not (self._gave_up or self.is_noisy)

    def survey(self, /, *args: Any, **kwargs: Any) -> None:
        """Trace the full twin. Not to be guarded: it runs the user's code, and only once."""
        twin = TwinGraph(self._source, self._choose_selected, self._recording.watch)
        try:
            self.is_noisy = draws_seeded_noise(twin.trace(*args, **kwargs))
        except Exception as error:
            self._gave_up, self._unreported = True, error
            return
        self._full = twin
        self.outline = of_first_replica(twin.traces[-1][0])
        self.updates = updates_in(self.outline)
        self.roots = roots_in(self.outline)
        self._gives_values = bool(with_role(self.outline, Role.GIVEN))
        self._has_norm = bool(with_role(self.outline, Role.GRADIENT_NORM))

    def choose(self, plan: Plan | None, needs_loss: bool) -> TwinGraph | None:
        """The twin to run, or None for the user's graph. Without a plan, only the loss counts."""
        if self._full is None or self._gave_up or not self._recording.writes:
            return None
        needs_tensors = plan is not None and self._needs_tensors(plan)
        if self._recording.traces_incidents and self.updates:
            return self._full
        if self.is_noisy and (self._kept or needs_loss or self._gives_values):
            self._recording.recorder.notice("seeded noise", _SEEDED_NOISE)
            return self._full
        needs_loss = needs_loss and (plan is None or Kind.LOSS in plan.kinds)
        needs_norm = plan is not None and plan.health and bool(self.updates)
        if not (needs_tensors or needs_loss or needs_norm or self._gives_values):
            return None
        # Of a sum over replicas or batches, only the gradients themselves give the norm.
        if needs_tensors or not self._kept or (needs_norm and not self._has_norm):
            return self._full
        if self._lean is None:
            watch = functools.partial(Watch, self._recording.recorder)
            self._lean = TwinGraph(
                self._source, lambda seen: [x.role in NUMBERS for x in seen], watch
            )
        return self._lean

    def run(
        self, twin: TwinGraph | None, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[SeenTensor]]:
        """The step's result, and what was seen. If the twin fails, the user's graph takes over."""
        if twin is not None:
            try:
                result, seen_tensors = twin(*args, **kwargs)
            except Exception as error:
                # A graph that fails as it runs may have updated some variables; XLA's cannot have.
                if isinstance(error, tf.errors.OpError) and not self._source.jit_compile:
                    raise
                self._gave_up, self._unreported = True, error
            else:
                if twin is self._lean:
                    return result, with_role(seen_tensors, *NUMBERS)
                return result, without_tape_gradients(seen_tensors)
        failure, self._unreported = self._unreported, None
        # If the user's graph fails too, the fault was not the twin's, which gets another chance.
        self._gave_up = self._gave_up and failure is None
        with unwatched():
            result = self._own(*args, **kwargs)
        if failure is not None:
            self._gave_up = True
            self._recording.recorder.failed("watching the inside of the step", failure)
        return result, []

    def _needs_tensors(self, plan: Plan) -> bool:
        needs = self._needs.get(plan)
        if needs is None:
            wanted = set(plan.wanted(list(self._offered)))
            if not wanted <= self._kept:  # the selection has grown
                self._full = TwinGraph(self._source, self._choose_selected, self._recording.watch)
            needs = self._needs[plan] = bool(wanted)
        return needs

    def _choose_selected(self, seen: list[SeenTensor]) -> list[bool]:
        recording = self._recording
        selected = set(recording.recorder.selection.names())
        useful = set(without_tape_gradients(seen))
        roles = {*NUMBERS, *_OF_LOSSES * (HEALTH in selected)}
        roles |= {*_FOR_INCIDENTS * recording.traces_incidents}
        in_fit = self._model is not None
        for root in [self._model] if in_fit else roots_in(seen):
            recording.names.survey(root)
        counts: dict[int | None, Counter[object]] = {}
        chosen = []
        for each in seen:
            count = counts.setdefault(each.replica, Counter())
            (entry,) = recording.names.entries_of([each], count, not in_fit)
            if entry is not None and in_fit and entry.info.kind is Kind.BATCH:
                entry = None
            is_selected = entry is not None and not selected.isdisjoint(entry.info.collections)
            if entry is not None:
                self._offered.add(entry)
                if is_selected:
                    self._kept.add(entry)
            chosen.append(each in useful and (is_selected or each.role in roles))
        return chosen
