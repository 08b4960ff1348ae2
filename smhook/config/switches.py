"""Reasons for a hook to do nothing at all, or to end the job early."""

import os

from packaging.version import InvalidVersion, Version

_OFF = ("0", "false", "no", "off")
#: Set by `smhook run --steps`.
STEPS_VARIABLE = "_SMHOOK_STEPS"


def switched_off() -> str | None:
    """Why the environment turns every hook off, if it does. USE_SMHOOK wins over USE_SMDEBUG."""
    for variable in ("USE_SMHOOK", "USE_SMDEBUG"):
        value = os.environ.get(variable, "").strip()
        if value:
            return f"{variable}={value}" if value.lower() in _OFF else None
    return None


def step_limit() -> int | None:
    return int(os.environ.get(STEPS_VARIABLE, 0)) or None


def too_old(framework: str, version: str, oldest: str) -> str | None:
    """Why this framework version is not supported, if it is not. Unknown forms get a try."""
    try:
        # By base version, so that a vendor's "2.6.0a0+git" build counts as 2.6.
        is_older = Version(Version(version).base_version) < Version(oldest)
    except InvalidVersion:
        return None
    return f"it needs {framework} {oldest} or later, and this is {version}" if is_older else None
