"""Applying edits of the configuration file while training runs."""

import queue
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from smhook._messages import log
from smhook.capture.listener import Listener
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.config import document, files, keys
from smhook.config.keys import Stated
from smhook.config.settings import EDITABLE, Settings, marked
from smhook.config.sources import Sources
from smhook.exceptions import ConfigError

POLL_SECS = 0.5
#: How long new content must stand still to count as saved. Half a TOML file can be valid.
SETTLE_SECS = 0.25

_EDITABLE = marked(EDITABLE)


class ConfigWatch(Listener):
    """A thread reads the file, so that no step touches it, nor waits for a slow disk."""

    def __init__(self, recorder: Recorder, arguments: Mapping[str, Any]) -> None:
        self._recorder = recorder
        self._sources = Sources.gather(arguments)
        #: The file's content, or why it has none, each time that changed.
        self._edits: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._complaint: str | None = None
        recorder.listeners.mute(self, self._sources.path is None)

    def attempt_began(self) -> None:
        if self._sources.path is not None:
            self._stop = threading.Event()
            self._edits.put(content := _content(self._sources.path))
            arguments = self._sources.path, content, self._stop
            threading.Thread(None, self._watch, "smhook-config", arguments, daemon=True).start()

    def attempt_ending(self) -> None:
        self._stop.set()

    def between_steps(self) -> None:
        while not self._edits.empty():
            try:
                self._apply(self._parse(self._edits.get()))
                self._complaint = None
            except ConfigError as error:
                self._complain(f"{error} The last good settings stay in force.")

    def _watch(self, path: str, seen: bytes | str, stop: threading.Event) -> None:
        while not stop.wait(POLL_SECS):
            content = _content(path)
            if content != seen and not stop.wait(SETTLE_SECS) and _content(path) == content:
                seen = content
                self._edits.put(content)

    def _parse(self, content: bytes | str) -> Stated:
        path = str(self._sources.path)
        if isinstance(content, str):
            raise ConfigError(content)
        if not content.strip() and self._recorder.settings.in_file:
            raise ConfigError(f"{path} is empty.")
        return document.parse_hook_file(content, path)

    def _apply(self, after: Stated) -> None:
        recorder, sources = self._recorder, self._sources
        settings = recorder.settings
        before = settings.in_file
        edited = [key for key in {**before, **after} if before.get(key) != after.get(key)]
        if not edited:
            return
        # What cannot change is stated as it is in force, whatever the file has said since.
        fixed = {key: getattr(settings, key) for key in ("out_dir", "rank", "world_size")}
        fresh = sources.settle(after | fixed)
        editable = {name: getattr(fresh, name) for name in _EDITABLE}
        self._reconfigure(replace(settings, **editable, in_file=after))
        changes = {}
        for key in edited:
            if keys.setting_of(key) not in _EDITABLE:
                self._say_unused(key, "it cannot change while training runs")
            elif sources.overrides(key, after.get(key, before.get(key))):
                self._say_unused(key, "an argument or a variable overrides it")
            else:
                changes[key] = {"from": before.get(key), "to": after.get(key)}
        if changes and recorder.scope is Scope.ALL:
            step = recorder.position.global_step
            recorder.store_note("settings", file=sources.path, from_step=step, changes=changes)
            log.info("smhook: from step %d, %s changes %s.", step, sources.path, ", ".join(changes))

    def _reconfigure(self, settings: Settings) -> None:
        recorder, last_good = self._recorder, self._recorder.settings
        try:
            recorder.reconfigure(settings)
            recorder.selection.validate()
        except ConfigError as error:
            recorder.reconfigure(last_good)
            raise ConfigError(f"{self._sources.path}: {error}") from None

    def _say_unused(self, key: str, reason: str) -> None:
        message = f"The edit of {key} in {self._sources.path} has no effect: {reason}."
        self._recorder.notice(f"config:{key}", message)

    def _complain(self, message: str) -> None:
        """Once for each fault, and again only if the file was good in between."""
        if message != self._complaint:
            self._complaint = message
            step = self._recorder.position.global_step
            self._recorder.notice(f"config:{step}:{message}", message)


def _content(path: str) -> bytes | str:
    try:
        return files.read_bytes(path)
    except ConfigError as error:
        return str(error)
