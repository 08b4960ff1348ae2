"""Rows folded by the model's own tree, for the page's maps and for the table of layers."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_MOST_BRANCHES = 48


class Node(NamedTuple):
    path: str
    #: The numbers of all the rows below it.
    rows: list[int]
    children: list["Node"]

    def to_json(self) -> object:
        """A leaf is its row's number, since a page has the row's name already."""
        return [self.path, *(x.to_json() for x in self.children)] if self.children else self.rows[0]


def tree_of(rows: Sequence[tuple[str | None, str]]) -> list[Node]:
    """Each row is its layer and its name. Branches keep the order of their first rows."""
    counts = Counter(layer for layer, _ in rows)
    paths = [layer if layer and counts[layer] == 1 else name for layer, name in rows]
    parts = [re.split(r"(?<=.)(?=[./])", layer or name) for layer, name in rows]

    def branches(some: Sequence[int], depth: int) -> list[Node]:
        groups: dict[object, list[int]] = {}
        for row in some:
            groups.setdefault(parts[row][depth] if depth < len(parts[row]) else row, []).append(row)
        return _bundled([node(each, depth + 1) for each in groups.values()])

    def node(some: list[int], depth: int) -> Node:
        if len(some) == 1:
            return Node(paths[some[0]], some, [])
        first = parts[some[0]]
        while depth < len(first) and all(parts[x][: depth + 1] == first[: depth + 1] for x in some):
            depth += 1
        return Node("".join(first[:depth]), some, branches(some, depth))

    return branches(range(len(rows)), 0)


def _bundled(nodes: list[Node]) -> list[Node]:
    """A flat model has no tree to go by, so neighbours are folded together."""
    if len(nodes) <= _MOST_BRANCHES:
        return nodes
    size = max(8, math.ceil(len(nodes) / _MOST_BRANCHES))
    bundles = (nodes[at : at + size] for at in range(0, len(nodes), size))
    return [
        Node(f"{x[0].path} … {x[-1].path}", [row for each in x for row in each.rows], _bundled(x))
        if x[1:]
        else x[0]
        for x in bundles
    ]
