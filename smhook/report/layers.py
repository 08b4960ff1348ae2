"""How each layer stands and how fast it is changing, as a table folded by the model's tree."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from smhook import notebook
from smhook.config import checks
from smhook.exceptions import TensorUnavailable
from smhook.reader import query, tables
from smhook.reader.journal import Integers
from smhook.reader.trial import Trial
from smhook.report.axis import Axis
from smhook.report.histories import layer_maps
from smhook.report.tree import Node, tree_of
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Floats

HEADINGS = ("layer", "type", "gradient", "update ratio", "growth", "dead", "trend")
_KEYS = _WEIGHTS, _GRADIENTS, _UPDATES, _DEAD = "weights", "gradients", "updates", "dead"
_MOST_ROWS, _MOST_LOOKS = 64, 200
#: By this factor a layer's pace must change to be a trend.
_TREND = 2.0
_ODD = ("not finite", "still")


@dataclass(frozen=True)
class Layer:
    """A layer, or a branch of the model's tree. What the run does not have is None."""

    name: str
    type: str | None
    #: Its depth in the tree, and how many layers it stands for.
    depth: int
    layers: int
    gradient: float | None
    update_ratio: float | None
    growth: float | None
    dead: float | None
    trend: str | None


@dataclass(frozen=True, repr=False)
class Layers:
    """The rows, from the top. `layers["fc1"]` is one of them."""

    rows: list[Layer]
    #: The last training step that `health` looked at.
    step: int
    #: The median over all layers that move.
    update_ratio: float | None

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> Layer:
        return {row.name: row for row in self.rows}[name]

    @property
    def caption(self) -> str:
        ratio = f" The median update ratio is {self.update_ratio:.1e}." if self.update_ratio else ""
        return f"Up to step {self.step}.{ratio}"

    def cells(self) -> list[tuple[str, ...]]:
        return [
            (
                "  " * x.depth + x.name,
                x.type or f"{x.layers} layers" * (x.layers > 1),
                *(_text(x.gradient, ".2e"), _text(x.update_ratio, ".1e")),
                *(_text(x.growth, "+.2%"), _text(x.dead, ".0%"), x.trend or ""),
            )
            for x in self.rows
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        return notebook.text_table(self.caption, HEADINGS, self.cells())

    def _repr_html_(self) -> str:
        return notebook.table(self.caption, HEADINGS, self.cells())


def layers(trial: Trial, depth: int | None = None, regex: str | None = None) -> Layers:
    if depth is not None:
        checks.whole_number("depth", depth, 1)
    patterns, infos = checks.patterns("regex", regex), trial.infos()
    axis = Axis(trial._timeline)
    chosen = {each.key: each.rows for each in layer_maps(infos) if each.key in _KEYS}
    chosen[_WEIGHTS] = [info for info in infos if info.kind is Kind.WEIGHT]
    key_of = {info.name: key for key, some in chosen.items() for info in some}
    has_models = len({info.model for info in infos if info.name in key_of} - {None}) > 1
    members: dict[str, list[TensorInfo]] = {}
    for info in (x for x in infos if x.name in key_of):
        path = info.layer or info.source or info.name
        path = f"{info.model}.{path}" if has_models and info.layer else path
        if all(re.search(pattern, path) for pattern in patterns):
            members.setdefault(path, []).append(info)
    if not members:
        which = f" that matches {regex!r}" if key_of else " with weights or gradients"
        raise TensorUnavailable(f"{trial.path} has no layer{which}.")
    looks, groups = _Looks(axis, chosen), list(members.values())
    leaves = [looks.describe(some) for some in groups]

    def rows(nodes: Sequence[Node], level: int, levels: int) -> Iterator[Layer]:
        for node in nodes:
            some = [info for row in node.rows for info in groups[row]]
            found = looks.describe(some) if node.children else leaves[node.rows[0]]
            odd = Counter(leaves[row]["trend"] for row in node.rows)
            others = [f"{odd[x]} {x}" for x in _ODD if 0 < odd[x] < len(node.rows)]
            trend = ", ".join(filter(None, [found["trend"], *others])) or None
            layer_type = None if node.children else some[0].layer_type
            yield replace(Layer(node.path, layer_type, level, len(node.rows), **found), trend=trend)
            yield from rows(node.children, level + 1, levels) if level + 1 < levels else ()

    tree = tree_of([(path, path) for path in members])
    ratios = [x["update_ratio"] for x in leaves if 0 < (x["update_ratio"] or 0) < math.inf]
    return Layers(
        list(rows(tree, 0, depth or _levels_that_fit(tree, _MOST_ROWS))),
        int(looks.steps.max(initial=0)),
        float(np.median(ratios)) if ratios else None,
    )


def _levels_that_fit(nodes: Sequence[Node], room: int) -> int:
    below, room = [child for node in nodes for child in node.children], room - len(nodes)
    return 1 + (_levels_that_fit(below, room) if 0 < len(below) <= room else 0)


class _Looks:
    """The tensors' norms at some looks. One that was not saved there is masked."""

    def __init__(self, axis: Axis, chosen: dict[str, list[TensorInfo]]) -> None:
        timeline = axis.timeline
        saved = (query.steps_with(timeline, {x.name for x in some}) for some in chosen.values())
        thinned = [
            tables.some_of(np.flatnonzero(x & timeline.complete), _MOST_LOOKS) for x in saved
        ]
        places = np.unique(np.concatenate(thinned))
        self.steps: Integers = axis.steps[places]
        self._keys = {info.name: key for key, some in chosen.items() for info in some}
        values, known = tables.read(timeline, list(self._keys), ["l2"], places)
        self._norms = dict(zip(self._keys, np.ma.array(values, mask=~known).T[0], strict=True))

    def describe(self, infos: Sequence[TensorInfo]) -> dict[str, Any]:
        """Several tensors count as one long vector."""
        names = {key: [x.name for x in infos if self._keys[x.name] == key] for key in _KEYS}
        moving = [str(x.source) for x in infos if x.name in names[_UPDATES]]
        with np.errstate(all="ignore"):
            weights, gradients = self._joint(names[_WEIGHTS]), self._joint(names[_GRADIENTS])
            updates, below = self._joint(names[_UPDATES]), self._joint(moving)
            known = ~(updates.mask | below.mask) & (below.data != 0)  # a layer may start at zero
            ratios = np.ma.array(updates.data / below.data, mask=~known)
        sizes, dead = weights.compressed(), [_last(self._norms[x]) for x in names[_DEAD]]
        found = {
            "gradient": self._usual(gradients),
            "update_ratio": self._usual(ratios),
            "growth": float(sizes[-1] / sizes[0] - 1) if len(sizes) > 1 and sizes[0] else None,
            "dead": max((x for x in dead if x is not None), default=None),
        }
        pace = ratios if ratios.count() else gradients
        if not all(math.isfinite(x or 0) for x in (*found.values(), _last(weights))):
            return found | {"trend": "not finite"}
        if len(sizes) > 1 and sizes[-1] == sizes[-2] and not _last(pace[-2:]):
            return found | {"trend": "still"}
        return found | {"trend": _trend(self.steps[~pace.mask], pace.compressed())}

    def _usual(self, values: Any) -> float | None:
        """The median after the first quarter: a schedule may leave the last step next to still."""
        last, steps = _last(values), self.steps[~values.mask]
        if last is None or not math.isfinite(last):
            return last
        return float(np.nanmedian(values.compressed()[steps >= 0.25 * steps[-1]]))

    def _joint(self, names: Sequence[str]) -> Any:
        squares, known = np.zeros(len(self.steps)), np.zeros(len(self.steps), bool)
        for norms in map(self._norms.__getitem__, names):
            squares, known = squares + norms.filled(0) ** 2, known | ~norms.mask
        return np.ma.array(np.sqrt(squares), mask=~known)


def _last(values: Any) -> float | None:
    return float(values.compressed()[-1]) if values.count() else None


def _trend(steps: Integers, pace: Floats) -> str | None:
    """The last quarter of the training against the half before it."""
    late = pace[steps > 0.75 * steps.max(initial=0)]
    earlier = pace[steps >= 0.25 * steps.max(initial=0)][: -len(late) or None]
    if not (len(late) and len(earlier)):
        return None
    now, before = np.median(late), np.median(earlier)
    return "rising" if now > _TREND * before else "falling" if _TREND * now < before else "steady"


def _text(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style if math.isfinite(value) else "")
