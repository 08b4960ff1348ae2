"""Settings from their sources."""

from collections.abc import Mapping
from typing import Any

from smhook.config import checks
from smhook.config.settings import Settings


def resolve_settings(arguments: Mapping[str, Any]) -> Settings:
    """Settings from the arguments that a hook was given; those left out are absent."""
    values: dict[str, Any] = {"out_dir": None, **arguments}
    if "include_workers" in values:
        workers = checks.choice("include_workers", values.pop("include_workers"), ("one", "all"))
        values["save_all_workers"] = values.get("save_all_workers") or workers == "all"
    return Settings(**values)
