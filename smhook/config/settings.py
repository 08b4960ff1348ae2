"""All of a hook's settings, validated in one place whatever their source."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from smhook.config import checks
from smhook.config.collection import Collection
from smhook.config.reductions import ReductionConfig, as_reduction_config
from smhook.config.schedule import SaveConfig, as_save_config
from smhook.exceptions import ConfigError

SWITCHES = (
    *("export_tensorboard", "dry_run", "save_all", "save_all_workers"),
    *("strict", "overwrite", "resume", "health"),
)


@dataclass(frozen=True)
class Settings:
    """The hook's arguments, as docs/hook.md describes them."""

    out_dir: str
    export_tensorboard: bool = False
    tensorboard_dir: str | None = None
    dry_run: bool = False
    reduction_config: ReductionConfig | None = None
    save_config: SaveConfig | None = None
    include_regex: tuple[str, ...] = ()
    include_collections: tuple[str, ...] = ()
    save_all: bool = False
    save_all_workers: bool = False
    chief_worker: str = "worker_0"
    rank: int | None = None
    world_size: int | None = None
    strict: bool = False
    overwrite: bool = False
    #: None leaves it to the evidence.
    resume: bool | None = None
    health: bool = True
    flush_secs: float = 10.0
    queue_bytes: int = 512 << 20
    spool_dir: str | None = None
    max_bytes: int | None = None
    max_overhead: float | None = None
    #: None means the default. The rules and the profiler check their own settings.
    rules: Any = None
    on_finding: str | Callable[[Any], object] = "warn"
    #: Whether one of `rules` asks to stop training. The rules set this, not the user.
    has_stopping_rule: bool = False
    incidents: str = "summary"
    profile: Any = None
    #: Collections as a configuration file sets them, that file, and all that it says.
    collections: tuple[Collection, ...] = ()
    config_file: str | None = None
    in_file: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or name == "out_dir":
                object.__setattr__(self, name, check(name, value))
        if (self.rank is None) != (self.world_size is None):
            raise ConfigError("rank and world_size go together: give both, or neither.")
        if self.rank is not None and self.world_size is not None and self.rank >= self.world_size:
            raise ConfigError(
                f"rank cannot be {self.rank} with world_size={self.world_size}: "
                f"the last is {self.world_size - 1}."
            )

    @property
    def may_stop(self) -> bool:
        """Whether a finding can end training: a callable may raise StopTraining too."""
        return self.on_finding != "warn" or self.has_stopping_rule

    @property
    def stall_secs(self) -> float:
        """How long a store may make no progress before data is dropped and waits end."""
        return min(max(3 * self.flush_secs, 10.0), 60.0)


def check_setting(name: str, argument: str, value: Any) -> Any:
    """The value as the field `name` holds it. An error calls it `argument`."""
    return _CHECKS[name](argument, value) if name in _CHECKS else value


def _location(argument: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path.strip():
        raise ConfigError(f'{argument} must be a path or URL, such as "runs/a", not {value!r}.')
    # Absolute, because the writer starts later and the script may change directory first.
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def _worker_name(argument: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"worker_(0|[1-9]\d*)", value):
        raise ConfigError(f'{argument} must be a name such as "worker_0", not {value!r}.')
    return value


def _share(argument: str, value: Any) -> float:
    if checks.positive_number(argument, value) >= 1:
        raise ConfigError(f"{argument} is a share of the step: write 0.02 for 2%, not {value}.")
    return float(value)


def _on_finding(argument: str, value: Any) -> Any:
    return value if callable(value) else checks.choice(argument, value, ("warn", "stop"))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("out_dir", "tensorboard_dir", "spool_dir", "config_file"), _location),
    **dict.fromkeys(SWITCHES, checks.flag),
    **dict.fromkeys(
        ("world_size", "queue_bytes", "max_bytes"),
        lambda argument, value: checks.whole_number(argument, value, 1),
    ),
    "reduction_config": as_reduction_config,
    "save_config": as_save_config,
    "include_regex": lambda argument, value: tuple(checks.patterns(argument, value)),
    "include_collections": lambda argument, value: tuple(checks.strings(argument, value)),
    "chief_worker": _worker_name,
    "rank": lambda argument, value: checks.whole_number(argument, value, 0),
    "flush_secs": checks.positive_number,
    "max_overhead": _share,
    "on_finding": _on_finding,
    "incidents": lambda argument, value: checks.choice(argument, value, ("summary", "full", "off")),
}
