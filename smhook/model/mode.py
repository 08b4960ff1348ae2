"""What a step is for."""

from enum import Enum

from smhook._messages import nearest
from smhook.exceptions import ConfigError


class Mode(Enum):
    """When reading, GLOBAL counts the steps of all modes."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4

    # Enum's own hash is a Python call, and modes are dictionary keys on every step.
    __hash__ = object.__hash__


def as_mode(value: Mode | str) -> Mode:
    if isinstance(value, Mode):
        return value
    if isinstance(value, str) and value.upper() in Mode.__members__:
        return Mode[value.upper()]
    raise ConfigError(f"mode: {value!r} is not a mode. {nearest(value, Mode.__members__)}")
