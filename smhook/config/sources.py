"""Settings from their sources: arguments beat the environment, which beats the file."""

import contextlib
import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from smhook._messages import log
from smhook.config import checks, document, files, keys
from smhook.config.keys import Stated
from smhook.config.settings import Settings
from smhook.exceptions import ConfigError

SAGEMAKER_CONFIG_DIR = "/opt/ml/input/config"

_VARIABLES = {f"SMHOOK_{key.upper().replace('.', '_')}": key for key in keys.HOOK_KEYS}


class MissingOutDir(ConfigError):
    """No source says where to record."""


def resolve_settings(arguments: Mapping[str, Any]) -> Settings:
    """Settings from the arguments that a hook was given; those left out are absent."""
    _warn_of_misspelt_variables()
    sources = Sources.gather(arguments)
    path = sources.path
    return sources.settle(document.parse_hook_file(files.read_bytes(path), path) if path else {})


def find_config_file(arguments: Mapping[str, Any]) -> str | None:
    """The file that a hook with these arguments reads. One named outright must exist."""
    named = arguments.get("config_file") or _variable("SMHOOK_CONFIG")
    if named:
        return str(checks.checked("config_file", named, checks.Place))
    # As under smdebug, a script that picks its own out_dir takes nothing from SageMaker's folder.
    default = None if "out_dir" in arguments else f"{SAGEMAKER_CONFIG_DIR}/debughookconfig.json"
    return _if_present(_variable("SMDEBUG_CONFIG_FILE_PATH") or default)


@dataclass(frozen=True)
class Sources:
    """All but the file's content, which may be edited later."""

    arguments: Mapping[str, Any]
    environment: Stated
    path: str | None

    @classmethod
    def gather(cls, arguments: Mapping[str, Any]) -> "Sources":
        path = find_config_file(arguments)
        given = {name: value for name, value in arguments.items() if name != "config_file"}
        if (key := "include_workers") in given:
            workers = checks.checked(key, given.pop(key), keys.HOOK_KEYS[key])
            given["save_all_workers"] = given.get("save_all_workers") or workers == "all"
        default = path and f"{SAGEMAKER_CONFIG_DIR}/tensorboardoutputconfig.json"
        tensorboard = _if_present(_variable("TENSORBOARD_CONFIG_FILE_PATH") or default)
        environment = document.read_tensorboard_file(tensorboard) if tensorboard else {}
        for variable, key in _VARIABLES.items():
            if value := _variable(variable):
                environment[key] = checks.checked(
                    variable, value, keys.HOOK_KEYS[key], is_text=True
                )
        return cls(given, environment, path)

    def overrides(self, key: str, value: Any) -> bool:
        """Whether an argument or a variable beats this key of the file."""
        setting = keys.setting_of(key)
        if key == "profile" and isinstance(value, Mapping):
            # Asking for a profile leaves it to the file to say of what.
            return self.arguments.get(key, self.environment.get(key, True)) is not True
        if setting in self.arguments:
            return True
        if setting in ("save_config", "reduction_config"):
            return key in self.environment or key.rpartition(".")[2] in self.environment
        return setting in map(keys.setting_of, self.environment)

    def settle(self, in_file: Stated) -> Settings:
        kept = {key: value for key, value in in_file.items() if not self.overrides(key, value)}
        values = {**keys.as_arguments(kept | self.environment), **self.arguments}
        if "profile" in kept:
            values["profile"] = kept["profile"]
        if "tensorboard_dir" in values:
            values.setdefault("export_tensorboard", True)
        if "out_dir" not in values:
            raise MissingOutDir(_no_out_dir(self.path))
        values |= {"collections": keys.collections(in_file), "config_file": self.path}
        with _naming(self.path if {"rank", "world_size"} & kept.keys() else None):
            return Settings(**values, in_file=in_file)


def naming_the_file(settings: Settings) -> contextlib.AbstractContextManager[None]:
    """For checks that only the hook can make, such as of a collection's or a rule's name."""
    return _naming(settings.config_file)


@contextlib.contextmanager
def _naming(path: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if path is None or path in str(error):
            raise
        raise type(error)(f"{error} (The configuration file is {path}.)") from None


def _warn_of_misspelt_variables() -> None:
    known = {*_VARIABLES, "SMHOOK_CONFIG"}
    for variable in os.environ.keys() - known:
        if variable.startswith("SMHOOK_"):
            for meant in difflib.get_close_matches(variable, known, n=1, cutoff=0.9):
                log.warning("smhook: %s is not known. Did you mean %s?", variable, meant)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _if_present(path: str | None) -> str | None:
    place = path and os.path.abspath(os.path.expanduser(path))
    return place if place and os.path.exists(place) else None


def _no_out_dir(path: str | None) -> str:
    if path is not None:
        return f"out_dir is missing: pass it, set SMHOOK_OUT_DIR, or add it to {path}."
    expected = (
        _variable("SMDEBUG_CONFIG_FILE_PATH") or f"{SAGEMAKER_CONFIG_DIR}/debughookconfig.json"
    )
    return (
        'out_dir is missing: pass a path or URL, such as "runs/a", or set SMHOOK_OUT_DIR or '
        f"SMHOOK_CONFIG. There is no configuration file at {expected}."
    )
