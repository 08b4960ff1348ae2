"""Which listeners hear of which events."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from smhook.capture.reporter import Reporter

L = TypeVar("L")
Found = TypeVar("Found")


class Listeners(Generic[L]):
    """The events are the methods of `interface`. One that a listener leaves as it is costs nothing.

    A method that raises is reported once, like any failure of the hook.
    """

    def __init__(self, interface: type[L], reporter: Reporter) -> None:
        self._unheard = {k: method for k, method in vars(interface).items() if k[0] != "_"}
        self._reporter = reporter
        self._all: list[L] = []
        self._muted: set[int] = set()
        #: By event. A hot path tests its list before it builds the arguments.
        self.calls: dict[str, list[Callable[..., Any]]] = {}
        self._list_calls()

    def add(self, listeners: Iterable[L]) -> None:
        self._all += listeners
        self._list_calls()

    def remove(self, listeners: Iterable[L]) -> None:
        leaving = set(map(id, listeners))
        self._all = [each for each in self._all if id(each) not in leaving]
        self._list_calls()

    def clear(self) -> None:
        self.remove(self._all)

    def mute(self, listener: L, muted: bool = True) -> None:
        """Spare each step the calls to a listener that is idle. It still hears of the rest."""
        (self._muted.add if muted else self._muted.discard)(id(listener))
        self._list_calls()

    def find(self, kind: type[Found]) -> Found | None:
        return next((each for each in self._all if isinstance(each, kind)), None)

    def tell(self, event: str, *arguments: object) -> None:
        for call in self.calls[event]:
            try:
                call(*arguments)
            except Exception as error:
                self._reporter.callback_failed(call.__qualname__, error)

    def _list_calls(self) -> None:
        for event, unheard in self._unheard.items():
            self.calls[event] = [
                getattr(listener, event)
                for listener in self._all
                if getattr(type(listener), event) is not unheard
                and not (id(listener) in self._muted and "step" in event)
            ]
