"""The ways into an adapter's package: its import, `get_hook`, and `smhook run`."""

import functools
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from smhook._messages import install_hint
from smhook.config import switches
from smhook.config.sources import find_config_file
from smhook.hook import BaseHook
from smhook.job import lifecycle

H = TypeVar("H", bound=BaseHook)
#: Makes the run's hook from a class and extra arguments, or gives None if the script has its own.
HookFactory = Callable[..., Any]

#: A hook that is switched off is never open, and should still be made only once.
_switched_off: list[BaseHook] = []


@dataclass(frozen=True)
class Adapter:
    """What an entry point in the `smhook.adapters` group names.

    The entry point's name is the framework's top-level module. `smhook run` loads it only after
    the script has imported that module.
    """

    hook_class: type[BaseHook]
    #: Arranges for a hook to be attached when training starts, and returns how to undo that.
    auto_attach: Callable[[HookFactory], Callable[[], None]]


def require(module: str, title: str, extra: str | None = None) -> None:
    """Say how to install a framework that is missing. `extra` is by default the module's name."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(install_hint(title, extra or module), name=module)
    # Under `smhook run` this loads the adapter, which must not be half imported by then.
    importlib.import_module(module)


def current_hook(
    hook_class: type[H],
    json_config_path: str | os.PathLike[str] | None = None,
    create_if_not_exists: bool = True,
) -> H | None:
    """The process's newest open hook of this class; else one made from the configuration.

    None if there is neither: a script can then run with and without being debugged.
    """
    hooks = _switched_off if switches.switched_off() else lifecycle.open_hooks(BaseHook)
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


def hook_getter(hook_class: type[H]) -> Callable[..., H | None]:
    """smdebug's `get_hook`, for a package that has one kind of hook."""
    return functools.partial(current_hook, hook_class)
