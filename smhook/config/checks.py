"""Checks of single values, each naming the argument that it refuses."""

import math
import numbers
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from smhook._messages import nearest
from smhook.exceptions import ConfigError


def whole_number(argument: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ConfigError(f"{argument} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ConfigError(f"{argument} cannot be {value}: the least valid value is {least}.")
    return int(value)


def positive_number(argument: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 < float(value) < math.inf:
        raise ConfigError(f"{argument} must be a number above 0, not {value!r}.")
    return float(value)


def flag(argument: str, value: Any) -> bool:
    if not isinstance(value, Hashable) or value not in (True, False):
        raise ConfigError(f"{argument} must be True or False, not {value!r}.")
    return bool(value)


def choice(argument: str, value: Any, valid: Sequence[str]) -> str:
    if value not in valid:
        raise ConfigError(f"{argument}: {value!r} is not valid. {nearest(value, valid)}")
    return str(value)


def strings(argument: str, value: Any) -> list[str]:
    """A list of strings, from None, one string or several."""
    if value is None:
        return []
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ConfigError(f"{argument} must be a string or a list of strings, not {value!r}.")
    return items


def patterns(argument: str, value: Any) -> list[str]:
    items = strings(argument, value)
    for item in items:
        try:
            re.compile(item)
        except re.error as error:
            glob = item.replace("*", ".*")
            valid = glob if item.startswith("*") else re.escape(item)
            raise ConfigError(
                f"{argument}: {item!r} is not a regular expression ({error}). "
                f"Did you mean {valid!r}?"
            ) from None
    return items
