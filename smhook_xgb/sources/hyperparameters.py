import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from smhook_xgb.ensemble import tree_parameters
from smhook_xgb.sources.source import Source


class Hyperparameters(Source):
    """Those that the hook was given; without any, those that the booster is using."""

    collections = ("hyperparameters",)

    def names(self) -> Iterable[str]:
        return self.values().keys()

    def values(self) -> Mapping[str, Any]:
        given = self.given.hyperparameters
        values = in_use(self.ensemble.read_config()) if given is None else given
        return {f"hyperparameters/{key}": _storable(value) for key, value in values.items()}


def in_use(config: dict[str, Any]) -> dict[str, Any]:
    booster = config["gradient_booster"]
    texts = {
        **config["learner_train_param"],
        **{key: config["generic_param"].get(key) for key in ("device", "nthread", "seed")},
        **{key: config["learner_model_param"][key] for key in ("base_score", "num_class")},
        **booster.get("gbtree", booster).get("gbtree_train_param", {}),
        **booster.get("dart_train_param", {}),
        **booster.get("gblinear_train_param", {}),
        **tree_parameters(config),
    }
    for group in (config["objective"], booster.get("updater")):
        for parameters in group.values() if isinstance(group, dict) else ():
            texts |= parameters if isinstance(parameters, dict) else {}
    values = {key: _parse(text) for key, text in texts.items() if text}
    return values | {"eval_metric": [metric["name"] for metric in config["metrics"]]}


def _parse(text: str) -> int | float | str:
    number = text.strip("[]")
    with contextlib.suppress(ValueError):
        return int(number)
    with contextlib.suppress(ValueError):
        return float(str(np.float32(number)))  # XGBoost prints 0.3 as 0.300000012
    return text


def _storable(value: Any) -> Any:
    """Numbers, text and lists of them stay as they are. The rest, such as None, becomes text."""
    with contextlib.suppress(ValueError):
        array = np.asarray(value)
        if array.dtype.kind in "biufU":
            return array
    return np.asarray(getattr(value, "__name__", None) or str(value))
