"""The model being trained, whether by `train` or by `cv`."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import xgboost
from packaging.version import Version
from xgboost import Booster

#: In older versions a slice restarts its thread's random numbers, which training samples from.
_SLICING_RESEEDS = Version(xgboost.__version__) < Version("3.2")


class Ensemble:
    """One booster, or one for each fold.

    Asking a booster anything makes it seed XGBoost's random numbers, which the folds of `cv`
    share. So nothing here may be used on folds until their first round has run.
    """

    def __init__(self, model: Any) -> None:
        folds = getattr(model, "cvfolds", None)
        self.is_cv = folds is not None
        self.boosters: list[Booster] = [model] if folds is None else [fold.bst for fold in folds]
        self._last_slice: tuple[int, int, list[Booster]] = (0, 0, [])

    @property
    def rounds(self) -> int:
        return self.boosters[0].num_boosted_rounds()

    def read_config(self) -> dict[str, Any]:
        """The learner's parameters as they are now: a callback may change them."""
        return dict(json.loads(self.boosters[0].save_config())["learner"])

    @cached_property
    def _first_config(self) -> dict[str, Any]:
        return self.read_config()

    @property
    def booster_type(self) -> str:
        return str(self._first_config["gradient_booster"]["name"])

    @property
    def objective(self) -> str:
        return str(self._first_config["objective"]["name"])

    @property
    def has_trees(self) -> bool:
        return self.booster_type != "gblinear"

    @property
    def has_vector_leaves(self) -> bool:
        strategy = self._first_config["learner_train_param"].get("multi_strategy")
        return bool(strategy == "multi_output_tree")

    @cached_property
    def tree_parameters(self) -> dict[str, str]:
        return tree_parameters(self._first_config)

    @property
    def only_appends(self) -> bool:
        """Whether a round leaves what the earlier ones predict as it was. Dropout does not."""
        booster = self._first_config["gradient_booster"]
        dropout = booster.get("dart_train_param", {})
        drops = any(float(dropout.get(key, 0)) for key in ("rate_drop", "one_drop"))
        return self.has_trees and not drops and not self.is_refreshing

    @property
    def is_refreshing(self) -> bool:
        """Whether the rounds revise an earlier model's trees. It cannot be sliced meanwhile."""
        # The configuration never admits to process_type="update", but it lists the updaters.
        booster = self._first_config["gradient_booster"]
        parameters = booster.get("gbtree", booster).get("gbtree_train_param", {})
        return self.has_trees and "grow" not in parameters["updater"]

    @cached_property
    def feature_names(self) -> list[str]:
        booster = self.boosters[0]
        return list(booster.feature_names or (f"f{i}" for i in range(booster.num_features())))

    def since(self, first_round: int) -> list[Booster]:
        """Each booster's trees from that round on, at a cost that the earlier ones don't add to."""
        span = (first_round, self.rounds)
        if self._last_slice[:2] != span:
            self._last_slice = (*span, [_slice(booster, *span) for booster in self.boosters])
        return self._last_slice[2]


def _slice(booster: Booster, start: int, stop: int) -> Booster:
    if not _SLICING_RESEEDS:
        return booster[start:stop]
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(booster.__getitem__, slice(start, stop)).result()


def tree_parameters(config: dict[str, Any]) -> dict[str, str]:
    booster = config["gradient_booster"]
    return dict(booster.get("gbtree", booster).get("tree_train_param", {}))
