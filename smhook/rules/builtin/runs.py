"""Comparisons between workers and between runs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.reader.trial import Trial, create_trial
from smhook.rules.context import is_training, noted, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Amount
from smhook.rules.probe import FedProbe
from smhook.rules.rule import NetworkRule, SelectingRule
from smhook.rules.table import Table
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.statistics import Array
from smhook.values.step import Step

_COMPARED = ("min", "max", "mean", "std", "l2")
_NOT_COMPARED = (Kind.TIMING, Kind.PROBE, Kind.TABLE)


class ReplicasProbe(FedProbe):
    """The replicated parameters that differed from `worker`'s at a training step, if any."""

    def __call__(
        self, step: OpenStep, mode_step: int, worker: str, differing: Sequence[str]
    ) -> None:
        if self.has_changed(bool(differing), worker if differing else None):
            step.note(names.REPLICAS, step=mode_step, worker=worker, differing=list(differing))


@dataclass(kw_only=True, eq=False)
class ReplicaDivergence(NetworkRule):
    """Ranks that should hold the same weights do not."""

    rtol: Amount = 1e-6

    needs = "several ranks: `health` under PyTorch, or the weights of each"
    all_workers = True

    def start(self) -> None:
        self._first: tuple[int, str, Table] | None = None

    def observe(self, step: Step) -> Iterator[Finding]:
        for data in noted(step, names.REPLICAS):
            self.has_data = True
            yield from self._from_note(step, **data)
        table = self.context.table(step)
        rows = table.layout.of(Kind.WEIGHT, Kind.BIAS)
        # By the time of a last look, the script may have loaded other weights on one rank.
        if not is_training(step) or not len(rows) or names.LAST_LOOK in step.scalars:
            return
        if self._first is None or self._first[0] != step.global_step:
            self._first = (step.global_step, step.worker, table)
            return
        _, worker, other = self._first
        theirs = np.array([other.layout.row.get(table.names[row], -1) for row in rows])
        self.has_data |= any(table.layout.infos[row].shard is None for row in rows[theirs >= 0])
        gaps = np.fmax(
            np.abs(table.rms[rows] - other.rms[theirs]),
            np.abs(table.mean[rows] - other.mean[theirs]),
        ) / np.fmax(table.rms[rows], other.rms[theirs])
        for name, gap in table.where(rows, gaps > self.rtol, gaps).items():
            if step.infos[name].shard is None:
                message = (
                    f"{name} differs between {worker} and {step.worker}, by {gap:.1g} or more."
                )
                yield self._describe(step, message, name)

    def _describe(self, step: Step, message: str, name: str) -> Finding:
        advice = self.context.worded(
            "Start all ranks from the same weights, reduce the gradients across them",
            torch="Call the distributed wrapper and not the module inside it, end each "
            "accumulation outside no_sync()",
        )
        advice += ", and apply every change to the weights on all ranks."
        return self.finding(step, message, advice, severity="error", tensor=name)

    def _from_note(
        self, at: Step, step: int, worker: str, differing: list[str]
    ) -> Iterator[Finding]:
        # The ranks' checksums arrive some steps late. Evaluation in between is not counted.
        began = replace(
            place_of(at), mode_step=step, global_step=at.global_step - at.mode_step + step
        )
        for name in differing:
            message = (
                f"{name} differs between {at.worker} and {worker}; {len(differing)} parameters do."
            )
            yield replace(self._describe(began, message, name), worker=worker)


@dataclass(kw_only=True, eq=False)
class SimilarAcrossRuns(SelectingRule):
    """A tensor differs from the same one, at the same step, in another run."""

    other_trials: Any = ()
    rtol: Amount = 1e-5
    atol: Amount = 1e-8

    needs = "other_trials, with a step and a tensor in common"
    by_default = False

    def start(self) -> None:
        given = self.other_trials
        runs = [given] if isinstance(given, str | os.PathLike | Trial) else given
        trials = [run if isinstance(run, Trial) else create_trial(run) for run in runs]
        self._others = [(trial.path, trial.iter_steps()) for trial in trials]
        self._next: dict[str, Step | None] = {path: next(x, None) for path, x in self._others}

    def observe(self, step: Step) -> Finding | None:
        for path, steps in self._others:
            other = self._next[path]
            while other is not None and other.global_step < step.global_step:
                other = self._next[path] = next(steps, None)
            if other is None or (other.global_step, other.mode) != (step.global_step, step.mode):
                continue
            for name in self._shared(step, other):
                if difference := self._difference(step, other, name):
                    self._others = []  # all that follows differs too
                    message = f"{name} differs from that of {path}: {difference}."
                    advice = "Compare the runs' seeds, data order and settings with `smhook diff`."
                    return self.finding(step, message, advice, tensor=name)
        return None

    def _shared(self, step: Step, other: Step) -> list[str]:
        infos = [step.infos[name] for name in step.specs if name in other.specs]
        infos.sort(key=lambda info: (info.order is None, info.order or 0))
        if self.is_narrowed:
            return [info.name for info in infos if self.is_chosen(info)]
        return [info.name for info in infos if info.kind not in _NOT_COMPARED]

    def _difference(self, step: Step, other: Step, name: str) -> str | None:
        if step.specs[name].shape != other.specs[name].shape:
            return f"its shape is {step.specs[name].shape} against {other.specs[name].shape}"
        ours, theirs = step.value(name), other.value(name)
        if ours is None or theirs is None:
            ours, theirs = _statistics(step, name), _statistics(other, name)
            known = ~(np.isnan(ours) | np.isnan(theirs))
            ours, theirs = ours[known], theirs[known]
        self.has_data |= bool(ours.size)
        if step.specs[name].dtype == "string":
            return None if np.array_equal(ours, theirs) else "its text is another"
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        if np.allclose(ours, theirs, self.rtol, self.atol, equal_nan=True):
            return None
        return f"by up to {np.abs(ours - theirs).max():.3g}"


def _statistics(step: Step, name: str) -> Array:
    return np.array([step.statistic(name, column) for column in _COMPARED], float)
