"""Inside the script's processes: giving each adapter its hook."""

import logging
import threading
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from smhook import hook as hooks
from smhook._messages import log, printable
from smhook.adapter import Adapter
from smhook.capture.reporter import Reporter
from smhook.hook import BaseHook
from smhook.job.ending import watch_exit
from smhook.job.order import ADAPTERS, Order, report

_UNSEEN = (logging.FileHandler, logging.NullHandler)


class _Hooks:
    """One hook for each framework and thread that trains, until the script makes one of its own."""

    def __init__(self, order: Order) -> None:
        self.undo: list[Callable[[], None]] = []
        self._order = order
        self._made: dict[tuple[type[BaseHook], threading.Thread], BaseHook] = {}
        self._making = threading.RLock()
        self._is_making = False
        self._script_has_own = False
        hooks.creation_watchers.append(self._saw)
        log.addFilter(self._show_finding)

    def make(self, hook_class: type[BaseHook], **extra: Any) -> BaseHook | None:
        if self._script_has_own:
            return None
        with self._making:
            key = (hook_class, threading.current_thread())
            if key not in self._made:
                self._made[key] = self._make(hook_class, extra)
            return self._made[key]

    def _make(self, hook_class: type[BaseHook], extra: dict[str, Any]) -> BaseHook:
        arguments, kinds = self._order.arguments | extra, [kind for kind, _ in self._made]
        if kinds and kinds[0] is not hook_class:  # two frameworks' steps do not share an axis
            arguments["out_dir"] = f"{arguments['out_dir'].rstrip('/')}-{hook_class.framework}"
        if hook_class in kinds:
            arguments |= {"overwrite": False, "resume": False}
        self._is_making, Reporter.script_has_hook = True, False
        try:
            return hook_class(**arguments)
        finally:
            self._is_making = False

    def _saw(self, hook: BaseHook) -> None:
        is_copy = any(hook.out_dir == made.out_dir for made in self._made.values())
        if is_copy and not self._is_making:
            return
        report(self._order.reports, "run" if self._is_making else "own", hook.out_dir)
        if not self._is_making:
            self._script_has_own = True
            while self.undo:
                self.undo.pop()()
            for made in self._made.values():
                made.close()
            Reporter.script_has_hook = True

    def _show_finding(self, record: logging.LogRecord) -> bool:
        """In full, as the verdict would, which then leaves it out unless it went to a file."""
        finding = getattr(record, "finding", None)
        handlers = [*log.handlers[1:], *logging.getLogger().handlers]
        is_seen = not handlers or not all(isinstance(x, _UNSEEN) for x in handlers)
        if finding is not None and is_seen:
            record.msg, record.args = "smhook: " + "\n".join(map(printable, finding.lines)), ()
            report(self._order.reports, "shown", finding.message)
        return True


_hooks: _Hooks | None = None


def attach(framework: str) -> None:
    """Called once the script has imported this top-level module."""
    global _hooks
    watch_exit()
    _hooks = _hooks or _Hooks(Order.current())
    for point in {x.value: x for x in entry_points(group=ADAPTERS, name=framework)}.values():
        adapter: Adapter = point.load()
        _hooks.undo.append(adapter.auto_attach(_hooks.make))
