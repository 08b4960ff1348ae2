"""One run, as all the pages that are open on it share it."""

import threading
import time
from typing import Any

from smhook._messages import log
from smhook.exceptions import RunNotFound, SMHookError
from smhook.reader.summary import status_text
from smhook.reader.trial import create_trial
from smhook.report.overview import tone
from smhook.report.page import Page
from smhook.report.trainings import side_by_side
from smhook.report.watched import Watched
from smhook.storage import LocalStore, Store

_FRESH_SECS = 1.0
_MOST_PAGES_KEPT = 4


class Served:
    def __init__(self, root: Store, name: str) -> None:
        self.name = name
        self.looked_at = 0.0
        #: For the list of runs: a row for each training, or why there is none.
        self.rows: list[dict[str, Any]] = []
        self.remark = "not read yet"
        self._root = root
        self._run: Watched | None = None
        self._pages: dict[int | None, Page] = {}
        self._lock = threading.Lock()

    def parts(self, training: int | None) -> dict[str, Any]:
        """The same object for as long as nothing changes."""
        with self._lock:
            run = self._look()
            if training is not None and not 0 <= training < len(run.trainings):
                raise RunNotFound(f"{run.trial.path} has no training {training}.")
            page = self._pages.pop(training, None) or Page([run], training, is_live=True)
            self._pages = dict([*self._pages.items(), (training, page)][-_MOST_PAGES_KEPT:])
            return page.parts()

    def update_rows(self) -> None:
        """One run that cannot be read must not take the list with it."""
        with self._lock:
            try:
                self.rows = _rows(self._look())
                self.remark = "" if self.rows else "It holds no steps yet."
            except Exception as error:
                if not isinstance(error, SMHookError | OSError):
                    log.debug("smhook: %s could not be read", self.name, exc_info=error)
                self.rows, self.remark = [], f"It cannot be read: {error}"
                self.looked_at = time.monotonic()

    def _look(self) -> Watched:
        if isinstance(self._root, LocalStore):
            self._root.locate(self.name)  # the folder may have been swapped for a link
        if self._run is None or time.monotonic() - self.looked_at >= _FRESH_SECS:
            location = f"{self._root.location}/{self.name}".rstrip("/")
            run = self._run or Watched(create_trial(location), is_live=True)
            run.look()
            self._run, self.looked_at = run, time.monotonic()
        return self._run


def _rows(run: Watched) -> list[dict[str, Any]]:
    trainings = list(run.trainings.values())
    rows = side_by_side(run.trial, [each.figures for each in trainings])
    for row, each in zip(rows, trainings, strict=False):
        row.update(tone=tone(run, [each]), state=status_text(row["status"]))
        if run.damage:
            row["verdict"] = f"damaged; {row['verdict']}"
    return rows
