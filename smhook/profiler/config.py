"""The `profile` setting, checked."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from smhook._messages import nearest
from smhook.config import checks, values
from smhook.exceptions import ConfigError

SECTIONS = ("detailed", "python", "dataloader")
STEP_KEYS, TIME_KEYS = ("start_step", "num_steps"), ("start_time", "duration_secs")
_MOST_SECONDS = 1e11
_CHOICES = {
    "profiler": ("cprofile", "pyinstrument"),
    "timer": ("total_time", "cpu_time", "off_cpu_time", "default"),
}


@dataclass(frozen=True)
class Window:
    """A range of global steps or of time since the epoch, its end excluded.

    With no start it opens at the next step; with no length it lasts one step.
    """

    start_step: int | None = None
    num_steps: int | None = None
    start_time: float | None = None
    duration_secs: float | None = None
    #: Only the Python profile has these.
    profiler: str = "cprofile"
    timer: str = "total_time"


@dataclass(frozen=True)
class ProfileConfig:
    sample_secs: float = 0.5
    #: By section.
    windows: Mapping[str, Window] = field(default_factory=dict)
    #: Where loader flags and a copy of each window's files go, in smdebug's layout.
    local_path: str | None = None


def parse_profile(value: Any) -> ProfileConfig | None:
    """None if `value` turns profiling off."""
    if not isinstance(value, Mapping):
        if value not in (None, True, False):
            raise ConfigError(
                "profile must be True, False or a table such as "
                f'{{"detailed": {{"start_step": 10, "num_steps": 3}}}}, not {value!r}.'
            )
        return ProfileConfig() if value else None
    _refuse_unknown("profile", value, ("enabled", "sample_secs", "local_path", *SECTIONS))
    windows = {}
    for section in SECTIONS:
        if window := parse_window(section, value.get(section), f"profile.{section}"):
            windows[section] = window
    local_path = value.get("local_path")
    if "dataloader" in windows and local_path is None:
        raise ConfigError("profile.dataloader writes flag files: set profile.local_path for them.")
    key = "profile.sample_secs"
    sample_secs = values.as_number(key, value.get("sample_secs", ProfileConfig.sample_secs))
    config = ProfileConfig(
        checks.positive_number(key, sample_secs),
        windows,
        None if local_path is None else local_folder("profile.local_path", local_path),
    )
    return config if values.as_flag("profile.enabled", value.get("enabled", True)) else None


def parse_window(
    section: str, value: Any, where: str, spelling: Callable[[str], str] = str
) -> Window | None:
    """None for a window that is absent or empty. `spelling` gives a key as the user wrote it."""
    if value is None or isinstance(value, bool):
        return Window() if value else None
    if not isinstance(value, Mapping):
        example = f'{{"{spelling("start_step")}": 10, "{spelling("num_steps")}": 3}}'
        raise ConfigError(f"{where} must be a table such as {example}, not {value!r}.")
    choices = _CHOICES if section == "python" else {}
    _refuse_unknown(where, value, (*STEP_KEYS, *TIME_KEYS, *choices))
    given = {key: item for key, item in value.items() if not values.is_unset(item)}
    steps, times = (
        [spelling(key) for key in keys if key in given] for keys in (STEP_KEYS, TIME_KEYS)
    )
    if steps and times:
        raise ConfigError(
            f"{where} has both steps ({', '.join(steps)}) and times ({', '.join(times)}): "
            "keep one kind."
        )
    checked: dict[str, Any] = {}
    for key, item in given.items():
        name = f"{where}.{spelling(key)}"
        if key in STEP_KEYS:
            checked[key] = values.as_whole_number(name, item)
        elif key in TIME_KEYS:
            checked[key] = _seconds(name, item)
        else:
            checked[key] = checks.choice(name, values.as_text(name, item).lower(), _CHOICES[key])
    is_empty = not checked or 0 in (checked.get("num_steps"), checked.get("duration_secs"))
    return None if is_empty else Window(**checked)


def local_folder(name: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip() or "://" in path:
        raise ConfigError(f"{name} must be a folder on this machine, not {value!r}.")
    return os.path.abspath(os.path.expanduser(path))


def _seconds(name: str, value: Any) -> float:
    seconds = values.as_number(name, value)
    if seconds < 0:
        raise ConfigError(f"{name} cannot be {value}: the least valid value is 0.")
    if seconds > _MOST_SECONDS:
        raise ConfigError(f"{name} is in seconds, and {value} is too many. Is it in milliseconds?")
    return seconds


def _refuse_unknown(where: str, table: Mapping[Any, Any], valid: Collection[str]) -> None:
    for key in table:
        if key not in valid:
            raise ConfigError(f"{where} has no key {key!r}. {nearest(key, valid)}")
