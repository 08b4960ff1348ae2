"""Rules' parameters, as code or a configuration file gives them."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Annotated, Any

from msgspec import Meta

from smhook.config import checks, values
from smhook.model.mode import Mode, as_mode

Amount = Annotated[float, Meta(ge=0)]
Percent = Annotated[float, Meta(ge=0, le=100, description="a number from 0 to 100")]
Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
Count = checks.Count
#: Several patterns become one that matches any of them.
Pattern = Annotated[
    str,
    checks.Spelling(lambda key, value: "|".join(checks.patterns(key, values.as_list(key, value)))),
]
Names = Sequence[str]
Numbers = Sequence[float]


def read_parameters(name: str, rule: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown names, and give a dataclass's values the types of its fields."""
    accepted = inspect.signature(rule).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
        checks.refuse_unknown(f"The rule {name}", given, accepted, "parameter")
    kinds = checks.field_types(rule) if dataclasses.is_dataclass(rule) else {}
    return {key: _read(f"{name}.{key}", kinds.get(key), value) for key, value in given.items()}


def _read(key: str, kind: Any, value: Any) -> Any:
    base, notes = checks.parts_of(kind)
    if NoneType in notes and values.is_unset(value):
        return None
    if base is Mode:
        return as_mode(value)
    # A user's rule may declare any type. Others than these get the value as it is.
    is_known = notes not in ([], [NoneType]) or base in (int, float, bool, Names, Numbers)
    return checks.checked(key, value, kind, is_text=True) if is_known else value
