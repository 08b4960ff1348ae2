"""smdebug's profilerconfig.json, read again whenever it changes."""

import os
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from smhook._messages import log, nearest
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.config import checks, files, values
from smhook.exceptions import ConfigError
from smhook.profiler import sagemaker
from smhook.profiler.config import LocalFolder, ProfileConfig, Window, parse_window

POLL_SECS = 0.5

_DEFAULT_LOCAL_PATH = "/opt/ml/output/profiler"
_SECTIONS = {
    "detailed": "DetailedProfilingConfig",
    "python": "PythonProfilingConfig",
    "dataloader": "DataloaderProfilingConfig",
}
_WINDOW_KEYS = {
    "start_step": "StartStep",
    "num_steps": "NumSteps",
    "start_time": "StartTimeInSecSinceEpoch",
    "duration_secs": "DurationInSeconds",
    "profiler": "ProfilerName",
    "timer": "cProfileTimer",
}
#: They are about smdebug's own timeline files and AWS's libraries, and have no effect.
_ACCEPTED = (
    *("RotateMaxFileSizeInBytes", "RotateFileCloseIntervalInSeconds", "FileOpenFailThreshold"),
    *("SMDataParallelProfilingConfig", "HorovodProfilingConfig"),
)
_TOP_LEVEL = (
    *("ProfilingParameters", "DisableProfiler", "ProfilingIntervalInMilliseconds"),
    *("S3OutputPath", "LocalPath"),
)


class ProfilerConfigFile:
    """A mistake raises at set-up. After an edit it is reported, and the settings stay."""

    def __init__(self, path: str, recorder: Recorder) -> None:
        self._path = path
        self._recorder = recorder
        self._seen = self._signature()
        self._next_look = 0.0
        #: None while the file is missing or turns profiling off.
        self.config = self._read()

    @classmethod
    def find(cls, recorder: Recorder) -> "ProfilerConfigFile | None":
        path = sagemaker.profiler_config_path()
        if path is None or recorder.settings.profile is False:
            return None
        return cls(str(path), recorder)

    def reload(self) -> bool:
        """Read the file if it has changed, and return whether it had. Most calls don't look."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + POLL_SECS
        signature = self._signature()
        if signature == self._seen:
            return False
        self._seen = signature
        recorder, before = self._recorder, self.config
        try:
            self.config = self._read()
        except ConfigError as error:
            recorder.notice(f"profile:{error}", f"{error} The profiler's settings stay.")
        if self.config != before and recorder.scope is Scope.ALL:
            change = {"from": before and asdict(before), "to": self.config and asdict(self.config)}
            step = recorder.position.global_step
            recorder.store_note(
                "settings", file=self._path, from_step=step, changes={"profile": change}
            )
        return True

    def _signature(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size, status.st_ino

    def _read(self) -> ProfileConfig | None:
        if self._seen is None:
            return None
        document = files.read_document(self._path)
        try:
            return parse_profiler_config(document)
        except ConfigError as error:
            raise ConfigError(f"{self._path}: {error}") from None


def parse_profiler_config(document: Mapping[str, Any]) -> ProfileConfig | None:
    top = _known("profilerconfig.json", document, _TOP_LEVEL)
    if values.as_flag("DisableProfiler", top.get("DisableProfiler", False)):
        return None
    stated = values.as_table("ProfilingParameters", top.get("ProfilingParameters"))
    if not stated:
        return None
    known = (*_SECTIONS.values(), "LocalPath", *_ACCEPTED)
    parameters = _known("ProfilingParameters", stated, known)
    windows = {section: _window(section, parameters.get(key)) for section, key in _SECTIONS.items()}
    key = "ProfilingIntervalInMilliseconds"
    interval = top.get(key, 1000 * ProfileConfig.sample_secs)
    local_path = parameters.get("LocalPath", top.get("LocalPath", _DEFAULT_LOCAL_PATH))
    return ProfileConfig(
        checks.checked(key, interval, checks.Positive, is_text=True) / 1000,
        {section: window for section, window in windows.items() if window},
        checks.checked("LocalPath", local_path, LocalFolder, is_text=True),
    )


def _window(section: str, value: Any) -> Window | None:
    name = _SECTIONS[section]
    stated = _known(name, values.as_table(name, value), (*_WINDOW_KEYS.values(), "MetricsRegex"))
    checks.patterns(f"{name}.MetricsRegex", stated.get("MetricsRegex"))
    table = {key: item for key, item in stated.items() if key != "MetricsRegex"}
    # A section that holds only a filter asks for the default window, as it did under smdebug.
    return parse_window(section, table or bool(stated), name, _WINDOW_KEYS.__getitem__)


def _known(where: str, table: Mapping[str, Any], valid: Collection[str]) -> dict[str, Any]:
    """The values that are set, by their key's proper spelling: smdebug ignored a key's case."""
    proper = {key.lower(): key for key in valid}
    found = {}
    for key, value in table.items():
        name = proper.get(key.strip().lower())
        if name is None:
            log.warning("smhook: %s has no key %r. %s", where, key, nearest(key, valid))
        elif not values.is_unset(value):
            found[name] = value
    return found
