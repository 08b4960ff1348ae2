"""A run's profile in a few numbers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from smhook.exceptions import SMHookError
from smhook.model.mode import Mode, as_mode
from smhook.profiler import stored
from smhook.profiler.phases import PHASE_NAMES
from smhook.profiler.reading import loaded_batches, read_columns
from smhook.reader.trial import Trial, create_trial
from smhook.values.statistics import Floats
from smhook.values.step import Step

#: Each batch of events is a read of its own, so a long run is summarised from a spread of them.
_MOST_BATCHES_READ = 100


class NoProfile(SMHookError, LookupError):
    """The run has no profiled step."""


@dataclass(frozen=True)
class Spread:
    """A time for each step or batch. `share` is its sum over that of the whole."""

    median_ms: float
    p95_ms: float
    mean_ms: float
    total_secs: float
    share: float

    @classmethod
    def of(cls, seconds: Floats, whole: Floats) -> "Spread":
        median, p95 = (1000 * np.percentile(seconds, [50, 95])).tolist()
        total = float(seconds.sum())
        return cls(
            median, p95, 1000 * total / len(seconds), total, total / (float(whole.sum()) or 1)
        )


@dataclass(frozen=True)
class Times:
    """Phases that the framework cannot tell apart are left out of `phases`, and are in `other`."""

    steps: int
    step: Spread
    phases: Mapping[str, Spread]


@dataclass(frozen=True)
class Breakdown(Times):
    """The times of all workers' steps together, and what else the profiler recorded."""

    mode: str
    #: "device" where the times are an accelerator's, else "host".
    clock: str
    #: Why each phase that is missing could not be told apart.
    not_measured: Mapping[str, str]
    workers: Mapping[str, Times]
    #: The time to load a batch, and the part of it in collate; None with no `load_batch` event.
    load_batch: Spread | None
    collate: Spread | None
    #: By worker, the median of each column of the system samples; a GPU's as "gpu0_<column>".
    system: Mapping[str, Mapping[str, float]]
    #: Closed windows: section, first_step, last_step, start_time, files, worker and attempt.
    windows: Sequence[Mapping[str, Any]]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def breakdown(run: Trial | str | os.PathLike[str], mode: Mode | str | None = None) -> Breakdown:
    """Where the time of the steps in `mode` went: by default TRAIN, or all if none trained.

    Raises NoProfile if no such step was profiled.
    """
    trial = run if isinstance(run, Trial) else create_trial(run)
    if not trial.has_tensor(stored.STEP):
        raise NoProfile(
            f"{trial.path} has no profile. Record one with profile=True or SMHOOK_PROFILE=1."
        )
    for chosen in (Mode.TRAIN, Mode.GLOBAL) if mode is None else (as_mode(mode),):
        read = {worker: _seconds(trial, chosen, worker) for worker in trial.workers()}
        seconds = {worker: matrix for worker, (matrix, _) in read.items() if len(matrix)}
        if seconds:
            break
    else:
        raise NoProfile(f"{trial.path} has no profiled {chosen.name} step.")
    processes = trial.notes(stored.PROCESS_NOTE)
    not_measured = dict(processes[-1].data["not_measured"]) if processes else {}
    overall = _times(np.concatenate(list(seconds.values())), not_measured)
    most = max(_MOST_BATCHES_READ // len(seconds), 2)
    batches = {worker: _spread_of_batches(trial, worker, most) for worker in seconds}
    loading, collating = loaded_batches([step for steps in batches.values() for step in steps])
    return Breakdown(
        **vars(overall),
        mode=chosen.name,
        clock="device" if any(on_device for _, on_device in read.values()) else "host",
        not_measured=not_measured,
        workers={worker: _times(matrix, not_measured) for worker, matrix in seconds.items()},
        load_batch=Spread.of(loading, loading) if len(loading) else None,
        collate=Spread.of(collating, loading) if len(loading) else None,
        system={worker: _system(steps) for worker, steps in batches.items()},
        windows=[
            {**note.data, "worker": note.worker, "attempt": note.attempt}
            for note in trial.notes(stored.WINDOW_NOTE)
        ],
    )


def _seconds(trial: Trial, mode: Mode, worker: str) -> tuple[Floats, bool]:
    """A row of phases for each profiled step, and whether any are an accelerator's."""
    count = len(PHASE_NAMES)
    names = [*stored.TIMES[:count], stored.ON_DEVICE, stored.START]
    steps, values = trial.table(names, ["max"], worker=worker)
    seconds, awaits_device = values[:, :count, 0], values[:, count, 0] == 1
    in_mode = np.ones(len(steps), bool)
    if mode is not Mode.GLOBAL:  # a table in a mode has no global steps, but starts are unique
        in_mode = np.isin(values[:, -1, 0], trial.table([stored.START], ["max"], mode, worker)[1])
    names = [*stored.DEVICE_TIMES[:count], stored.DEVICE_STEP]
    late = trial.table(names, ["max"], worker=worker)[1][:, :, 0]
    late = late[np.isin(late[:, count], steps[in_mode])]
    if len(late):
        return np.concatenate([seconds[in_mode & ~awaits_device], late[:, :count]]), True
    return seconds[in_mode], False


def _times(seconds: Floats, not_measured: Iterable[str]) -> Times:
    whole = seconds.sum(axis=1)
    phases = {
        name: Spread.of(column, whole)
        for name, column in zip(PHASE_NAMES, seconds.T, strict=True)
        if name not in not_measured or column.any()
    }
    return Times(len(whole), Spread.of(whole, whole), phases)


def _spread_of_batches(trial: Trial, worker: str, most: int) -> list[Step]:
    """Up to `most` of the steps that hold events or samples."""
    held = trial.table([stored.BATCH], ["max"], worker=worker)[0].tolist()
    stride = -(-len(held) // most) or 1
    return [next(trial.iter_steps(worker=worker, start=start)) for start in held[::stride]]


def _system(steps: list[Step]) -> dict[str, float]:
    series = read_columns(steps, stored.SYSTEM)
    del series["time"]
    gpus = read_columns(steps, stored.GPUS)
    for index in np.unique(gpus["index"]).tolist():
        for column in stored.COLUMNS[stored.GPUS][2:]:
            series[f"gpu{index:.0f}_{column}"] = gpus[column][gpus["index"] == index]
    known = {name: values[np.isfinite(values)] for name, values in series.items()}
    return {name: float(np.median(values)) for name, values in known.items() if len(values)}
