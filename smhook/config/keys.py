"""The keys that files and variables can set, and how each value is read.

What a source says is kept as `Stated`: plain data under flat keys, such as "save_interval",
"train.save_interval" and "collections.weights.save_interval". Sources are thus easy to lay over
one another, and an edit is easy to tell and to record.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from smhook.config import checks, values
from smhook.config.collection import Collection
from smhook.config.reductions import NORMS, REDUCTIONS, ReductionConfig
from smhook.config.schedule import SaveConfig, SaveConfigMode
from smhook.config.settings import SWITCHES, check_setting
from smhook.exceptions import ConfigError
from smhook.model.mode import Mode

Stated = dict[str, Any]
Reader = Callable[[str, Any], Any]

MODES = {mode.name.lower(): mode for mode in Mode}
_STATISTICS = [
    prefix + name
    for prefix in ("", "abs_")
    for name in (*REDUCTIONS, *(f"{x}_norm" for x in NORMS))
]


def _steps(key: str, value: Any) -> list[int]:
    listed = value.strip("[]() ") if isinstance(value, str) else value
    return [values.as_whole_number(key, step) for step in values.as_list(key, listed)]


def _texts(key: str, value: Any) -> list[str]:
    return [values.as_text(key, item) for item in values.as_list(key, value)]


def _statistics(key: str, value: Any) -> list[str]:
    names = (re.sub(r"l[12]$", r"\g<0>_norm", name.lower()) for name in _texts(key, value))
    return [checks.choice(key, name, _STATISTICS) for name in names]


def _word(key: str, value: Any) -> str:
    return values.as_text(key, value).lower()


def _open_ended(key: str, value: Any) -> Any:
    """A switch, a table or a list, which the rules or the profiler check themselves."""
    if values.is_flag(value):
        return values.as_flag(key, value)
    if isinstance(value, Mapping) or str(value).lstrip().startswith("{"):
        return values.as_table(key, value)
    return values.as_list(key, value)


def _setting(name: str, read: Reader) -> Reader:
    """Checked as it is read, so that an error can name the key as its source spells it."""

    def checked(key: str, value: Any) -> Any:
        result = read(key, value)
        check_setting(name, key, result)
        return result

    return checked


SCHEDULE: dict[str, Reader] = {
    "save_interval": lambda key, value: values.as_whole_number(key, value, 1),
    "start_step": values.as_whole_number,
    "end_step": values.as_whole_number,
    "save_steps": _steps,
}
_SCHEDULES = SCHEDULE | {f"{mode}.{key}": read for mode in MODES for key, read in SCHEDULE.items()}
_REDUCTION: dict[str, Reader] = {
    "reductions": _statistics,
    "save_raw_tensor": values.as_flag,
    "save_shape": values.as_flag,
}
_PATTERNS: dict[str, Reader] = {
    "include_regex": lambda key, value: checks.patterns(key, _texts(key, value))
}
_PLAIN: dict[str, Reader] = {
    **dict.fromkeys(("out_dir", "tensorboard_dir", "spool_dir", "chief_worker"), values.as_text),
    **dict.fromkeys(SWITCHES, values.as_flag),
    **dict.fromkeys(("rank", "world_size", "flush_secs", "max_overhead"), values.as_number),
    **dict.fromkeys(("queue_bytes", "max_bytes"), values.as_size),
    **dict.fromkeys(("rules", "profile"), _open_ended),
    "on_finding": _word,
    "incidents": lambda key, value: "off" if value is False else _word(key, value),
    "include_collections": _texts,
}

HOOK_KEYS: dict[str, Reader] = {
    **_SCHEDULES,
    **_REDUCTION,
    **_PATTERNS,
    **{name: _setting(name, read) for name, read in _PLAIN.items()},
    "include_workers": lambda key, value: checks.choice(key, _word(key, value), ("one", "all")),
}
COLLECTION_KEYS: dict[str, Reader] = {
    **_SCHEDULES,
    **_REDUCTION,
    **_PATTERNS,
    "tensor_names": _texts,
    "save_histogram": values.as_flag,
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
        made.append(
            Collection(
                name,
                own.get("include_regex"),
                own.get("tensor_names"),
                reduction_config(own),
                _save_config(own, collection_key(name, "")),
                own.get("save_histogram", True),
            )
        )
    return tuple(made)


def reduction_config(stated: Mapping[str, Any]) -> ReductionConfig | None:
    if stated.keys().isdisjoint(_REDUCTION):
        return None
    lists: dict[str, Any] = {}
    for name in _statistics("reductions", stated.get("reductions", [])):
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
        try:
            return SaveConfigMode(**{key: stated.get(prefix + key) for key in SCHEDULE})
        except ConfigError as error:
            raise ConfigError(f"{place}{prefix}{error}") from None

    by_mode = {mode: schedule(f"{prefix}.") for prefix, mode in MODES.items()}
    given = {mode: each for mode, each in by_mode.items() if each != SaveConfigMode()}
    return SaveConfig(given, **vars(schedule("")))
