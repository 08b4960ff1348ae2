"""Which findings are sent to the URLs of `notify`, and in what words."""

import functools
import os
import re
from collections.abc import Callable, Iterable

from smhook._messages import printable
from smhook._redaction import redacted
from smhook.alerts.service import Service
from smhook.rules.failure import TERMINATED
from smhook.rules.finding import JOB_FAILED, STALLED, Finding


class Notifier:
    """Raises ConfigError for a bad URL. `is_mine` says whether this rank is the one to tell."""

    def __init__(
        self, urls: Iterable[str], run: str, is_mine: Callable[[Finding], bool] = lambda _: True
    ) -> None:
        self._services = [_service(url, n, os.getpid()) for n, url in enumerate(urls, 1)]
        self._run, self._is_mine = run, is_mine
        self._told: set[object] = set()

    def tell(self, finding: Finding) -> None:
        """Returns at once."""
        # A job that went on may stall again.
        where = finding.global_step if finding.rule == STALLED else finding.layer or finding.tensor
        key = (finding.training, finding.rule, finding.severity, where)
        is_news = finding.severity != "info" or finding.message.startswith(TERMINATED)
        if is_news and key not in self._told:
            self._told.add(key)
            for service in self._services:
                service.outbox.jobs.put(functools.partial(self._send, service, finding))

    def _send(self, service: Service, finding: Finding) -> None:
        if self._is_mine(finding):
            advice = [f"Try: {finding.advice}"] if finding.advice else []
            body = "\n".join(map(as_text, [finding, *advice, f"Run: {self._run}"]))
            title = "smhook: " + re.sub(r"[\W_]+", " ", finding.rule)  # apprise escapes no title
            kind = "failure" if finding.severity == "error" else "warning"
            service.send(title, body, kind, JOB_FAILED if finding.rule == JOB_FAILED else kind)


def as_text(text: object) -> str:
    """A zero-width space breaks mentions, tags and links, whatever a webhook passes them to."""
    return re.sub(r"@|<(?=\S)|\](?=\()", "\\g<0>\u200b", printable(redacted(text)))


@functools.cache
def _service(url: str, number: int, pid: int) -> Service:
    """A process's hooks share its thread and its rate limit."""
    return Service(url, number)
