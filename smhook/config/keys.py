"""The keys that files and variables can set, and the type of each.

What a source says is kept as `Stated`: plain data under flat keys, such as "save_interval",
"train.save_interval" and "collections.weights.save_interval". Sources are thus easy to lay over
one another, and an edit is easy to tell and to record.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from smhook.config import checks
from smhook.config.collection import ATTRIBUTES, Collection
from smhook.config.reductions import NORMS, REDUCTIONS, ReductionConfig
from smhook.config.schedule import SaveConfig, SaveConfigMode
from smhook.config.settings import NO_KEY, Arguments
from smhook.model.mode import Mode

Stated = dict[str, Any]

MODES = {mode.name.lower(): mode for mode in Mode}
_STATISTICS = [
    prefix + name
    for prefix in ("", "abs_")
    for name in (*REDUCTIONS, *(f"{x}_norm" for x in NORMS))
]


def _statistic(key: str, name: str) -> str:
    return checks.choice(key, re.sub(r"l[12]$", r"\g<0>_norm", name.lower()), _STATISTICS)


SCHEDULE = checks.field_types(SaveConfigMode)
_SCHEDULES = SCHEDULE | {f"{mode}.{key}": kind for mode in MODES for key, kind in SCHEDULE.items()}
_Statistics = list[Annotated[str, _statistic]]
_REDUCTION = {"reductions": _Statistics, "save_raw_tensor": bool, "save_shape": bool}
_ARGUMENTS = {
    # A path stays as written, or it would look edited once the script has changed directory.
    name: str if kind in (checks.Place, checks.Place | None) else kind
    for name, kind in checks.field_types(Arguments).items()
    if NO_KEY not in checks.parts_of(kind)[1]
}

HOOK_KEYS = _SCHEDULES | _REDUCTION | _ARGUMENTS
COLLECTION_KEYS = {
    **_SCHEDULES,
    **_REDUCTION,
    **{x: ATTRIBUTES[x] for x in ("include_regex", "tensor_names", "save_histogram")},
}


def setting_of(key: str) -> str:
    """The field of Settings that a stated key goes into."""
    if key in _SCHEDULES:
        return "save_config"
    if key in _REDUCTION:
        return "reduction_config"
    return "save_all_workers" if key == "include_workers" else key.partition(".")[0]


def collection_key(name: str, key: str) -> str:
    return f"collections.{name}.{key}"


def as_arguments(stated: Mapping[str, Any]) -> dict[str, Any]:
    """What is stated for the hook as a whole, in the form of its arguments."""
    arguments = {key: value for key, value in stated.items() if setting_of(key) == key}
    if "include_workers" in stated:
        arguments.setdefault("save_all_workers", stated["include_workers"] == "all")
    configs = {"save_config": _save_config(stated), "reduction_config": reduction_config(stated)}
    return arguments | {name: config for name, config in configs.items() if config is not None}


def collections(stated: Mapping[str, Any]) -> tuple[Collection, ...]:
    made = []
    for name in stated.get("include_collections", ()):
        own = {
            x: stated[key] for x in COLLECTION_KEYS if (key := collection_key(name, x)) in stated
        }
        members = own.get("include_regex"), own.get("tensor_names")
        configs = reduction_config(own), _save_config(own, collection_key(name, ""))
        made.append(Collection(name, *members, *configs, own.get("save_histogram", True)))
    return tuple(made)


def reduction_config(stated: Mapping[str, Any]) -> ReductionConfig | None:
    if stated.keys().isdisjoint(_REDUCTION):
        return None
    lists: dict[str, Any] = {}
    for name in checks.checked("reductions", stated.get("reductions"), _Statistics, is_text=True):
        argument = "abs_" * name.startswith("abs_") + ("norms" if "_norm" in name else "reductions")
        lists.setdefault(argument, []).append(name.removeprefix("abs_").removesuffix("_norm"))
    return ReductionConfig(
        **lists,
        save_raw_tensor=stated.get("save_raw_tensor", False),
        save_shape=stated.get("save_shape", False),
    )


def _save_config(stated: Mapping[str, Any], place: str = "") -> SaveConfig | None:
    if stated.keys().isdisjoint(_SCHEDULES):
        return None

    def schedule(prefix: str) -> SaveConfigMode:
        with checks.errors_start_with(place + prefix):
            return SaveConfigMode(**{key: stated.get(prefix + key) for key in SCHEDULE})

    by_mode = {mode: schedule(f"{prefix}.") for prefix, mode in MODES.items()}
    given = {mode: each for mode, each in by_mode.items() if each != SaveConfigMode()}
    return SaveConfig(given, **vars(schedule("")))
