"""One URL of `notify`, reached through apprise."""

import contextlib
import contextvars
import logging
import time
from collections import defaultdict
from collections.abc import Iterator

from smhook._messages import install_hint
from smhook.alerts.outbox import Outbox
from smhook.exceptions import ConfigError

MOST_ALERTS, WINDOW_SECS = 5, 600.0
_PAUSES_SECS = (0.0, 1.0, 15.0)
_LIBRARIES = ("apprise", "urllib3", "requests", "oauthlib")

_may_log = contextvars.ContextVar("may_log", default=True)


class Service:
    def __init__(self, url: str, number: int) -> None:
        try:
            import apprise
        except ImportError:
            raise ConfigError(f"notify: {install_hint('apprise', 'notify')}") from None
        plugin = None
        with _unlogged(), contextlib.suppress(Exception):
            plugin = apprise.Apprise.instantiate(url)
        if plugin is None:
            raise ConfigError(
                f"notify: apprise cannot use URL {number}, which is not shown as it may be secret. "
                "Write one such as slack://A/B/C, or jsons://host/path for a plain webhook."
            )
        self._plugin = plugin
        self._sent: dict[str, list[float]] = defaultdict(list)
        self.outbox = Outbox(f"URL {number} of notify")

    def send(self, title: str, body: str, kind: str, quota: str) -> None:
        """Each `quota` has a rate limit of its own, so that warnings cannot crowd out an error."""
        sent, now = self._sent[quota], time.monotonic()
        sent[:] = [then for then in sent if now - then < WINDOW_SECS]
        if len(sent) == MOST_ALERTS:
            return
        sent.append(now)
        if len(sent) == MOST_ALERTS:
            body += "\nFor some minutes, more like this are not sent. smhook check lists them all."
        for pause in _PAUSES_SECS:
            time.sleep(pause)
            with _unlogged():
                if self._plugin.notify(
                    body=body, title=title, notify_type=kind, body_format="text"
                ):
                    return
        raise ConnectionError


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """These libraries log URLs. What they log for the script's own threads is left alone."""
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith(_LIBRARIES) and isinstance(logger, logging.Logger):
            logger.addFilter(_is_allowed)
    token = _may_log.set(False)
    try:
        yield
    finally:
        _may_log.reset(token)


def _is_allowed(record: logging.LogRecord) -> bool:
    return _may_log.get()
