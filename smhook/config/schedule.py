"""On which steps to save."""

import bisect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from smhook.config import checks, values
from smhook.exceptions import ConfigError
from smhook.model.mode import Mode, as_mode


def _listed(key: str, value: Any) -> Any:
    return values.as_list(key, value.strip("[]() ") if isinstance(value, str) else value)


@dataclass
class SaveConfigMode:
    """The steps of one mode: those in `save_steps`, and every `save_interval`-th in a range.

    The range is `start_step <= step < end_step`. What is left unset comes from the next wider
    setting: the SaveConfig's own, then the hook's, then the default interval.
    """

    save_interval: checks.Count | None = None
    start_step: checks.Whole | None = None
    end_step: checks.Whole | None = None
    save_steps: Annotated[Iterable[int] | None, checks.Spelling(_listed)] = None

    def __post_init__(self) -> None:
        checks.check_fields(self)
        checks.whole_number("save_steps", min(self.save_steps or [0]), 0)
        if self.end_step is not None:
            checks.whole_number("end_step", self.end_step, self.start_step or 0)

    def __repr__(self) -> str:
        given = (f"{key}={value}" for key, value in vars(self).items() if value is not None)
        return f"SaveConfigMode({', '.join(given)})"


class SaveConfig:
    """A schedule for all modes, with exceptions in `mode_save_configs`.

    Steps are counted within their mode.
    """

    def __init__(
        self,
        mode_save_configs: Mapping[Mode, SaveConfigMode | None] | None = None,
        save_interval: int | None = None,
        start_step: int | None = None,
        end_step: int | None = None,
        save_steps: Iterable[int] | None = None,
    ) -> None:
        self.all_modes = SaveConfigMode(save_interval, start_step, end_step, save_steps)
        self.mode_save_configs: dict[Mode, SaveConfigMode] = {}
        if mode_save_configs is not None and not isinstance(mode_save_configs, Mapping):
            raise ConfigError(
                f"mode_save_configs must map modes to SaveConfigMode, not {mode_save_configs!r}. "
                "For an interval, write SaveConfig(save_interval=...)."
            )
        for mode, config in (mode_save_configs or {}).items():
            if config is not None:
                self.set_save_config(mode, config)

    def set_save_config(self, mode: Mode, save_config_mode: SaveConfigMode) -> None:
        if not isinstance(save_config_mode, SaveConfigMode):
            raise ConfigError(f"mode_save_configs: {save_config_mode!r} is not a SaveConfigMode.")
        self.mode_save_configs[as_mode(mode)] = save_config_mode

    def get_save_config(self, mode: Mode) -> SaveConfigMode:
        return self.mode_save_configs.get(mode, self.all_modes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SaveConfig) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"SaveConfig({self.all_modes}, by mode: {self.mode_save_configs})"


def as_save_config(argument: str, value: Any) -> SaveConfig | None:
    if value is None or isinstance(value, SaveConfig):
        return value
    if isinstance(value, Mapping):
        return SaveConfig(value)
    raise ConfigError(
        f"{argument} must be a SaveConfig, such as SaveConfig(save_interval=100), not {value!r}."
    )


@dataclass(frozen=True, slots=True)
class Schedule:
    """One mode's schedule, with nothing left unset."""

    save_interval: int
    start_step: int = 0
    end_step: int | None = None
    #: Ascending.
    save_steps: tuple[int, ...] = ()

    @classmethod
    def resolve(cls, mode: Mode, *configs: SaveConfig | None) -> "Schedule":
        """Take each field from the first of `configs` that sets it."""
        fields: dict[str, Any] = {}
        for config in reversed(configs):
            if config is not None:
                for level in (config.all_modes, config.get_save_config(mode)):
                    fields |= {k: value for k, value in vars(level).items() if value is not None}
        fields["save_steps"] = tuple(sorted(fields.get("save_steps", ())))
        return cls(**fields)

    def next_due(self, step: int, stretch: int) -> float:
        """The first step from this one on that is saved; infinity if there is none."""
        interval = self.save_interval * stretch
        multiple = -(-max(step, self.start_step) // interval) * interval
        place = bisect.bisect_left(self.save_steps, step)
        listed = self.save_steps[place] if place < len(self.save_steps) else math.inf
        return min(listed, multiple) if multiple < self._end else listed

    def next_change(self, step: int, stretch: int) -> float:
        """Until this step, the others are saved or not as `step` is."""
        due = self.next_due(step, stretch)
        if due > step:
            return due
        is_unbroken = self.save_interval * stretch == 1 and self.start_step <= step < self._end
        return self._end if is_unbroken else step + 1

    @property
    def _end(self) -> float:
        return math.inf if self.end_step is None else self.end_step
