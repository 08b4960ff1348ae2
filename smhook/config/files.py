"""Reading a JSON or TOML configuration file, however an editor or a person saved it."""

import io
import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from typing import Any

from smhook.exceptions import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST_BYTES = 1_000_000
DEEPEST = 32
#: json5 takes about a second for so many characters.
LONGEST_JSON5 = 20_000

#: tomllib's time grows with the square of a key's parts, so such a key must not reach it.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{DEEPEST}}}"""
)
_PYTHON_WORD = re.compile(r"[:=,[]\s*(True|TRUE|False|FALSE|None)\b")


def read_document(path: str) -> dict[str, Any]:
    """The table in a file. Raises ConfigError, naming the file."""
    return parse_document(read_bytes(path), path)


def read_bytes(path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe could wait for ever
            raise ConfigError(f"{path} is not a file.")
        with open(path, "rb") as file:
            data = file.read(LARGEST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > LARGEST_BYTES:
        raise ConfigError(f"{path} is too large for a configuration file: the limit is 1 MB.")
    return data


def parse_document(data: bytes, path: str) -> dict[str, Any]:
    """`path` names the file in errors, and its ending or the text itself tells the language."""
    try:
        # JSON's way of telling UTF-8, UTF-16 and UTF-32 apart suits any text that starts in ASCII.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it so.") from None
    is_json = path.lower().endswith(".json") or text.lstrip().startswith("{")
    if is_json and not text.strip():
        raise ConfigError(f"{path} is empty.")
    document = parse_json(text, path) if is_json else _parse(text, path, "TOML", _load_toml)
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold one object, {{...}}, of settings.")
    return document


def parse_json(text: str, source: str) -> Any:
    """JSON, and if it is short JSON5: with comments, trailing commas and single quotes."""
    return _parse(text, source, "JSON", _load_json)


def _parse(text: str, source: str, language: str, load: Callable[[str], Any]) -> Any:
    try:
        _refuse_deep_nesting(document := load(text))
    except RecursionError:
        raise ConfigError(
            f"{source} is nested too deeply: the limit is {DEEPEST} levels."
        ) from None
    except ValueError as error:
        cause = str(error).replace("<string>:", "line ")
        word = _PYTHON_WORD.search(text)
        hint = f" {language} has no {word[1]}: use true and false, or drop the key." if word else ""
        raise ConfigError(f"{source} is not valid {language}: {cause}.{hint}") from None
    return document


def _load_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        if len(text) > LONGEST_JSON5:
            raise ValueError(f"{error}. Above 20 kB, only plain JSON is read") from None
    for escape in re.finditer(r"""\\["'\\/bfnrtu]|(\\)""", text):
        if escape[1]:  # JSON5 would drop it, and read the pattern "fc\d" as "fcd"
            raise json.JSONDecodeError(r"A backslash is written \\", text, escape.start())
    import json5  # slow to import, and seldom needed

    return json5.loads(text, object_pairs_hook=_without_conflicts)


def _load_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def _refuse_deep_nesting(value: Any, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        if depth == DEEPEST:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_deep_nesting(item, depth + 1)


def _without_conflicts(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"{key!r} is given twice")
        table[key] = value
    return table
