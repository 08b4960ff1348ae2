"""Those who follow a recorder's steps."""

from smhook.capture.open_step import OpenStep
from smhook.config.settings import Settings
from smhook.values.step import Step


class Listener:
    """Follows step boundaries, on the training thread."""

    def attempt_began(self) -> None:
        """The recorder now knows its worker and attempt."""

    def between_steps(self) -> None:
        """The next step is about to be planned."""

    def step_began(self, step: OpenStep) -> None:
        """Nothing is captured yet."""

    def step_finished(self, step: OpenStep) -> None:
        """The update, or the batch, is done. With several optimizers this comes more than once."""

    def step_ending(self, step: OpenStep) -> None:
        """The last chance to add values."""

    def step_ended(self, step: Step) -> None:
        """The step's data, as a reader will see it: in order, but perhaps some steps later.

        Not called for a step that saved nothing. For one with only timings, see `show_timed_steps`.
        """

    def settings_changed(self, settings: Settings) -> None:
        """The configuration file was edited."""

    def attempt_ending(self) -> None:
        """The last chance to add notes and files."""
