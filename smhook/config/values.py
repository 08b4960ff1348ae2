"""Values as files and variables spell them: quoted or not, in a list or between commas.

Each function takes the key to name in an error, and the value.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from smhook.config import checks, files
from smhook.exceptions import ConfigError

_FLAGS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_SIZE = re.compile(r"(?P<number>[\d.]+) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b", re.IGNORECASE)


def is_unset(value: Any) -> bool:
    return value is None or (
        isinstance(value, str) and value.strip().lower() in ("", "none", "null")
    )


def as_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be a string, not {value!r}.")
    return value.strip()


def is_flag(value: Any) -> bool:
    return str(value).strip().lower() in _FLAGS


def as_flag(key: str, value: Any) -> bool:
    return _FLAGS[checks.choice(key, str(value).strip().lower(), list(_FLAGS))]


def as_number(key: str, value: Any) -> int | float:
    """An int wherever the number is whole, as in "100", 100.0 and "1e2"."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    try:
        number = float(value) if isinstance(value, str | float) else math.nan
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ConfigError(f"{key} must be a number, not {value!r}.")
    return int(number) if number.is_integer() else number


def as_whole_number(key: str, value: Any, least: int = 0) -> int:
    return checks.whole_number(key, as_number(key, value), least)


def as_size(key: str, value: Any) -> int:
    """A count of bytes, also as "500 MB" or "2GiB"."""
    match = _SIZE.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is None:
        return as_whole_number(key, value)
    power = " kmgt".index((match["prefix"] or " ").lower())
    return int(as_number(key, match["number"]) * (1024 if match["binary"] else 1000) ** power)


def as_list(key: str, value: Any) -> list[Any]:
    """An array, an array written into a string, items between commas, or a single item."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[\s*(['\"].*)?\]\s*", value, re.DOTALL):
        value = files.parse_json(value, key)
    items = _split(value) if isinstance(value, str) else value
    items = items if isinstance(items, list) else [items]
    stripped = [item.strip() if isinstance(item, str) else item for item in items]
    return [item for item in stripped if item not in ("", None)]


def as_table(key: str, value: Any) -> Mapping[str, Any]:
    """A table, or one written into a string. A null section is empty."""
    if is_unset(value) or value == []:
        return {}
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = files.parse_json(value, key)
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a table of keys and values, not {value!r}.")
    return value


def _split(text: str) -> list[str]:
    """Split at commas, except those inside a pattern's brackets, as in `fc\\d{1,2}`."""
    items, start, depth = [], 0, 0
    for match in re.finditer(r"\\.|\[(?:[^\]\\]|\\.)*\]?|[(){},]", text):
        depth += (match[0] in ("(", "{")) - (match[0] in (")", "}"))
        if match[0] == "," and depth <= 0:
            items.append(text[start : match.start()])
            start = match.end()
    return [*items, text[start:]]
