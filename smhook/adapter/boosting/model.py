"""The facts that a boosting framework states."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from smhook.values.statistics import Array

#: The evaluation set, the metric, its value, and in cross-validation its deviation over the folds.
Score = tuple[str, str, float, float | None]


class Data(NamedTuple):
    """`train_data` or `validation_data`. `native` is the form that the model predicts from."""

    native: Any
    rows: int
    columns: int
    labels: Array | None


class Node(NamedTuple):
    #: A leaf's is its value.
    gain: float
    cover: float
    feature: int | None = None
    #: Where a row goes if it passes the test, if it fails, and if its value is missing.
    children: Sequence[int] = ()
    threshold: float = math.nan
    categories: Sequence[object] = ()


class Tree(NamedTuple):
    #: The numbers of the nodes at each depth.
    levels: list[list[int]]
    node: Callable[[int], Node]


class BoostedModel(ABC):
    """The model of one fit. Of several folds, trees are the first's and the rest is pooled."""

    #: How many rounds it held before this fit.
    first_round: int

    # `inspect` sets the rest.
    feature_names: Sequence[str]
    is_classifier: bool
    #: Whether a round leaves what the earlier ones predict as it was. Dropout does not.
    only_appends: bool
    #: Why it cannot give "trees", "importance" or "shap", for each that it cannot.
    obstacles: Mapping[str, str]
    #: The keys of `importance`: "weight", and any of "total_gain" and "total_cover".
    importance_types: Sequence[str]
    #: These two are 0 where there is none, or it is not known.
    depth_limit: int
    training_rows: int = 0
    #: The metrics that should fall, and the set that is trained on. Without any, names decide.
    falling_metrics: Sequence[str] = ()
    training_set: str | None = None

    @abstractmethod
    def inspect(self) -> None:
        """Called once, after the first round. Until then only `rounds` may be asked."""

    @abstractmethod
    def rounds(self) -> int:
        """How many it holds now."""

    @abstractmethod
    def parameters(self) -> Mapping[str, Any]:
        """As they are now: a callback may change them."""

    @abstractmethod
    def importance(self) -> Mapping[str, Mapping[str, float]]:
        """Sums over the whole model, by type and then by feature. Unused features are absent."""

    @abstractmethod
    def latest_trees(self) -> list[Tree]:
        """Those that the round has added."""

    @abstractmethod
    def predictions(self, data: Data) -> Array: ...

    def class_scores(self, data: Data) -> Array:
        """A column for each class, or the probability of the second of two."""
        return self.predictions(data)

    @abstractmethod
    def shap(self, data: Data, first_round: int) -> Array:
        """Of the rounds from that one on: by row, class if several, and feature, the bias last."""
