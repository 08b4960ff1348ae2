"""Values as files and variables spell them: quoted or not, in a list or between commas.

Each takes the key to name in an error, and the value. `checks` refuses what they leave unread.
"""

import contextlib
import numbers
import re
from collections.abc import Mapping
from typing import Any

from smhook._messages import nearest
from smhook._redaction import Secret
from smhook.config import files
from smhook.exceptions import ConfigError

_FLAGS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b")


def is_unset(value: Any) -> bool:
    return value is None or (
        isinstance(value, str) and value.strip().lower() in ("", "none", "null")
    )


def as_text(key: str, value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def as_word(key: str, value: Any) -> str:
    return str(value).strip().lower()


def is_flag(value: Any) -> bool:
    return str(value).strip().lower() in _FLAGS


def as_flag(key: str, value: Any) -> bool:
    if not is_flag(value):
        raise ConfigError(f"{key}: {value!r} is not valid. {nearest(value, _FLAGS)}")
    return _FLAGS[as_word(key, value)]


def as_number(key: str, value: Any) -> Any:
    """An int wherever the number is whole. msgspec's lax mode would refuse ".5" and "01"."""
    if isinstance(value, str | numbers.Real) and not isinstance(value, int):
        with contextlib.suppress(ValueError):
            return int(number) if (number := float(value)).is_integer() else number
    return value


def as_size(key: str, value: Any) -> Any:
    """A count of bytes, also as "500 MB" or "2GiB"."""
    if not (match := _SIZE.fullmatch(as_word(key, value))):
        return as_number(key, value)
    power = " kmgt".index(match["prefix"] or " ")
    size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power
    return as_number(key, size // 1)


def as_list(key: str, value: Any) -> list[Any]:
    """An array, an array written into a string, items between commas, or a single item."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[\s*(['\"].*)?\]\s*", value, re.DOTALL):
        value = files.parse_json(value, key)
    items = _split(value) if isinstance(value, str) else value
    items = items if isinstance(items, list | tuple | set) else [items]
    return [text for item in items if (text := as_text(key, item)) not in ("", None)]


def as_urls(key: str, value: Any) -> tuple[Secret, ...]:
    """As `as_list`, but a comma within a URL stays, and no error shows one."""
    is_plain = isinstance(value, str) and not value.lstrip().startswith("[")
    urls = as_list(key, re.split(r"[\s,]+(?=\w+://)", value) if is_plain else value)
    if not all(isinstance(url, str) and "://" in url for url in urls):
        raise ConfigError(f"{key} must be a URL, such as slack://A/B/C, or a list of them.")
    return tuple(map(Secret, urls))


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
