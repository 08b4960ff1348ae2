"""What LightGBM tells of the model being trained, whether by `train` or by `cv`."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from lightgbm import Booster

from smhook.adapter import Array
from smhook.adapter.boosting import BoostedModel, Data, Node, Score, Tree

_CHILDREN = re.compile(r"\nleft_child=(.*)\nright_child=(.*)")
_OLD_CV = "cv_agg"  # before LightGBM 4.6, the name of every set in `cv`


def read_data(data: Any) -> Data:
    features, labels = data if isinstance(data, tuple) else (data, None)
    rows, columns = np.shape(features)
    labels = None if labels is None else np.asarray(labels, np.float32)
    return Data((features, labels), rows, columns, labels)


def scores_of(env: Any) -> Iterator[Score]:
    for result in env.evaluation_result_list:
        eval_set, metric = result[1].split(" ", 1) if result[0] == _OLD_CV else result[:2]
        yield eval_set, metric, result[2], result[4] if len(result) > 4 else None


class Ensemble(BoostedModel):
    def __init__(self, env: Any) -> None:
        self.native = env.model
        should_rise = (result[3] for result in env.evaluation_result_list)
        self._results = list(zip(scores_of(env), should_rise, strict=True))
        self._boosters = vars(env.model).get("boosters") or [env.model]
        self._first = self._boosters[0]
        self.first_round = self._held = env.begin_iteration or self.rounds() - 1

    def inspect(self) -> None:
        settings, is_cv = self.parameters(), self._first is not self.native
        self.feature_names = self._first.feature_name()
        self.is_classifier = str(settings.get("objective")).startswith(("binary", "multiclass"))
        self.only_appends = settings["boosting"] == "gbdt" and not is_cv  # folds may stall apart
        self.obstacles = {"shap": "linear trees have none"} if settings.get("linear_tree") else {}
        self.importance_types = ("weight", "total_gain")
        limits = (settings["max_depth"], settings["num_leaves"] - 1)
        self.depth_limit = min(limit for limit in limits if limit > 0)
        self.training_rows = self._first.train_set.num_data()
        self.falling_metrics = [score[1] for score, should_rise in self._results if not should_rise]
        unlisted = {score[0] for score, _ in self._results} - set(self._first.name_valid_sets)
        self.training_set = "train" if is_cv else min(unlisted, default=None)
        # Predicting sets these for the whole process, training included.
        self._options = {key: settings[key] for key in ("num_threads", "verbosity")}

    def count_round(self) -> None:
        """A round that finds no split adds no tree."""
        self._held_before, self._held = self._held, self.rounds()

    def rounds(self) -> int:
        return int(self._first.current_iteration())

    def parameters(self) -> dict[str, Any]:
        """The model's text has them all, each under its main name."""
        values = dict(re.findall(r"^\[(\w+): (.+)\]$", self._first.model_to_string(1), re.M))
        for name, text in values.items():
            with contextlib.suppress(ValueError):
                values[name] = json.loads(text)
        return values

    def importance(self) -> dict[str, dict[str, float]]:
        splits, gains = (
            np.sum([booster.feature_importance(kind, -1) for booster in self._boosters], axis=0)
            for kind in ("split", "gain")
        )
        return {
            kind: {name: float(sums[i]) for i, name in enumerate(self.feature_names) if splits[i]}
            for kind, sums in (("weight", splits), ("total_gain", gains))
        }

    def latest_trees(self) -> list[Tree]:
        """The text has their shapes. The JSON takes five times as long, so is made on demand."""
        first, text = self._held_before, self._first.model_to_string(1, self._held_before)
        dump = functools.cache(lambda: self._first.dump_model(1, first)["tree_info"])
        return [
            Tree(_levels(*children), _nodes(dump, place))
            for place, children in enumerate(_CHILDREN.findall(text))
        ]

    def predictions(self, data: Data) -> Array:
        return self._predict(self._boosters, data.native[0])

    def shap(self, data: Data, first_round: int) -> Array:
        features = data.native[0].toarray() if hasattr(data.native[0], "nnz") else data.native[0]
        # Copies: a booster that has been explained and then grows crashes when explained again.
        new = [Booster(model_str=x.model_to_string(-1, first_round)) for x in self._boosters]
        values = self._predict(new, features, pred_contrib=True)
        is_flat = values.shape[1] == data.columns + 1
        return values if is_flat else values.reshape(data.rows, -1, data.columns + 1)

    def _predict(self, boosters: list[Booster], features: Any, **options: Any) -> Array:
        each = [booster.predict(features, **options, **self._options) for booster in boosters]
        return np.asarray(np.mean(each, axis=0))


def _levels(*children: str) -> list[list[int]]:
    """Nodes are numbered level by level. In the text, a child below 0 is a leaf."""
    sides = [[*map(int, side.split())] for side in children]
    levels, splits = [[0]], [0] if sides[0] else []
    while splits:
        first = levels[-1][-1] + 1
        levels.append(list(range(first, first + 2 * len(splits))))
        splits = [side[split] for split in splits for side in sides if side[split] >= 0]
    return levels


def _nodes(dump: Callable[[], Any], place: int) -> Callable[[int], Node]:
    @functools.cache
    def read() -> list[Node]:
        dumped, nodes = [dump()[place]["tree_structure"]], []
        for node in dumped:
            is_split = "left_child" in node
            nodes.append(_node(node, len(dumped) if is_split else None))
            dumped += (node["left_child"], node["right_child"]) if is_split else ()
        return nodes

    return lambda number: read()[number]


def _node(node: dict[str, Any], left: int | None) -> Node:
    if left is None:
        return Node(float(node["leaf_value"]), float(node.get("leaf_weight", 0)))
    test, is_numeric = node["threshold"], node["decision_type"] == "<="
    # Where training saw no missing value, one counts as 0.
    is_left = test >= 0 if is_numeric and node["missing_type"] == "None" else node["default_left"]
    split = (float(node["split_gain"]), float(node["internal_weight"]), node["split_feature"])
    rest = (float(test), ()) if is_numeric else (np.nan, test.split("||"))
    return Node(*split, (left, left + 1, left if is_left else left + 1), *rest)
