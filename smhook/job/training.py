"""What a training records about itself: its settings, and the trail of its weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from smhook._redaction import redacted
from smhook.capture.backend import fresh_memory
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.job import environment, trail
from smhook.job.trail import Sample, Trail
from smhook.model.mode import Mode
from smhook.reader.trainings import ENVIRONMENT, HYPERPARAMETERS
from smhook.values.statistics import Array, Floats

#: A sample follows the last after this share of the steps so far, and at the latest after so many.
_SPACING, _MOST_STEPS_APART = 0.05, 2000
#: A model that has not trained for this many steps of a new one's is no part of its loop.
ESTABLISHED = 20


class Trainee:
    """What an adapter knows of the model that it trains. Each answer is optional."""

    def weights(self) -> Mapping[str, Any]:
        """The trainable tensors, under names that are the same whenever the script runs."""
        return {}

    def flat(self, tensor: Any) -> Any:
        """One of those as a vector that can be sliced."""
        return tensor.reshape(-1)

    def samples(self, tensors: Sequence[Any], count: int) -> Sequence[Any]:
        """Up to so many values of each, evenly spread: a vector for each, or one matrix."""
        return [x[:: max(x.shape[0] // count, 1)][:count] for x in map(self.flat, tensors)]

    def updates(self) -> Any | None:
        """The optimizer's count of updates, as a number or a tensor. None if it keeps none."""
        return None

    def hyperparameters(self) -> Mapping[str, object]:
        """What may tell this training from the others of a sweep."""
        return {}

    def runtime(self) -> Mapping[str, object]:
        """Its devices, and what else of the framework's state changes a result, as JSON data."""
        return {}


class Training(Listener):
    """Follows the training that the hook is recording, through all its attempts."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.trainee = Trainee()
        self.trail = Trail()
        #: Its name in the run, once an attempt has begun.
        self.name: str | None = None
        #: Called at each update; and once, when an earlier model has had its chance to train.
        self.on_update: Callable[[], None] | None = None
        self.on_established: Callable[[], None] | None = None
        self._first_step: int | None = None
        self._next_sample = 0
        self._noted = 0
        self._is_described = False

    @property
    def steps(self) -> int:
        """How many training steps it has finished under this hook."""
        first = self._first_step
        return 0 if first is None else self._recorder.position.mode_steps[Mode.TRAIN] - first

    def values(self, names: Sequence[str], trainee: Trainee | None = None) -> Floats:
        """The weights of these names as a trail holds them, now. This waits for the device."""
        backend = self._recorder.backend
        present, picked = _pick(trainee or self.trainee, names)
        return _as_row(names, present, backend.fetch(backend.snapshot(picked, fresh_memory)))

    def updates(self) -> int | None:
        """This may wait for the device."""
        return None if (updates := self.trainee.updates()) is None else int(updates)

    def is_copied_by(self, trainee: Trainee) -> bool:
        return self.trail.nearest(self.values(self.trail.names, trainee)) is not None

    def was_reset(self) -> bool:
        """Whether the model has been given weights that this training did not make."""
        return self.trail.was_left(self.values(self.trail.names), self._recorder.position.trained)

    def conclude(self) -> None:
        """Called while the model is still at hand: its final weights may well be trained on."""
        self.describe()
        self._recorder.commits.commit_all()  # samples may still be on their device
        if self.trail.samples and self._recorder.scope is Scope.ALL:
            step = self._recorder.position.trained
            values = self.values(self.trail.names)
            if step > self.trail.samples[-1].train_step and not self.trail.was_left(values, step):
                self._add(Sample(step, self.updates(), values))

    def attempt_began(self) -> None:
        self._next_sample = self._noted = 0
        self._is_described = False
        if self._first_step is None:
            self._first_step = self._recorder.position.trained
        if self._recorder.scope is Scope.ALL:
            self._recorder.guard("describing the environment", self._note_environment)()

    def _note_environment(self) -> None:
        runtime = {"workers": self._recorder.worker.world_size, **self.trainee.runtime()}
        self._recorder.store_note(ENVIRONMENT, **environment.describe(runtime))

    def step_began(self, step: OpenStep) -> None:
        if step.mode_step < self._next_sample or step.mode is not Mode.TRAIN:
            return
        if not self._is_described and self.steps:
            self.describe()
        if self.on_established is not None and self.steps >= ESTABLISHED:
            self.on_established()
        if self._saves_nothing(step) and (self._is_described or self.steps):
            return
        number = step.mode_step
        self._next_sample = number + 1 + min(int(number * _SPACING), _MOST_STEPS_APART)
        names = self.trail.names = self.trail.names or _spread(list(self.trainee.weights()))
        present, picked = _pick(self.trainee, names)
        if present:
            updates = self.trainee.updates() if self.steps else None
            count = [updates] if self._recorder.backend.owns(updates) else []

            def add(*arrays: Array) -> None:
                values = _as_row(names, present, arrays[: len(picked)])
                counted = arrays[-1] if count else updates
                self._add(Sample(number, None if counted is None else int(counted), values))

            step.on_host([*picked, *count], add)

    def step_finished(self, step: OpenStep) -> None:
        if self.on_update is not None and step.mode is Mode.TRAIN:
            self.on_update()

    def describe(self) -> None:
        """Record the hyperparameters, once."""
        if not self._is_described and self._recorder.scope is Scope.ALL:
            given = self.trainee.hyperparameters()
            plain = {k: x if type(x) in (int, float) else redacted(x) for k, x in given.items()}
            if plain:
                self._is_described = True
                self._recorder.store_note(HYPERPARAMETERS, **plain)

    def _saves_nothing(self, step: OpenStep) -> bool:
        """Such a step copies nothing. A rank that never writes needs its trail all the same."""
        return not step.plan.kinds and self._recorder.scope is Scope.ALL

    def _add(self, sample: Sample) -> None:
        self.trail.samples.append(sample)
        if self._recorder.scope is Scope.ALL:
            self._recorder.store_note(trail.NOTE, **self.trail.to_note(self._noted))
            self._noted = len(self.trail.samples)


def _spread(names: list[str]) -> list[str]:
    places = np.linspace(0, len(names) - 1, min(len(names), trail.TENSORS))
    return [names[round(place)] for place in places]


def _pick(trainee: Trainee, names: Sequence[str]) -> tuple[list[str], Sequence[Any]]:
    """The names that it has, and their samples."""
    weights = trainee.weights() if names else {}
    present = [name for name in names if name in weights]
    return present, trainee.samples([weights[name] for name in present], trail.VALUES_EACH)


def _as_row(names: Sequence[str], present: Sequence[str], arrays: Sequence[Array]) -> Floats:
    row = np.full((len(names), trail.VALUES_EACH), np.nan, np.float32)
    places: list[Any] = list(map(names.index, present))
    with np.errstate(over="ignore"):
        places = places if arrays[1:] else [places]  # one array has them all
        for place, array in zip(places, arrays, strict=False):
            row[place, : array.shape[-1]] = array.real
    return row.ravel().astype(np.float64)
