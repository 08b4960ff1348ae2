"""The logger, and wording that many error messages share."""

import contextlib
import difflib
import logging
import math
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger("smhook")


class _Fallback(logging.Handler):
    """Shows smhook's few lines on standard error until the program sets up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not logging.getLogger().handlers and sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                print(printable(self.format(record), keep="\n"), file=sys.stderr, flush=True)


_level = logging.getLevelName(os.environ.get("SMHOOK_LOG_LEVEL", "INFO").upper())
log.setLevel(_level if isinstance(_level, int) else logging.INFO)
log.addHandler(_Fallback())


def printable(text: object, keep: str = "") -> str:
    """Text with control characters spelled out, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def nearest(value: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid value closest to a wrong one, or lists a few."""
    choices = sorted(valid)
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    if not choices:
        return "There are none."
    more = ", ..." if len(choices) > 12 else "."
    return "Choose from " + ", ".join(choices[:12]) + more


def install_hint(package: str, extra: str) -> str:
    return (
        f"{package} is not installed. Install smhook with its [{extra}] extra: "
        f'pip install ".[{extra}]" in a clone of smhook.'
    )


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def strict_json(data: Any) -> Any:
    """The data with each number that is not finite as "nan", "inf" or "-inf"."""
    if isinstance(data, Mapping):
        return {key: strict_json(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [strict_json(item) for item in data]
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data
