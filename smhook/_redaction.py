"""Keeping credentials out of the text that a run stores."""

import os
import re

_MOST_CHARACTERS = 1000
_SHORTEST_SECRET = 8
_HIDDEN = "***"
_SECRET_NAME = r"pass(?:word|wd|phrase)|pwd|secret|token|credentials?|signature|key|cookie"
_SECRET_VARIABLE = re.compile(rf"(?:^|_)(?!PWD$)(?:{_SECRET_NAME}|webhook|notify)(?:_|$)", re.I)
#: Each keeps its first group, and loses the rest of its match.
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"(://)(?:[^\s/@:]*:[^\s]*|[^\s/?#]+)(?=@)",  # a URL's user and password
        r"([?&;#][\w.%-]+=)[^\s&#'\")]+",  # a query's values, whatever their names
        r"(://[^\s/]+/(?:services/(?=T)|(?:api/)?webhook\w*/|bot(?=\d+:)))[^\s'\"]+",
        r"(?i)(\b(?:bearer|authorization['\"]?\s*[:=]\s*['\"]?\w+) +)[\w.~+/=-]{8,}",
        # A bare "key" is too often a dictionary's.
        rf"(?i)((?:(?!key)(?:{_SECRET_NAME})|(?:api|access|account|private|secret)[_-]?key)"
        r"['\"]?\s*[:=]\s*)(?:'[^']*'|\"[^\"]*\"|[^\s,;&)]+)",
        r"\b()(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox\w-|AKIA|ASIA)(?=[\w-]*[A-Z0-9])[\w-]{16,}",
        r"\b()eyJ[\w-]+\.[\w-]+\.[\w-]*",
    )
]
_secrets: set[str] = set()


class Secret(str):
    """Text that no `repr` shows, and that `redacted` hides from now on."""

    def __init__(self, text: str) -> None:
        _secrets.add(self)

    def __repr__(self) -> str:
        return _HIDDEN


def redacted(text: object) -> str:
    """The start of the text, without passwords, tokens or the values of secret variables."""
    kept = str(text)[: 10 * _MOST_CHARACTERS]
    for secret in sorted(_secrets, key=len, reverse=True):
        kept = kept.replace(secret, _HIDDEN)
    for name, value in list(os.environ.items()) if len(kept) >= _SHORTEST_SECRET else ():
        if len(value) >= _SHORTEST_SECRET and value in kept and _SECRET_VARIABLE.search(name):
            kept = kept.replace(value, _HIDDEN)
    for pattern in _PATTERNS:
        kept = pattern.sub(rf"\1{_HIDDEN}", kept)
    return kept if len(kept) <= _MOST_CHARACTERS else kept[: _MOST_CHARACTERS - 3] + "..."


def error_text(error: BaseException) -> str:
    """The error on one line, redacted."""
    try:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:  # its __str__ is the user's code
        return type(error).__name__
    # TensorFlow puts a whole stack ahead of the cause.
    lines = (line.strip() for line in text.splitlines())
    return redacted(" ".join(line for line in lines if line and not line.startswith('File "')))
