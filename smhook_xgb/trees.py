"""Reading trees from XGBoost's JSON model, which has a list for each field, indexed by node."""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from xgboost import Booster

from smhook.adapter.boosting import Node, Tree

_NO_CHILD = -1


def trees_of(booster: Booster) -> list[Tree]:
    dumped = _decode(booster.save_raw("json"))["learner"]["gradient_booster"]
    trees = dumped.get("gbtree", dumped)["model"]["trees"]
    return [Tree(list(_levels(each)), functools.partial(_node, each)) for each in trees]


def _decode(text: bytearray) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # a NaN or an infinity, which only the slower reader takes
        return json.loads(text)


def _levels(tree: dict[str, Any]) -> Iterator[list[int]]:
    """Pruned nodes are still in the lists, but cannot be reached."""
    left, right = tree["left_children"], tree["right_children"]
    level = [0]
    while level:
        yield level
        level = [side[node] for node in level if left[node] != _NO_CHILD for side in (left, right)]


def _node(tree: dict[str, Any], node: int) -> Node:
    # Trees with vector leaves lack some fields, depending on XGBoost's version.
    gain, cover, condition = (
        float(np.float32(tree[field][node])) if tree.get(field) else math.nan
        for field in ("loss_changes", "sum_hessian", "split_conditions")
    )
    left, right = tree["left_children"][node], tree["right_children"][node]
    if left == _NO_CHILD:
        is_vector = int(tree["tree_param"]["size_leaf_vector"]) > 1
        return Node(math.nan if is_vector else condition, cover)
    feature, missing = tree["split_indices"][node], left if tree["default_left"][node] else right
    if not tree["split_type"][node]:
        return Node(gain, cover, feature, (left, right, missing), condition)
    place = tree["categories_nodes"].index(node)
    start = tree["categories_segments"][place]
    going_right = tree["categories"][start : start + tree["categories_sizes"][place]]
    return Node(gain, cover, feature, (right, left, missing), categories=going_right)
