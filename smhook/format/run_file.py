"""run.json, which marks a folder as a run and gives its format version."""

import json
import time

from smhook._version import __version__
from smhook.exceptions import DamagedData, UnsupportedFormat

FORMAT_VERSION = 2


def encode() -> bytes:
    fields = {"format_version": FORMAT_VERSION, "smhook": __version__, "created": time.time()}
    return json.dumps(fields, indent=2).encode() + b"\n"


def check(data: bytes, url: str) -> float:
    """The format version, if this smhook reads it."""
    try:
        version = json.loads(data)["format_version"]
        is_newer = version > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedData(f"{url} is not smhook's: it gives no format_version.") from None
    if is_newer:
        raise UnsupportedFormat(
            f"{url} has format version {version}, and smhook {__version__} reads up to "
            f"version {FORMAT_VERSION}. Upgrade smhook."
        )
    return float(version)
