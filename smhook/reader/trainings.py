"""A run's journals, sorted into the trainings that they belong to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smhook.cluster.process import this_launch
from smhook.reader.journal import Journal

HYPERPARAMETERS, ENVIRONMENT = "hyperparameters", "environment"


@dataclass(frozen=True)
class TrainingInfo:
    number: int
    #: The numbers of its attempts, which count through the whole run.
    attempts: list[int]
    #: That of its last attempt.
    status: str
    #: The model's and the optimizer's settings, as far as the adapter knows them.
    hyperparameters: Mapping[str, Any]


def sort_into_trainings(journals: Iterable[Journal]) -> dict[str, list[Journal]]:
    """By name, oldest first. Each has its journals by attempt."""
    begun = [x for x in journals if x.header is not None or len(x.rows)]
    begun.sort(key=lambda x: (x.attempt, x.settings.chief != x.worker, x.settings.wall_time))
    leaders: dict[int, Journal] = {}
    trainings: dict[str, list[Journal]] = {}
    for journal in begun:
        # The chief speaks for its ranks. Two jobs that began in an outage may share a number.
        is_alone = journal.header is not None and journal.header.world_size == 1
        leader = journal if is_alone else leaders.setdefault(journal.attempt, journal)
        if not leader.is_void:
            unknown = next(reversed(trainings), "")
            name = leader.header.training if leader.header else unknown
            trainings.setdefault(name, []).append(journal)
    return trainings


def newest_launch(trainings: Mapping[str, Sequence[Journal]]) -> list[str]:
    """Its trainings, by their last attempts. A job that ran beside it gets its own instead."""
    if not trainings:
        return []
    newest = max(trainings.values(), key=lambda journals: journals[-1].attempt)
    chief = next(x for x in newest if x.attempt == newest[-1].attempt)
    theirs = of_launch(trainings, chief.settings.launch)
    own = of_launch(trainings, this_launch())
    began = min(x.settings.wall_time for x in newest if x.settings.launch == chief.settings.launch)
    is_beside = any(
        x.ending is None or x.ending.wall_time > began for name in own for x in trainings[name]
    )
    return own if is_beside else theirs


def of_launch(trainings: Mapping[str, Sequence[Journal]], launch: str) -> list[str]:
    names = [k for k, each in trainings.items() if any(x.settings.launch == launch for x in each)]
    return sorted(names, key=lambda name: trainings[name][-1].attempt)
