"""Checking a value against its type, with an error that names its key.

`Annotated` adds to a type: a `msgspec.Meta` with bounds, a function of the key and the value that
checks or converts further, and a `Spelling` for text that the type does not explain.
"""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec
import numpy as np
from msgspec import Meta

from smhook._messages import nearest
from smhook.config import values
from smhook.exceptions import ConfigError

Whole = Annotated[int, Meta(ge=0)]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, description="a number above 0")]

_SCALARS = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
_CONTAINERS: dict[Any, Any] = {list: list, Sequence: list, Iterable: list, tuple: tuple, set: set}
_FROM_TEXT: dict[Any, Callable[[str, Any], Any]] = {
    **dict.fromkeys(_CONTAINERS, values.as_list),
    **dict.fromkeys((int, float), values.as_number),
    bool: values.as_flag,
    str: values.as_text,
    Literal: values.as_word,
}


class Spelling(NamedTuple):
    read: Callable[[str, Any], Any]


def checked(key: str, value: Any, kind: Any, is_text: bool = False) -> Any:
    """The value as a `kind`.

    With `is_text` it may be spelled as in a file or a variable, and the result is what JSON would
    hold: a list for any container, and an int for any number that is whole.
    """
    if kind in (str, int) and type(value) is kind and not is_text:  # lists of these can be long
        return value
    base, notes = parts_of(kind)
    form = get_origin(base) or base
    if value is None and NoneType in notes:
        return None
    if is_text:
        read = next((x.read for x in notes if isinstance(x, Spelling)), _FROM_TEXT.get(form))
        value = read(key, value) if read else value
    if form is Literal:
        value = choice(key, value, get_args(base))
    elif form in _CONTAINERS:
        item = get_args(base)[0]
        if parts_of(item)[0] is str and (value is None or isinstance(value, str)):
            value = [] if value is None else [value]
        if isinstance(value, str) or not isinstance(value, Iterable):
            raise ConfigError(f"{key} must be a list, not {value!r}.")
        items = [checked(key, each, item, is_text) for each in value]
        value = items if is_text else _CONTAINERS[form](items)
    elif form in _SCALARS:
        scalar = _scalar(key, value, base, next((x for x in notes if isinstance(x, Meta)), Meta()))
        value = value if is_text and base is float else scalar
    for note in notes:
        value = note(key, value) if callable(note) and note is not NoneType else value
    return value


def parts_of(kind: Any) -> tuple[Any, list[Any]]:
    """A bare type, and what was added to it: its annotations, and NoneType for `| None`."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Annotated or (origin in (Union, UnionType) and inner[1:] == (NoneType,)):
        base, notes = parts_of(inner[0])
        return base, [*notes, *inner[1:]]
    return kind, []


def _scalar(key: str, value: Any, base: type, meta: Meta) -> Any:
    plain = value.item() if isinstance(value, np.generic) else value
    plain = os.fspath(plain) if isinstance(plain, os.PathLike) else plain
    plain = bool(plain) if base is bool and isinstance(plain, int) and plain in (0, 1) else plain
    with contextlib.suppress(msgspec.ValidationError):
        if not isinstance(plain, float) or math.isfinite(plain):
            return msgspec.convert(plain, Annotated[base, meta])
    is_low = type(plain) in (int, float) and meta.ge is not None and plain < meta.ge
    if is_low and not meta.description:
        raise ConfigError(f"{key} cannot be {value}: the least valid value is {meta.ge}.")
    raise ConfigError(f"{key} must be {meta.description or _SCALARS[base]}, not {value!r}.")


def field_types(dataclass: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(dataclass)}


def check_fields(instance: Any) -> None:
    """Give each field of a dataclass, frozen or not, the type that it declares."""
    for field in dataclasses.fields(instance):
        if (value := getattr(instance, field.name)) is not field.default:
            object.__setattr__(instance, field.name, checked(field.name, value, field.type))


def read_table(where: str, table: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a table sets, each as the type that `kinds` gives its key."""
    refuse_unknown(where, table, kinds)
    return {
        key: checked(f"{where}.{key}", value, kinds[key], is_text=True)
        for key, value in table.items()
        if not values.is_unset(value)
    }


def refuse_unknown(
    where: str, keys: Iterable[str], valid: Collection[str], noun: str = "key"
) -> None:
    for key in keys:
        if key not in valid:
            raise ConfigError(f"{where} has no {noun} {key!r}. {nearest(key, valid)}")


@contextlib.contextmanager
def errors_start_with(text: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{text}{error}") from None


def whole_number(key: str, value: Any, least: int) -> int:
    # msgspec's bounds have 64 bits.
    return int(checked(key, value, Annotated[int, Meta(ge=min(least, 2**62))]))


def choice(key: str, value: Any, valid: Sequence[str]) -> str:
    if value not in valid:
        raise ConfigError(f"{key}: {value!r} is not valid. {nearest(value, valid)}")
    return str(value)


def strings(key: str, value: Any) -> list[str]:
    """A list of strings, from None, one string or several."""
    return list(checked(key, value, list[str]))


def patterns(key: str, value: Any) -> list[str]:
    return list(checked(key, value, list[Regex]))


def _compiling(key: str, pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        valid = pattern.replace("*", ".*") if pattern.startswith("*") else re.escape(pattern)
        raise ConfigError(
            f"{key}: {pattern!r} is not a regular expression ({error}). Did you mean {valid!r}?"
        ) from None


def _absolute(key: str, path: str) -> str:
    # Absolute, because the writer starts later and the script may change directory first.
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


Regex = Annotated[str, _compiling]
Place = Annotated[
    str, Meta(pattern=r"\S", description='a path or URL, such as "runs/a"'), _absolute
]
