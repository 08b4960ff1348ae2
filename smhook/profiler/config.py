"""The `profile` setting, checked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from smhook.config import checks
from smhook.exceptions import ConfigError

SECTIONS = ("detailed", "python", "dataloader")
STEP_KEYS, TIME_KEYS = ("start_step", "num_steps"), ("start_time", "duration_secs")
_MOST_SECONDS = 1e11


def _not_milliseconds(key: str, seconds: float) -> float:
    if seconds > _MOST_SECONDS:
        raise ConfigError(f"{key} is in seconds, and {seconds} is too many. Is it in milliseconds?")
    return seconds


def _not_a_url(key: str, path: str) -> str:
    if "://" in path:
        raise ConfigError(f"{key} must be a folder on this machine, not {path!r}.")
    return path


Seconds = Annotated[float, Meta(ge=0), _not_milliseconds]
LocalFolder = Annotated[checks.Place, _not_a_url]


@dataclass(frozen=True)
class Window:
    """A range of global steps or of time since the epoch, its end excluded.

    With no start it opens at the next step; with no length it lasts one step.
    """

    start_step: checks.Whole | None = None
    num_steps: checks.Whole | None = None
    start_time: Seconds | None = None
    duration_secs: Seconds | None = None
    #: Only the Python profile has these.
    profiler: Literal["cprofile", "pyinstrument"] = "cprofile"
    timer: Literal["total_time", "cpu_time", "off_cpu_time", "default"] = "total_time"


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
    kinds = {"enabled": bool, "sample_secs": checks.Positive, "local_path": LocalFolder}
    given = checks.read_table("profile", value, kinds | dict.fromkeys(SECTIONS, Any))
    windows = {x: parse_window(x, given.pop(x, None), f"profile.{x}") for x in SECTIONS}
    if windows["dataloader"] and "local_path" not in given:
        raise ConfigError("profile.dataloader writes flag files: set profile.local_path for them.")
    if not given.pop("enabled", True):
        return None
    return ProfileConfig(windows={x: window for x, window in windows.items() if window}, **given)


def parse_window(
    section: str, value: Any, where: str, spelling: Callable[[str], str] = str
) -> Window | None:
    """None for a window that is absent or empty. `spelling` gives a key as the user wrote it."""
    if value is None or isinstance(value, bool):
        return Window() if value else None
    if not isinstance(value, Mapping):
        example = f'{{"{spelling("start_step")}": 10, "{spelling("num_steps")}": 3}}'
        raise ConfigError(f"{where} must be a table such as {example}, not {value!r}.")
    kinds = checks.field_types(Window)
    names = {spelling(x): x for x in (kinds if section == "python" else STEP_KEYS + TIME_KEYS)}
    read = checks.read_table(where, value, {key: kinds[name] for key, name in names.items()})
    given = {names[key]: item for key, item in read.items()}
    steps, times = (
        [spelling(key) for key in keys if key in given] for keys in (STEP_KEYS, TIME_KEYS)
    )
    if steps and times:
        raise ConfigError(
            f"{where} has both steps ({', '.join(steps)}) and times ({', '.join(times)}): "
            "keep one kind."
        )
    is_empty = not given or 0 in (given.get("num_steps"), given.get("duration_secs"))
    return None if is_empty else Window(**given)
