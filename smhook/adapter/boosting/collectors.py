"""Each collector makes the values of one collection from the model, or feeds the rules."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from smhook.adapter.boosting.model import BoostedModel, Data, Node
from smhook.capture.looks import FIRST_LOOKS
from smhook.capture.open_step import OpenStep
from smhook.probes import Probes
from smhook.rules.builtin.trees import settles_depth
from smhook.values.info import Kind
from smhook.values.statistics import Array

_MEANS = {"total_gain": "gain", "total_cover": "cover"}
_COLUMNS = (
    *("Tree", "Node", "ID", "Feature", "Split", "Yes", "No", "Missing"),
    *("Gain", "Cover", "Category"),
)
#: By default, importance is read again after so many times as many rounds.
_GROWTH = 1.25
_NO_TEXT = "nan"  # what smdebug stored for an empty cell


class Inputs(NamedTuple):
    """What cannot be learnt from a model, and so is an argument of the hook."""

    hyperparameters: Mapping[str, Any] | None
    train_data: Data | None
    validation_data: Data | None


class Collector:
    """It lives for one fit, so it can build on what it worked out in earlier rounds."""

    #: The collections that its values are in. The first gives it its name.
    collections: ClassVar[tuple[str, ...]]
    kind: ClassVar[Kind] = Kind.TABLE
    #: Its key among the model's `obstacles`, and the hook's argument that has its data.
    reads: ClassVar[str] = ""
    argument: ClassVar[str] = ""

    def __init__(self, model: BoostedModel, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs

    @property
    def data(self) -> Data:
        data: Data = getattr(self.inputs, self.argument)
        return data

    def obstacle(self) -> str | None:
        """Why there can be no values in this fit, if there can't."""
        if self.reads in self.model.obstacles or not self.argument:
            return self.model.obstacles.get(self.reads)
        if self.data is None:
            return f"the hook has no {self.argument}"
        # XGBoost does not check this for SHAP values, and writes past the end of its buffer.
        columns, features = self.data.columns, len(self.model.feature_names)
        if columns != features:
            return f"{self.argument} has {columns} features and the model has {features}"
        return None

    def names(self) -> Iterable[str]:
        """All that `values` could hold, for patterns to be tried on."""
        return ()

    def can_wait(self) -> bool:
        """Whether one of the looks that `health` takes by default may leave it out."""
        return False

    def values(self) -> Mapping[str, Any]:
        """Numbers and arrays by name, as of the round that has just ended."""
        return {}

    def feed(self, probes: Probes, step: OpenStep) -> None:
        """Show the rules what they need. It follows `values`, on the rounds of `health`."""


class Hyperparameters(Collector):
    collections = ("hyperparameters",)

    def names(self) -> Iterable[str]:
        return self.values().keys()

    def values(self) -> Mapping[str, Any]:
        given = self.inputs.hyperparameters
        values = self.model.parameters() if given is None else given
        return {f"hyperparameters/{key}": _storable(value) for key, value in values.items()}


def _storable(value: Any) -> Array:
    """Numbers, text and lists of them stay as they are. The rest, such as None, becomes text."""
    with contextlib.suppress(ValueError):
        array = np.asarray(value)
        if array.dtype.kind in "biufU":
            return array
    return np.asarray(getattr(value, "__name__", None) or str(value))


class FeatureImportance(Collector):
    """The model's sums, and their means over a feature's splits, each scaled to sum to 1."""

    collections = ("feature_importance", "health")
    reads = "importance"
    #: The round at which it was last read.
    _read_at = 0

    def names(self) -> Iterable[str]:
        totals = self.model.importance_types
        for kind in (*totals, *(_MEANS[total] for total in totals if total in _MEANS)):
            for feature in self.model.feature_names:
                yield f"feature_importance/{kind}/{feature}"

    def can_wait(self) -> bool:
        """The first few trees are not judged, and a few more change the sums of many little."""
        return self.model.rounds() - 1 < max(FIRST_LOOKS - 1, _GROWTH * self._read_at)

    def values(self) -> Mapping[str, Any]:
        totals = self._totals = self.model.importance()
        self._read_at = self.model.rounds() - 1
        means = {
            mean: {feature: x / totals["weight"][feature] for feature, x in totals[total].items()}
            for total, mean in _MEANS.items()
            if total in totals
        }
        values = {}
        for kind, by_feature in {**totals, **means}.items():
            whole = sum(by_feature.values()) or 1.0
            for feature, score in by_feature.items():
                values[f"feature_importance/{kind}/{feature}"] = score / whole
        return values

    def feed(self, probes: Probes, step: OpenStep) -> None:
        probes.importance(step, self._totals.get("total_gain", {}), len(self.model.feature_names))


class TreeSize(Collector):
    collections = ("health",)
    reads = "trees"
    _times_read = 0
    _is_settled = False

    def can_wait(self) -> bool:
        """Only the first trees are judged, and reading one takes as long as a short round."""
        return self._is_settled or self._times_read >= FIRST_LOOKS

    def feed(self, probes: Probes, step: OpenStep) -> None:
        self._times_read += 1
        trees = [tree.levels for tree in self.model.latest_trees()] or [[[0]]]
        nodes = sum(len(level) for levels in trees for level in levels) / len(trees)
        data, depth = self.inputs.train_data, max(map(len, trees)) - 1
        self._is_settled |= settles_depth(depth, self.model.depth_limit)
        probes.trees(
            step,
            depth=depth,
            depth_limit=self.model.depth_limit,
            leaves=(nodes + 1) / 2,
            rows=self.model.training_rows or (0 if data is None else data.rows),
        )


class Trees(Collector):
    """The round's trees, in the columns of XGBoost's `trees_to_dataframe`."""

    collections = ("trees",)
    reads = "trees"

    def names(self) -> Iterable[str]:
        return [f"trees/{column}" for column in _COLUMNS]

    def values(self) -> Mapping[str, Any]:
        trees = self.model.latest_trees()
        rows = [
            self._row(number, place, tree.node(place))
            for number, tree in enumerate(trees, (self.model.rounds() - 1) * len(trees))
            for place in sorted(place for level in tree.levels for place in level)
        ]
        return dict(zip(self.names(), map(np.array, zip(*rows, strict=True)), strict=bool(rows)))

    def _row(self, tree: int, place: int, node: Node) -> tuple[Any, ...]:
        feature = "Leaf" if node.feature is None else self.model.feature_names[node.feature]
        children = [f"{tree}-{child}" for child in node.children] or [_NO_TEXT] * 3
        categories = ",".join(map(str, node.categories)) or _NO_TEXT
        split = (feature, node.threshold, *children)
        return (tree, place, f"{tree}-{place}", *split, node.gain, node.cover, categories)


class Predictions(Collector):
    collections = ("predictions",)
    kind = Kind.PREDICTION
    argument = "validation_data"

    def names(self) -> Iterable[str]:
        return self.collections

    def values(self) -> Mapping[str, Any]:
        return {"predictions": self.model.predictions(self.data).astype(np.float32)}


class Labels(Predictions):
    collections = ("labels",)
    kind = Kind.LABEL

    def obstacle(self) -> str | None:
        is_unlabelled = self.data and self.data.labels is None
        return "validation_data has no labels" if is_unlabelled else super().obstacle()

    def values(self) -> Mapping[str, Any]:
        return {"labels": self.data.labels}


class Classes(Collector):
    collections = ("health",)
    argument = "validation_data"

    def obstacle(self) -> str | None:
        has_classes = self.model.is_classifier and self.data and self.data.labels is not None
        return super().obstacle() if has_classes else "no class labels"

    def feed(self, probes: Probes, step: OpenStep) -> None:
        probes.classes(step, self.data.labels, self.model.class_scores(self.data))


class FullShap(Collector):
    """SHAP values add up over trees, so each call explains only the trees that are new."""

    collections = ("full_shap",)
    reads = "shap"
    argument = "train_data"
    _total: Any = 0.0
    _rounds_explained = 0

    def names(self) -> Iterable[str]:
        return [f"{self.collections[0]}/{feature}" for feature in self.model.feature_names]

    def values(self) -> Mapping[str, Any]:
        total = self._total + self._by_feature(self.model.shap(self.data, self._rounds_explained))
        if self.model.only_appends:
            self._total, self._rounds_explained = total, self.model.rounds()
        return dict(zip(self.names(), total.astype(np.float32), strict=True))

    def _by_feature(self, with_bias: Array) -> Array:
        return np.moveaxis(with_bias[..., :-1], -1, 0)


class AverageShap(FullShap):
    collections = ("average_shap",)

    def _by_feature(self, with_bias: Array) -> Array:
        return np.asarray(super()._by_feature(with_bias).mean(axis=1))


COLLECTORS: tuple[type[Collector], ...] = (
    *(Hyperparameters, TreeSize, Trees, FeatureImportance),
    *(Predictions, Labels, Classes, AverageShap, FullShap),
)
