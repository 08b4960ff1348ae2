"""The command line as a run stores it: any word may be a password, so only plain ones are kept."""

import contextlib
import hmac
import os
import re
from collections.abc import Sequence
from pathlib import Path

from smhook._redaction import redacted

_MOST_WORDS, _KEY_BYTES = 200, 32
_HIDDEN = "***"
_OPTION = re.compile(r"--(?:[A-Za-z][\w.-]*)?|-[A-Za-z]{1,2}")
_SETTING = re.compile(r"([-+~]{0,2}[A-Za-z][\w./-]*=)([^=].*)", re.S)
#: A longer run of digits may be a password too.
_PLAIN = re.compile(r"(?i)[-+]?(?:\d{1,5}0*|\d{0,5}\.\d+)(?:e[-+]?\d{1,3})?|true|false|none|null")
_PLACE = re.compile(r"(?:s3|gs|file|hdfs)://[\w./=-]+")
#: After such a name, not even a number or a path is kept.
_SECRET = re.compile(
    r"(?i)pass(?!es)|pwd|\bpw\b|secret|token(?!s\b|iz|is)|cred|signature|key(?!point|word)|cookie"
    r"|auth|webhook|notify|dsn|header"
)


def stored_command(words: Sequence[str]) -> list[str]:
    kept, option, previous = [redacted(os.path.basename(x)) for x in words[:1]], "", ""
    for word in words[1:_MOST_WORDS]:
        setting = _SETTING.fullmatch(word)
        name, value = setting.groups() if setting else ("", word)
        is_secret = _SECRET.search(option) or (option in ("-p", "-k", "-t") and len(word) > 3)
        if _OPTION.fullmatch(word):
            option, shown = word, word
        elif name.startswith("--") or (name and not is_secret and not _OPTION.fullmatch(previous)):
            option, shown = "", name + (_HIDDEN if _SECRET.search(name) else _shown(value))
        elif is_secret or _SECRET.search(name):
            shown = _HIDDEN
        else:
            shown = word if name and _is_plain(value) else _shown(word)
            if re.fullmatch(r"[\w.-]+", word) and _SECRET.search(word):
                option = word  # as in "-password 1234"
        kept.append(redacted(shown))
        previous = word
    return kept


def _is_plain(value: str) -> bool:
    is_literal = all(_PLAIN.fullmatch(x.strip()) for x in value.strip("[]()").split(","))
    return bool(is_literal or _PLACE.fullmatch(value) or os.path.exists(value))


def _shown(value: str) -> str:
    """A mark tells words apart. No run holds its key, so no guess can be tried on it."""
    if _is_plain(value):
        return value
    if len(key := _key()) != _KEY_BYTES:
        return _HIDDEN
    owner, mark = (hmac.digest(key, x, "sha256").hex() for x in (b"", ascii(value).encode()))
    return f"{_HIDDEN}{owner[:4]}:{mark[:6]}"


def _key() -> bytes:
    """This user's, made at first need. Empty if it has no place."""
    with contextlib.suppress(OSError, RuntimeError):
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "smhook/key")
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), path.open("xb") as file:
                path.chmod(0o600)
                file.write(os.urandom(_KEY_BYTES))
        return path.read_bytes()
    return b""
