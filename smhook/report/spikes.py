"""The evidence of a spike: its batch's rows, and its layers' gradients over the steps before."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from smhook.format.records import MALFORMED
from smhook.reader.timeline import Timeline
from smhook.rules import Finding
from smhook.rules.builtin.spikes import LossSpike
from smhook.values.names import SPIKE

_MOST_ROWS = 16


def spike_of(finding: Finding, timeline: Timeline) -> dict[str, Any]:
    """Empty if nothing was noted. Bars and lines are in hundredths of their box."""
    facts: dict[str, Any] = {}
    for note in timeline.notes(SPIKE) if finding.rule == LossSpike.name else ():
        if (note.data.get("of"), note.worker) == (finding.global_step, finding.worker):
            facts |= note.data
    with contextlib.suppress(*MALFORMED, ZeroDivisionError):
        if facts:
            return {
                "batch": _batch(facts),
                "rows": _rows(facts["rows"]) if "rows" in facts else [],
                "row_count": int(facts.get("rows", {}).get("count", 0)),
                "layers": [_layer(each) for each in facts.get("layers", ())],
                "weights": [_weight(each) for each in facts.get("weights", ())],
            }
    return {}


def _batch(facts: Mapping[str, Any]) -> str:
    parts = [f"number {facts['position']} of its epoch"] if "position" in facts else []
    if facts.get("attachment"):
        parts.append("smhook_torch.reproduce loads it")
    elif "micro_batches" in facts:
        parts.append("its values are not stored")
    return "; ".join(parts)


def _rows(rows: Mapping[str, Any]) -> list[dict[str, Any]]:
    worst = rows["worst"][:_MOST_ROWS]
    highest = max(abs(each["loss"]) for each in worst) or 1.0
    return [
        {
            "row": int(each["row"]),
            "index": each.get("index", ""),
            "loss": float(each["loss"]),
            "bar": max(100 * each["loss"] / highest, 0),
            "carries": place < rows["carriers"],
        }
        for place, each in enumerate(worst)
    ]


def _layer(layer: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {key: float(layer[key]) for key in ("usual", "norm")}
    return {
        "name": layer["layer"],
        "since": layer["since"],
        **numbers,
        "line": _line(layer["course"]),
    }


def _weight(weight: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {key: float(weight[key]) for key in ("before", "norm")}
    return {"name": weight["name"], "since": weight["since"], **numbers}


def _line(course: Sequence[Sequence[float]]) -> str:
    """SVG's points for pairs of a step and a norm, on a logarithmic scale."""
    points = [(step, math.log(norm)) for step, norm in course if norm > 0]
    first, last = points[0][0], points[-1][0]
    low, high = min(y for _, y in points), max(y for _, y in points)
    return " ".join(
        f"{100 * (x - first) / (last - first):.1f},{100 * (high - y) / (high - low):.1f}"
        for x, y in points
    )
