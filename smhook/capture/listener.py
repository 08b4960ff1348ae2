"""The two sides of a Recorder: those who follow its steps, and where its data goes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from smhook.config.settings import Settings
from smhook.model.mode import Position
from smhook.values.step import Note, Step, TimedSteps

if TYPE_CHECKING:
    from smhook.capture.open_step import OpenStep


class Listener:
    """Follows step boundaries, on the training thread. Only overridden methods are called.

    A method that raises is reported once, like any failure of the hook.
    """

    def attempt_began(self) -> None:
        """The recorder now knows its worker and attempt."""

    def between_steps(self) -> None:
        """The next step is about to be planned."""

    def step_began(self, step: "OpenStep") -> None:
        """Nothing is captured yet."""

    def step_finished(self, step: "OpenStep") -> None:
        """The update, or the batch, is done. With several optimizers this comes more than once."""

    def step_ending(self, step: "OpenStep") -> None:
        """The last chance to add values."""

    def step_ended(self, step: Step) -> None:
        """The step's data, as a reader will see it. Not called for a step that saved nothing.

        Nor for one that has only timings, unless `Recorder.show_timed_steps` asked for those.
        """

    def idle_step_passing(self, step: "OpenStep") -> bool:
        """In place of `step_ending` and the next `step_began`, where neither step saves a thing.

        It may add timings and nothing else. False asks for those two calls after all.
        """
        return True

    def settings_changed(self, settings: Settings) -> None:
        """The configuration file was edited."""

    def attempt_ending(self) -> None:
        """The last chance to add notes and files."""


class Sink(Protocol):
    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        """Store a part of a step. Parts become visible with the next one that commits."""

    def submit_timed(self, timed: TimedSteps) -> None:
        """Store and commit each of these steps."""

    def note(self, note: Note) -> None:
        """Store a note."""

    def attach(self, name: str, data: bytes) -> None:
        """Store a file beside this worker's steps."""

    def advance(self, position: Position) -> None:
        """Record how far the job has come, for steps that saved nothing."""
