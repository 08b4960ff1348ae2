"""Boosted trees."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from smhook.capture.open_step import OpenStep
from smhook.rules.context import place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Count, Pattern, Share
from smhook.rules.probe import FedProbe
from smhook.rules.rule import Rule
from smhook.values import names
from smhook.values.step import Step

_ROUNDS = 10  # the first trees all split on the strongest feature
_FEWEST_FEATURES = 4
_DEEP = 12
_ROWS_IN_A_LEAF = 20


def settles_depth(depth: float, depth_limit: float) -> bool:
    """Whether a tree is as deep as a modest limit allows, so that later ones tell no more."""
    return 0 < depth == depth_limit <= _DEEP


class TreesProbe(FedProbe):
    """A round's deepest tree, the depth allowed, its mean count of leaves, and the training rows.

    `depth_limit` and `rows` are 0 where there is none, or it is not known.
    """

    def __call__(
        self, step: OpenStep, depth: int, depth_limit: int, leaves: float, rows: int
    ) -> None:
        step.probe(names.TREE_DEPTH, depth)
        step.probe(names.TREE_DEPTH_LIMIT, depth_limit)
        step.probe(names.TREE_LEAVES, leaves)
        step.probe(names.TREE_ROWS, rows)


class ImportanceProbe(FedProbe):
    """The gain of each feature used so far, and how many features the data has."""

    def __call__(self, step: OpenStep, total_gain: Mapping[str, float], features: int) -> None:
        total = sum(total_gain.values())
        if total > 0 and self.is_turn():
            top = sorted(total_gain.items(), key=lambda item: -item[1])[:10]
            shares = [[name, gain / total] for name, gain in top]
            step.note(names.IMPORTANCE, shares=shares, features=features)


@dataclass(kw_only=True, eq=False)
class FeatureImportanceOverweight(Rule):
    """A few features hold nearly all the importance, as when one leaks the label."""

    threshold: Share = 0.92
    nfeatures: Count = 1
    tensor_regex: Pattern | None = None

    needs = "the feature importances of boosted trees"
    every_step = False
    explains = ("tree_depth",)

    def start(self) -> None:
        self._latest: tuple[Step, dict[str, float], float] | None = None

    def observe(self, step: Step) -> Finding | None:
        matches = re.compile(self.tensor_regex or "^feature_importance/total_gain/").search
        shares = {name: x for name, x in step.scalars.items() if matches(name)}
        total = sum(shares.values())
        shares = {name.rpartition("/")[2]: x / total for name, x in shares.items() if total > 0}
        features = self._latest[2] if self._latest else len(shares)
        for note in step.notes:
            if note.kind == names.IMPORTANCE:
                shares, features = shares or dict(note.data["shares"]), note.data["features"]
        if not shares:
            return None
        self.has_data = True
        self._latest = (place_of(step), shares, max(features, len(shares)))
        return self.conclude() if step.mode_step >= _ROUNDS - 1 else None

    def conclude(self) -> Finding | None:
        if self._latest is None:
            return None
        step, shares, features = self._latest
        top = sorted(shares, key=lambda name: -shares[name])[: self.nfeatures]
        held = sum(shares[name] for name in top)
        is_narrow = features < self.nfeatures + _FEWEST_FEATURES
        self.skip_reason = "no data: of so few features, one may lead" if is_narrow else None
        if not held > self.threshold or is_narrow:  # it is NaN once the gains have overflowed
            return None
        return self.finding(
            step,
            f"{', '.join(top)} holds {held:.0%} of the importance of {features} features.",
            "Check that it does not leak the label, and is known when predictions are made.",
            tensor=top[0],
        )


@dataclass(kw_only=True, eq=False)
class TreeDepth(Rule):
    """The first trees cannot grow, or grow until they memorise the data."""

    depth: Count | None = None

    needs = "the depth of boosted trees"
    every_step = False
    explains = ("loss_not_decreasing", "overfit", "overtraining", "feature_importance_overweight")

    def start(self) -> None:
        self._first: Step | None = None
        self._depths: list[float] = []
        self._numbers: dict[str, float] = {}

    def observe(self, step: Step) -> Finding | None:
        depth = step.scalars.get(names.TREE_DEPTH)
        if depth is None and "trees/Node" in step.tensors:
            depth = math.floor(math.log2(step.tensors["trees/Node"].max(initial=0) + 1))
        # Later trees are rightly small: little is left for them to fit.
        if depth is None or len(self._depths) >= _ROUNDS:
            return None
        if self._first is None:
            self._first, self._numbers = place_of(step), dict(step.scalars)
        self.has_data = True
        self._depths.append(depth)
        is_deep = len(self._depths) == 3 and min(self._depths) > _DEEP
        is_settled = settles_depth(depth, step.scalars.get(names.TREE_DEPTH_LIMIT, 0))
        return self.conclude() if is_deep or is_settled or len(self._depths) == _ROUNDS else None

    def conclude(self) -> Finding | None:
        if self._first is None:
            return None
        deepest, limit = max(self._depths), self._numbers.get(names.TREE_DEPTH_LIMIT, 0)
        leaves, rows = (self._numbers.get(x, 0) for x in (names.TREE_LEAVES, names.TREE_ROWS))
        if self.depth is not None:
            is_shallow = deepest < self.depth
        else:
            is_stunted = deepest <= 1 and not 0 < limit <= 2 and not self.context.has_learnt
            is_shallow = deepest == 0 or (is_stunted and not self.context.resumed)
            if self.context.resumed:
                self.skip_reason = "the first trees were grown before this attempt"
        if is_shallow:
            allowed = f", where the parameters allow {limit:.0f}" if limit else ""
            message = f"The first trees are at most {deepest:.0f} deep{allowed}."
            advice = (
                "Lower reg_alpha and what a split needs (gamma and min_child_weight; in LightGBM, "
                "min_split_gain and min_child_samples), and check the labels and features."
            )
        elif self.depth is None and deepest > _DEEP and leaves * _ROWS_IN_A_LEAF >= rows:
            size = f", with {leaves:.0f} leaves for {rows:.0f} rows" if rows else ""
            message = f"The first trees are up to {deepest:.0f} deep{size}."
            advice = "Set max_depth to between 4 and 8, or raise min_child_weight."
        else:
            return None
        return self.finding(self._first, message, advice)
