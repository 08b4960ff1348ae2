"""Where a recorder's data goes."""

from collections.abc import Callable
from typing import Protocol

from smhook.values.position import Position
from smhook.values.step import Note, Step


class Sink(Protocol):
    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        """Store a part of a step. Parts become visible with the next one that commits."""

    def submit_plain(self, steps: list[Step]) -> None:
        """Store and commit each of these steps, which hold only numbers."""

    def note(self, note: Note) -> None:
        """Store a note."""

    def attach(self, name: str, data: bytes) -> None:
        """Store a file beside this worker's steps."""

    def advance(self, position: Position) -> None:
        """Record how far the job has come, for steps that saved nothing."""
