"""Rules' parameters, as code or a configuration file gives them."""

import dataclasses
import inspect
import numbers
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from smhook._messages import nearest
from smhook.config import checks, values
from smhook.exceptions import ConfigError
from smhook.model.mode import Mode, as_mode


def _number(key: str, value: Any) -> float:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return values.as_number(key, float(value) if is_real else value)


def _amount(key: str, value: Any) -> float:
    if _number(key, value) < 0:
        raise ConfigError(f"{key} cannot be negative, as {value} is.")
    return _number(key, value)


def _up_to(most: float) -> Any:
    def read(key: str, value: Any) -> float:
        if _amount(key, value) > most:
            raise ConfigError(f"{key} must be from 0 to {most:g}, not {value}.")
        return _number(key, value)

    return read


def _items(key: str, value: Any) -> list[Any]:
    return values.as_list(key, list(value) if isinstance(value, tuple | set) else value)


def _pattern(key: str, value: Any) -> str:
    return "|".join(checks.patterns(key, _items(key, value)))


# A field of one of these types is read by the function beside it.
Amount = Annotated[float, _amount]
Percent = Annotated[float, _up_to(100)]
Share = Annotated[float, _up_to(1)]
Count = Annotated[int, lambda key, value: checks.whole_number(key, _number(key, value), 1)]
Pattern = Annotated[str, _pattern]
Names = Annotated[Sequence[str], lambda key, value: checks.strings(key, _items(key, value))]
Numbers = Annotated[
    Sequence[float], lambda key, value: [_number(key, x) for x in _items(key, value)]
]

_PLAIN: dict[type, Callable[[str, Any], Any]] = {
    float: _number,
    int: lambda key, value: checks.whole_number(key, _number(key, value), -(2**62)),
    bool: values.as_flag,
    Mode: lambda key, value: as_mode(value),
}


def read_parameters(name: str, rule: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown names, and give a dataclass's values the types of its fields."""
    accepted = inspect.signature(rule).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        for key in sorted(given.keys() - accepted.keys(), key=str):
            raise ConfigError(f"The rule {name} has no parameter {key!r}. {nearest(key, accepted)}")
    types = {x.name: x.type for x in dataclasses.fields(rule)} if _is_data(rule) else {}
    return {key: _read(f"{name}.{key}", types.get(key), value) for key, value in given.items()}


def _is_data(rule: type) -> typing.TypeGuard[Any]:
    return dataclasses.is_dataclass(rule)


def _read(key: str, kind: Any, value: Any) -> Any:
    options = typing.get_args(kind)
    if len(options) == 2 and options[1] is type(None):
        return None if values.is_unset(value) else _read(key, options[0], value)
    if typing.get_origin(kind) is Annotated and callable(options[1]):
        return options[1](key, value)
    return _PLAIN[kind](key, value) if kind in tuple(_PLAIN) else value
