"""Rank and world size, from arguments, the framework or the launcher."""

import os

from smhook.cluster.worker import Worker
from smhook.config.settings import Settings


def resolve_worker(settings: Settings, from_framework: Worker | None) -> Worker:
    if settings.world_size is not None:
        return Worker(settings.rank, settings.world_size, "arguments")
    if from_framework is not None:
        return from_framework
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Worker(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "RANK")
    return Worker()
