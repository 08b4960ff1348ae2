"""All that a report shows of one training, as JSON data."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from smhook._messages import human_bytes
from smhook.model.mode import Mode
from smhook.profiler import NoProfile, breakdown, stored
from smhook.reader import tables
from smhook.reader.summary import summarize
from smhook.reader.trial import Trial
from smhook.report import evidence, numbers
from smhook.report.axis import Axis
from smhook.report.curves import CHARTED, charts, curves, scalar_names
from smhook.report.histories import History, Progress, is_mapped_scalar
from smhook.report.vitals import vitals_of
from smhook.rules import Finding
from smhook.values.info import Kind, TensorInfo
from smhook.values.names import TREE_DEPTH

#: What all histories and all curves may take of the file, beside plotly's 5 MB.
_HISTORY_BYTES, _CURVE_BYTES = 7_000_000, 2_000_000
_BYTES_PER_NUMBER, _BYTES_PER_POINT, _BYTES_PER_ROW = 16 / 3, 13, 100
_MOST_BUCKETS, _MOST_POINTS, _FEWEST = 512, 4000, 4
_MOST_BARS = 20

#: By the names' prefix: the plot's key, its title and the statistic that it shows.
_BARS = {
    "feature_importance/": ("importance", "Feature importance", "mean"),
    "average_shap/": ("shap", "Average SHAP value", "mean"),
    "full_shap/": ("magnitude", "Mean magnitude of the SHAP values", "abs_mean"),
}


class Plots:
    """It keeps what it has read, for the next look at a training that goes on."""

    def __init__(self) -> None:
        self._histories = {mode: History(mode) for mode in Mode}
        self._evidence: dict[Finding, dict[str, Any]] = {}

    def describe(
        self, trial: Trial, findings: Sequence[Finding], share: float, progress: Progress
    ) -> dict[str, Any]:
        """`share` is this training's part of the file's size."""
        axis = Axis(trial._timeline)
        infos = [x for x in trial.infos() if x.name != stored.START]
        scalars = scalar_names(axis.timeline)
        charted = [x for x in infos if x.kind in CHARTED or x.name == TREE_DEPTH]
        rest = [x for x in infos if x.kind not in CHARTED and x.name != TREE_DEPTH]
        shaped = [x for x in rest if x.name not in scalars and x.kind is not Kind.TIMING]
        shaped += filter(is_mapped_scalar, (x for x in rest if x.name in scalars))
        buckets = _buckets(shaped, len(axis.modes), share * _HISTORY_BYTES)
        found = (self._histories[x].describe(axis, shaped, buckets, progress) for x in axis.modes)
        histories = list(filter(None, found))
        lines = [x.name for x in charted], [x.name for x in rest if x.name in scalars]
        room = share * _CURVE_BYTES / _BYTES_PER_POINT / len(lines) / len(axis.modes)
        plots = {
            "axis": {"mode": axis.modes[0].name, **axis.clock()},
            "charts": list(charts(charted)),
            "curves": [x for each in lines for x in curves(axis, each, _fitting(room, len(each)))],
            "maps": [x for each in histories for x in each.pop("maps")],
            "histories": histories,
            "bars": list(_bars(trial, infos)),
            "time": _time(trial),
        }
        return {
            **summarize(trial),
            **plots,
            "findings": [self._linked(each, trial, axis, plots) for each in findings],
            "emptiness": _emptiness(axis, charted or infos),
            "cost": list(_cost(trial)),
        }

    def _linked(
        self, finding: Finding, trial: Trial, axis: Axis, plots: Mapping[str, Any]
    ) -> dict[str, Any]:
        info = evidence.tensor_of(finding, axis.timeline.infos)
        if finding not in self._evidence:
            self._evidence[finding] = evidence.of_step(finding, axis.timeline)
        return finding.to_json() | {
            **self._evidence[finding],
            "vitals": vitals_of(finding, trial),
            "training": finding.training,
            "tensor": info and info.name,
            "plot": evidence.plot_of(finding, info, plots),
            "at": axis.step_at(finding.mode, finding.step, finding.global_step),
            "consequences": [
                self._linked(each, trial, axis, plots) for each in finding.consequences
            ],
        }


def _fitting(room: float, count: int, most: int = _MOST_POINTS) -> int:
    return int(np.clip(room / max(count, 1), _FEWEST, most))


def _buckets(infos: Sequence[TensorInfo], modes: int, room: float) -> int:
    """A name is written in the table, with its layer, in a map and in each mode's history."""
    room -= sum(_BYTES_PER_ROW + (3 + modes) * len(info.name) for info in infos)
    per_bucket = len(infos) * (modes * len(numbers.COLUMNS) + 1)
    return _fitting(room / _BYTES_PER_NUMBER, per_bucket, _MOST_BUCKETS)


def _time(trial: Trial) -> dict[str, Any] | None:
    with contextlib.suppress(NoProfile, *tables.UNREADABLE):
        return breakdown(trial).to_json()
    return None


def _bars(trial: Trial, infos: Sequence[TensorInfo]) -> Iterator[dict[str, Any]]:
    for prefix, (key, title, statistic) in _BARS.items():
        names = [info.name for info in infos if info.name.startswith(prefix)]
        if any(name.startswith(f"{prefix}total_gain/") for name in names):
            prefix, title = f"{prefix}total_gain/", f"{title} (share of total gain)"
            names = [name for name in names if name.startswith(prefix)]
        for step in trial.tensor(names[0]).steps()[-1:] if names else ():
            place = trial._timeline.global_steps.searchsorted([step])
            last = np.nan_to_num(tables.read(trial._timeline, names, [statistic], place)[0].ravel())
            top = np.argsort(-np.abs(last), kind="stable")[:_MOST_BARS]
            cut = f": the largest {len(top)} of {len(names)}" * (len(top) < len(names))
            yield {
                "key": key,
                "title": f"{title}, at round {step}{cut}",
                "labels": [names[slot].removeprefix(prefix) for slot in top],
                "values": last[top].tolist(),
            }


def _emptiness(axis: Axis, infos: Sequence[TensorInfo]) -> str | None:
    if not infos:
        return "This run is empty: it holds no steps."
    leading = [x.name for x in infos if x.kind is Kind.LOSS] or [x.name for x in infos[:20]]
    values, known = tables.read(axis.timeline, leading, ["mean"], np.arange(len(axis.steps)))
    if known.any() and not np.isfinite(values[known]).any():
        return f"This run holds only NaNs or infinities in {', '.join(leading[:3])}."
    return None


def _cost(trial: Trial) -> Iterator[str]:
    for note in trial.notes("cost"):
        own, seconds = note.data["own_seconds"], note.data["seconds"]
        yield (
            f"Attempt {note.attempt}, {note.worker}: the hook took {own:.3g} s of {seconds:.3g} s "
            f"({own / max(seconds, 1e-9):.1%}) over {note.data['steps']} steps."
        )
        for name, count in note.data["skipped"].items():
            yield f"To hold max_overhead, {count} saves of {name} were skipped."
    for note in trial.notes("estimate")[-1:]:
        time, size = 1000 * note.data["seconds_per_step"], human_bytes(note.data["bytes_per_hour"])
        yield f"In a long run it would take about {time:.2f} ms a step and {size} an hour."
