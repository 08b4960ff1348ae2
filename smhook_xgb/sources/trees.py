"""The trees that the latest round added. In `cv`, the first fold's."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from smhook.adapter import OpenStep
from smhook.probes import Probes
from smhook_xgb.ensemble import Ensemble
from smhook_xgb.sources.source import Source

#: One tree as XGBoost's JSON model has it: a list for each field, indexed by node.
Tree = dict[str, Any]

_COLUMNS = (
    *("Tree", "Node", "ID", "Feature", "Split", "Yes", "No", "Missing"),
    *("Gain", "Cover", "Category"),
)
_NO_TEXT = "nan"  # what smdebug stored for an empty cell
_NO_CHILD = -1


class _OfTrees(Source):
    slices = True

    def obstacle(self) -> str | None:
        return super().obstacle() if self.ensemble.has_trees else "a gblinear model has no trees"


class TreeSize(_OfTrees):
    collections = ("health",)

    def feed(self, probes: Probes, step: OpenStep) -> None:
        trees = [list(_levels(tree)) for tree in _latest_trees(self.ensemble)]
        nodes = sum(len(level) for levels in trees for level in levels) / len(trees)
        data = self.given.train_data
        probes.trees(
            step,
            depth=max(map(len, trees)) - 1,
            depth_limit=int(self.ensemble.tree_parameters["max_depth"]),
            leaves=(nodes + 1) / 2,
            rows=0 if data is None else data.num_row(),
        )


class Trees(_OfTrees):
    """The columns of `Booster.trees_to_dataframe`, which would dump every tree in every round."""

    collections = ("trees",)

    def names(self) -> Iterable[str]:
        return [f"trees/{column}" for column in _COLUMNS]

    def values(self) -> Mapping[str, Any]:
        trees = _latest_trees(self.ensemble)
        first = (self.ensemble.rounds - 1) * len(trees)
        rows = [
            self._row(tree, number, node)
            for number, tree in enumerate(trees, first)
            for node in sorted(node for level in _levels(tree) for node in level)
        ]
        return dict(zip(self.names(), map(np.array, zip(*rows, strict=True)), strict=True))

    def _row(self, tree: Tree, number: int, node: int) -> tuple[Any, ...]:
        place, cover = (number, node, f"{number}-{node}"), _number(tree, "sum_hessian", node)
        left, right = tree["left_children"][node], tree["right_children"][node]
        if left == _NO_CHILD:
            is_vector = int(tree["tree_param"]["size_leaf_vector"]) > 1
            value = math.nan if is_vector else _number(tree, "split_conditions", node)
            return (*place, "Leaf", math.nan, *[_NO_TEXT] * 3, value, cover, _NO_TEXT)
        missing = left if tree["default_left"][node] else right
        if tree["split_type"][node]:  # the listed categories go right
            split, children, category = math.nan, (right, left, missing), _categories(tree, node)
        else:
            split, children = _number(tree, "split_conditions", node), (left, right, missing)
            category = _NO_TEXT
        feature = self.ensemble.feature_names[tree["split_indices"][node]]
        targets = [f"{number}-{child}" for child in children]
        gain = _number(tree, "loss_changes", node)
        return (*place, feature, split, *targets, gain, cover, category)


def _latest_trees(ensemble: Ensemble) -> list[Tree]:
    model = json.loads(ensemble.since(ensemble.rounds - 1)[0].save_raw("json"))
    booster = model["learner"]["gradient_booster"]
    return list(booster.get("gbtree", booster)["model"]["trees"])


def _levels(tree: Tree) -> Iterator[list[int]]:
    """The nodes at each depth. Pruned ones are still in the lists, but cannot be reached."""
    left, right = tree["left_children"], tree["right_children"]
    level = [0]
    while level:
        yield level
        level = [side[node] for node in level if left[node] != _NO_CHILD for side in (left, right)]


def _number(tree: Tree, field: str, node: int) -> float:
    """Trees with vector leaves lack some fields, depending on XGBoost's version."""
    return float(np.float32(tree[field][node])) if tree.get(field) else math.nan


def _categories(tree: Tree, node: int) -> str:
    place = tree["categories_nodes"].index(node)
    start = tree["categories_segments"][place]
    return ",".join(map(str, tree["categories"][start : start + tree["categories_sizes"][place]]))
