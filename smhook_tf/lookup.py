"""smdebug's `get_hook`."""

from smhook.config import checks
from smhook.current import current_hook
from smhook.hook import Location
from smhook_tf.hook import KerasHook
from smhook_tf.v1.session import SessionHook


def get_hook(
    hook_type: str | None = None,
    json_config_path: Location | None = None,
    create_if_not_exists: bool = True,
) -> KerasHook | SessionHook | None:
    """This process's hook; else one made from the configuration; None if there is neither.

    `hook_type` is "keras" (the default), "session" or "estimator".
    """
    chosen = checks.choice("hook_type", hook_type or "keras", ("keras", "session", "estimator"))
    if chosen == "keras":
        return current_hook(KerasHook, json_config_path, create_if_not_exists)
    return current_hook(SessionHook, json_config_path, create_if_not_exists)
