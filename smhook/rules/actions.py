"""smdebug's `action_str`: what a rule asks to be done when it fires."""

import json
from typing import ClassVar, Protocol

from smhook.exceptions import ConfigError

STOP = "stoptraining"
_KNOWN = (STOP, "email", "sms")


class Acting(Protocol):
    """A rule."""

    name: ClassVar[str]
    action_str: str | None


class MalformedAction(ConfigError):
    """Unlike a rule's other failures, it is raised to the user."""


def actions_of(rule: Acting) -> set[str]:
    text = rule.action_str
    if text is None or (isinstance(text, str) and not text.strip()):
        return set()
    try:
        given = json.loads(text.lower())
        actions = {each["name"] for each in (given if isinstance(given, list) else [given])}
        if actions.issubset(_KNOWN):
            return actions
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    # The text is not quoted: it may hold an address or a telephone number.
    raise MalformedAction(
        f'The action_str of {rule.name} must be JSON text such as \'[{{"name": "{STOP}"}}]\', '
        f"in which each name is one of {', '.join(_KNOWN)}."
    )


def refusals(rule: Acting, inside_the_job: bool) -> list[str]:
    """A sentence for each action that will not be carried out."""
    return [
        f"The action_str of {rule.name} asks to stop training, which a rule can do only inside "
        "the job: give it to the hook, in `rules`."
        if action == STOP
        else f"The action_str of {rule.name} asks for an {action}, and smhook sends none. "
        "Send it from a callable given as on_finding."
        for action in sorted(actions_of(rule))
        if not (action == STOP and inside_the_job)
    ]
