"""`get_hook`, which every framework's package offers."""

import os
from collections.abc import Sequence
from typing import TypeVar

from smhook.config import switches
from smhook.config.sources import find_config_file
from smhook.hook import BaseHook, Location
from smhook.job import lifecycle

H = TypeVar("H", bound=BaseHook)

#: A hook that is switched off is never open, and should still be made only once.
_switched_off: list[BaseHook] = []


def current_hook(
    hook_class: type[H], json_config_path: Location | None, create_if_not_exists: bool
) -> H | None:
    """The process's newest open hook of this class; else one made from the configuration.

    None if there is neither: a script can then run with and without being debugged.
    """
    hooks: Sequence[object] = _switched_off if switches.switched_off() else lifecycle.open_hooks()
    for hook in reversed(hooks):
        if isinstance(hook, hook_class):
            return hook
    is_configured = json_config_path or find_config_file({}) or os.environ.get("SMHOOK_OUT_DIR")
    if not (create_if_not_exists and is_configured):
        return None
    made = hook_class.create_from_json_file(json_config_path)
    if switches.switched_off():
        _switched_off.append(made)
    return made
