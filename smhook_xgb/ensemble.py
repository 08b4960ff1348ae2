"""The model being trained, whether by `train` or by `cv`."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xgboost
from packaging.version import Version
from xgboost import Booster

from smhook.adapter import Array
from smhook.adapter.boosting import BoostedModel, Data, Tree
from smhook_xgb.trees import trees_of

#: In older versions a slice restarts its thread's random numbers, which training samples from.
_SLICING_RESEEDS = Version(xgboost.__version__) < Version("3.2")
_REFRESHING = 'XGBoost does not give out a round\'s trees under process_type="update"'


class Ensemble(BoostedModel):
    """One booster, or one for each fold.

    Asking a booster anything makes it seed XGBoost's random numbers, which the folds of `cv`
    share. So nothing is asked of folds until their first round has run.
    """

    def __init__(self, model: Any) -> None:
        folds = getattr(model, "cvfolds", None)
        self._boosters: list[Booster] = [model] if folds is None else [fold.bst for fold in folds]
        self.first_round = self.rounds() if folds is None else 0
        self._last_slice: tuple[int, int, list[Booster]] = (0, 0, [])
        self._rounds_counted = 0
        #: The trees that were read last, and their round.
        self._trees: tuple[int, list[Tree]] = (-1, [])

    def inspect(self) -> None:
        settings, first = self.parameters(), self._boosters[0]
        self._objective, self._is_linear = settings["objective"], settings["booster"] == "gblinear"
        self.feature_names = first.feature_names or [f"f{i}" for i in range(first.num_features())]
        self.is_classifier = self._objective.startswith(("binary:", "multi:"))
        self.depth_limit = settings.get("max_depth", 0)
        obstacles = self.obstacles = {}
        if self._is_linear:
            obstacles["trees"] = "a gblinear model has no trees"
        # The configuration never admits to process_type="update", but it lists the updaters.
        elif "grow" not in settings["updater"]:
            obstacles["trees"] = obstacles["importance"] = _REFRESHING
        self.only_appends = not (obstacles or settings.get("rate_drop") or settings.get("one_drop"))
        if settings.get("multi_strategy") == "multi_output_tree":
            obstacles["shap"] = "XGBoost has no SHAP values for multi_output_tree"
        self.importance_types = ["weight"] if obstacles else ["weight", "total_gain", "total_cover"]
        self._totals = {kind: defaultdict[str, float](float) for kind in self.importance_types}

    def rounds(self) -> int:
        return self._boosters[0].num_boosted_rounds()

    def parameters(self) -> dict[str, Any]:
        config = json.loads(self._boosters[0].save_config())["learner"]
        booster = config["gradient_booster"]
        texts = {
            **config["learner_train_param"],
            **{key: config["generic_param"].get(key) for key in ("device", "nthread", "seed")},
            **{key: config["learner_model_param"][key] for key in ("base_score", "num_class")},
            **booster.get("gbtree", booster).get("gbtree_train_param", {}),
            **booster.get("dart_train_param", {}),
            **booster.get("gblinear_train_param", {}),
            **booster.get("gbtree", booster).get("tree_train_param", {}),
        }
        for group in (config["objective"], booster.get("updater")):
            for parameters in group.values() if isinstance(group, dict) else ():
                texts |= parameters if isinstance(parameters, dict) else {}
        values = {key: _parse(text) for key, text in texts.items() if text}
        return values | {"eval_metric": [metric["name"] for metric in config["metrics"]]}

    def importance(self) -> Mapping[str, Mapping[str, float]]:
        if self._is_linear:
            each = [booster.get_score(importance_type="weight") for booster in self._boosters]
            return {"weight": {x: float(np.abs([s[x] for s in each]).sum()) for x in each[0]}}
        added: list[tuple[dict[str, float], Any]] = [
            (totals, booster.get_score(importance_type=kind))
            for booster in self._since(self._rounds_counted)
            for kind, totals in self._totals.items()
        ]
        self._rounds_counted = self.rounds()
        for totals, scores in added:
            for feature, score in scores.items():
                totals[feature] += score
        return self._totals

    def latest_trees(self) -> list[Tree]:
        latest = self.rounds() - 1
        if self._trees[0] != latest:
            self._trees = (latest, trees_of(self._since(latest)[0]))
        return self._trees[1]

    def predictions(self, data: Data) -> Array:
        # A booster keeps its margins for each DMatrix, and runs only the trees added since.
        return _predict(self._boosters, data)

    def class_scores(self, data: Data) -> Array:
        return _predict(self._boosters, data, output_margin=self._objective.startswith("multi:"))

    def shap(self, data: Data, first_round: int) -> Array:
        return _predict(self._since(first_round), data, pred_contribs=True)

    def _since(self, first_round: int) -> list[Booster]:
        """Each booster's trees from that round on, at a cost that the earlier ones don't add to."""
        if not first_round:
            return self._boosters
        span = (first_round, self.rounds())
        if self._last_slice[:2] != span:
            self._last_slice = (*span, [_slice(booster, *span) for booster in self._boosters])
        return self._last_slice[2]


def _slice(booster: Booster, start: int, stop: int) -> Booster:
    if not _SLICING_RESEEDS:
        return booster[start:stop]
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(booster.__getitem__, slice(start, stop)).result()


def _predict(boosters: Sequence[Booster], data: Data, **options: Any) -> Array:
    # The scikit-learn API names features where a DMatrix made from an array has no names.
    is_named = data.native.feature_names is not None and boosters[0].feature_names is not None
    each = [b.predict(data.native, validate_features=is_named, **options) for b in boosters]
    return np.asarray(np.mean(each, axis=0, dtype=np.float64))


def _parse(text: str) -> int | float | str:
    number = text.strip("[]")
    with contextlib.suppress(ValueError):
        return int(number)
    with contextlib.suppress(ValueError):
        return float(str(np.float32(number)))  # XGBoost prints 0.3 as 0.300000012
    return text
