"""What the hook cannot learn from a booster, and so takes as arguments."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import xgboost
from xgboost import DMatrix

from smhook.exceptions import ConfigError

#: The argument without which a collection cannot be made.
_NEEDS = {
    "average_shap": "train_data",
    "full_shap": "train_data",
    "predictions": "validation_data",
    "labels": "validation_data",
}


@dataclass(frozen=True)
class Given:
    hyperparameters: Mapping[str, Any] | None = None
    train_data: DMatrix | None = None
    validation_data: DMatrix | None = None

    def with_arguments(self, **arguments: Any) -> "Given":
        """Each is checked, and converted if need be."""
        converted: dict[str, Any] = {
            name: _as_mapping(value) if name == "hyperparameters" else _as_matrix(name, value)
            for name, value in arguments.items()
        }
        return replace(self, **converted)

    def require_data_for(self, collections: Iterable[str]) -> None:
        for name in collections:
            if name in _NEEDS and getattr(self, _NEEDS[name]) is None:
                raise ConfigError(
                    f"Collection {name!r} needs data: give the hook {_NEEDS[name]}=, "
                    "as a DMatrix or as (X, y)."
                )
            if name == "labels" and not self.has_labels:
                raise ConfigError("Collection 'labels' needs validation_data that has labels.")

    @property
    def has_labels(self) -> bool:
        return self.validation_data is not None and self.validation_data.get_label().size > 0


def _as_mapping(hyperparameters: Any) -> dict[str, Any] | None:
    try:
        return None if hyperparameters is None else dict(hyperparameters)
    except (TypeError, ValueError):
        raise ConfigError(
            f"hyperparameters must map names to values, not {hyperparameters!r}."
        ) from None


def _as_matrix(argument: str, data: Any) -> DMatrix | None:
    if data is None or isinstance(data, DMatrix):
        return data
    if xgboost.collective.is_distributed():
        raise ConfigError(
            f"{argument} must be a DMatrix in distributed training: making one is a collective "
            "call, which all workers must make together."
        )
    features, second = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    try:
        if isinstance(features, str | os.PathLike) and isinstance(second, str):
            return DMatrix(_text_file_uri(os.fspath(features), content_type=second))
        return DMatrix(features, label=second, enable_categorical=True)
    except (TypeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{argument} must be a DMatrix, features, (X, y) or (path, 'csv' or 'libsvm'): {cause}"
        ) from None


def _text_file_uri(path: str, content_type: str) -> str:
    """smdebug's form: a file whose first column is the label."""
    if "csv" in content_type.lower():
        return f"{path}?format=csv&label_column=0"
    if "libsvm" in content_type.lower():
        return f"{path}?format=libsvm"
    raise ValueError(f"the content type is {content_type!r}")
