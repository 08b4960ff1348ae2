"""Which listeners hear of which events."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from smhook.capture.listener import Listener
from smhook.capture.reporter import Reporter
from smhook.config.settings import Settings

L = TypeVar("L", bound=Listener)

_EVENTS = [name for name in vars(Listener) if not name.startswith("_")]
_OF_EVERY_STEP = ("between_steps", "step_began", "step_finished", "step_ending")


class Dispatcher(Reporter):
    """Only the methods that a listener overrides are called, so the others cost a step nothing."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._listeners: list[Listener] = []
        self._calls: dict[str, list[Callable[..., object]]] = {event: [] for event in _EVENTS}
        self._muted: set[int] = set()
        #: How many listeners must hear of a step that saves nothing.
        self._followers = 0
        self._shown_timed_steps: set[int] = set()

    def add_listeners(self, listeners: Iterable[Listener]) -> None:
        self._listeners += listeners
        self._list_calls()

    def mute(self, listener: Listener, muted: bool = True) -> None:
        """Spare each step the calls to a listener that is idle. It still hears of the rest."""
        (self._muted.add if muted else self._muted.discard)(id(listener))
        self._list_calls()

    def show_timed_steps(self, listener: Listener, shown: bool) -> None:
        """Have `step_ended` called for steps that hold only timings too, at some cost."""
        (self._shown_timed_steps.add if shown else self._shown_timed_steps.discard)(id(listener))

    def _list_calls(self) -> None:
        self._calls = {
            event: [
                getattr(listener, event)
                for listener in self._listeners
                if getattr(type(listener), event) is not getattr(Listener, event)
                and not ("step" in event and id(listener) in self._muted)
            ]
            for event in _EVENTS
        }
        self._followers = len(self._hearers(*_OF_EVERY_STEP) - self._hearers("idle_step_passing"))

    def _hearers(self, *events: str) -> set[int]:
        calls: list[Any] = [call for event in events for call in self._calls[event]]
        return {id(call.__self__) for call in calls}

    def shut_down(self) -> None:
        """Do nothing from now on, and let go of the listeners, which may hold the model."""
        self.active = False
        self._listeners.clear()
        self._list_calls()

    def listener(self, kind: type[L]) -> L | None:
        return next((each for each in self._listeners if isinstance(each, kind)), None)

    def _tell(self, event: str, *arguments: object) -> None:
        for call in self._calls[event]:
            try:
                call(*arguments)
            except Exception as error:
                self.callback_failed(call.__qualname__, error)
