"""Reading a JSON or TOML configuration file, however an editor or a person saved it."""

import json
import os
import re
import stat
import sys
from typing import Any

from smhook.exceptions import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST_BYTES = 1_000_000
DEEPEST = 32

# Closing quotes are optional so that no text makes these patterns start over: they stay linear.
_STRING = r"""
    \"{3}[\s\S]*?(?:\"{3}|\Z) | '{3}[\s\S]*?(?:'{3}|\Z)
    | "(?:[^"\\\n]|\\.)*"? | '(?:[^'\\\n]|\\.)*'?
"""
_COMMENT = r"(?:\#|//)[^\n]* | /\*[\s\S]*?(?:\*/|\Z)"
_STRING_OR_COMMENT = re.compile(f"{_STRING} | {_COMMENT}", re.VERBOSE)
_LOOSE_JSON = re.compile(
    rf"{_STRING} | {_COMMENT} | \b(?i:true|false|none|null)\b | ,(?=\s*[\]}}]) | \xa0", re.VERBOSE
)
_LOOSE_TOML = re.compile(rf"{_STRING} | \#[^\n]* | \b(?i:true|false)\b | \xa0", re.VERBOSE)
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[^.\n=,]*){{{DEEPEST}}}")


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
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it so.") from None
    text = text.lstrip("\ufeff").rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")
    is_json = path.lower().endswith(".json") or text.lstrip().startswith("{")
    if is_json and not text.strip():
        raise ConfigError(f"{path} is empty.")
    document = parse_json(text, path) if is_json else _parse_toml(text, path)
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold one object, {{...}}, of settings.")
    return document


def parse_json(text: str, source: str) -> Any:
    """JSON, also with comments, trailing commas, and Python's quotes, True, False and None."""
    _refuse_deep_nesting(text, source)
    try:
        return json.loads(_LOOSE_JSON.sub(_as_json, text), object_pairs_hook=_without_conflicts)
    except ValueError as error:
        raise ConfigError(f"{source} is not valid JSON: {error}.") from None


def _parse_toml(text: str, source: str) -> dict[str, Any]:
    _refuse_deep_nesting(text, source)
    try:
        return dict(tomllib.loads(_LOOSE_TOML.sub(_as_toml, text)))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid TOML: {error}.") from None


def _refuse_deep_nesting(text: str, source: str) -> None:
    bare = _STRING_OR_COMMENT.sub("", text)
    depth = 0
    for bracket in re.findall(r"[][{}]", bare):
        depth = depth + 1 if bracket in "[{" else max(depth - 1, 0)
        if depth > DEEPEST:
            break
    if depth > DEEPEST or _LONG_DOTTED_KEY.search(bare):
        raise ConfigError(f"{source} is nested too deeply: the limit is {DEEPEST} levels.")


def _as_json(match: re.Match[str]) -> str:
    token = match[0]
    if token[0] == "'" and len(token) > 1 and token[-1] == "'":
        swapped = {"\\'": "'", '"': '\\"'}
        return '"' + re.sub(r'\\.|"', lambda x: swapped.get(x[0], x[0]), token[1:-1]) + '"'
    if token[0] in "\"'":
        return token
    if token.isalpha():
        return token.lower().replace("none", "null")
    return re.sub(r"[^\n]", " ", token)  # blanks, so that errors keep their line and column


def _as_toml(match: re.Match[str]) -> str:
    return match[0] if match[0][0] in "\"'#" else match[0].lower().replace("\xa0", " ")


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"{key!r} is given twice")
        table[key] = value
    return table
