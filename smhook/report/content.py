"""All that a report shows of one run, as JSON data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from smhook._messages import human_bytes
from smhook.profiler import breakdown, stored
from smhook.reader.summary import summarize
from smhook.reader.trial import Trial
from smhook.report import histories
from smhook.report.curves import curves, scalar_names
from smhook.report.trainings import table_of_trainings
from smhook.rules import Finding, check
from smhook.rules.profiled import RULES as PROFILER_RULES
from smhook.values.info import Kind, TensorInfo
from smhook.values.names import TREE_DEPTH

#: What all runs' histories and all their curves may take of the file, beside plotly's 5 MB.
_HISTORY_BYTES, _CURVE_BYTES = 6_000_000, 2_500_000
_BYTES_PER_NUMBER, _BYTES_PER_POINT = 16 / 3, 20
_MOST_BUCKETS, _MOST_POINTS, _FEWEST = 1000, 4000, 8
_MOST_BARS = 20

_CHARTED = (Kind.LOSS, Kind.METRIC, Kind.SIGNAL, Kind.SCALAR)
#: By the names' prefix: the plot's key, its title and the statistic that it shows.
_BARS = {
    "feature_importance/": ("importance", "Feature importance", "mean"),
    "average_shap/": ("shap", "Average SHAP value", "mean"),
    "full_shap/": ("magnitude", "Mean magnitude of the SHAP values", "abs_mean"),
}
_MAP_OF_KIND = {Kind.GRADIENT: "gradients", Kind.UPDATE: "updates", Kind.OUTPUT: "outputs"}


def describe(trial: Trial, share: float, progress: histories.Progress) -> dict[str, Any]:
    """`share` is this run's part of the file's size."""
    verdicts, trainings = check(trial), table_of_trainings(trial)
    for leading in verdicts.findings[:1]:  # the plots show the training that went worst
        if leading.training not in (None, trial.training):
            trial = trial._still_of(list(trial._run.trainings)[leading.training or 0])
    summary, timeline = summarize(trial), trial._timeline
    infos = [x for x in trial.infos() if x.name != stored.START]
    scalars = scalar_names(timeline)
    charted = [x for x in infos if x.kind in _CHARTED or x.name == TREE_DEPTH]
    others = [x.name for x in infos if x.name in scalars and x.kind not in _CHARTED]
    others = [name for name in others if name != TREE_DEPTH]
    shaped = [
        x
        for x in infos
        if histories.is_mapped_scalar(x)
        or not (x.name in scalars or x.kind in (*_CHARTED, Kind.TIMING))
    ]
    numbers = len(shaped) * (len(histories.COLUMNS) + 1)
    buckets = _fitting(share * _HISTORY_BYTES / _BYTES_PER_NUMBER, numbers, _MOST_BUCKETS)
    points = share * _CURVE_BYTES / _BYTES_PER_POINT / 2
    shown = {
        "charts": list(_charts(charted)),
        "curves": [
            *curves(timeline, [x.name for x in charted], _fitting(points, 2 * len(charted))),
            *curves(timeline, others, _fitting(points, 2 * len(others))),
        ],
        "histories": list(histories.histories(timeline, shaped, buckets, progress)),
        "bars": list(_bars(trial, infos)),
        "time": breakdown(trial).to_json() if trial.has_tensor(stored.STEP) else None,
    }
    return {
        "name": trial.name,
        **summary,
        "size": human_bytes(summary["bytes"]),
        **shown,
        "findings": [_linked(finding, timeline.infos, shown) for finding in verdicts.findings],
        "trainings": trainings,
        "headline": verdicts.headline,
        "was_judged": verdicts.was_judged,
        "passed": verdicts.passed,
        "skipped": verdicts.to_json()["skipped"],
        "emptiness": _emptiness(trial, charted or infos),
        "cost": list(_cost(trial)),
    }


def _fitting(room: float, count: int, most: int = _MOST_POINTS) -> int:
    return int(np.clip(room / max(count, 1), _FEWEST, most))


def _charts(infos: Sequence[TensorInfo]) -> Iterator[dict[str, Any]]:
    """Losses share a chart, as do one metric's values on several data sets."""
    groups: dict[str, list[str]] = {}
    for info in sorted(infos, key=lambda x: (*_CHARTED, Kind.PROBE).index(x.kind)):
        title = {Kind.LOSS: "Loss", Kind.PROBE: "Tree depth"}.get(info.kind, info.name)
        if info.kind is Kind.METRIC:
            title = info.name.partition("-")[2] or info.name
        groups.setdefault(title, []).append(info.name)
    for title, names in groups.items():
        yield {"title": title, "names": names}


def _bars(trial: Trial, infos: Sequence[TensorInfo]) -> Iterator[dict[str, Any]]:
    for prefix, (key, title, statistic) in _BARS.items():
        names = [info.name for info in infos if info.name.startswith(prefix)]
        if any(name.startswith(f"{prefix}total_gain/") for name in names):
            prefix, title = f"{prefix}total_gain/", f"{title} (share of total gain)"
            names = [name for name in names if name.startswith(prefix)]
        steps = trial.tensor(names[0]).steps() if names else []
        if steps and (step := next(trial.iter_steps(start=steps[-1]), None)):
            names, values = step.table(names, [statistic])
            last = np.nan_to_num(values[:, 0])
            top = np.argsort(-np.abs(last), kind="stable")[:_MOST_BARS]
            yield {
                "key": key,
                "title": f"{title}, at round {steps[-1]}",
                "labels": [names[slot].removeprefix(prefix) for slot in top],
                "values": last[top].tolist(),
            }


def _linked(
    finding: Finding, infos: Mapping[str, TensorInfo], shown: Mapping[str, Any]
) -> dict[str, Any]:
    """The finding, with the plot that shows it best."""
    info = infos.get(finding.tensor or "")
    maps = {each["key"] for group in shown["histories"] for each in group["maps"]}
    plot = "tensor" if info else "curves"
    of_rule = {"dead_relu": "dead", "weight_update_ratio": "updates"}.get(finding.rule)
    if (key := of_rule or (info and _MAP_OF_KIND.get(info.kind))) in maps:
        plot = f"map-{key}"
    elif finding.rule == "feature_importance_overweight" and shown["bars"]:
        plot = f"bars-{shown['bars'][0]['key']}"
    elif shown["time"] and any(finding.rule == rule.name for rule in PROFILER_RULES):
        plot = "time"
    elif info and any(info.name in chart["names"] for chart in shown["charts"]):
        plot = "curves"
    consequences = [_linked(each, infos, shown) for each in finding.consequences]
    return finding.to_json() | {
        "plot": plot,
        "training": finding.training,
        "has_history": bool(info),
        "consequences": consequences,
    }


def _emptiness(trial: Trial, infos: Sequence[TensorInfo]) -> str | None:
    if not infos:
        return "This run is empty: it holds no steps."
    leading = [info.name for info in infos if info.kind is Kind.LOSS] or [
        x.name for x in infos[:20]
    ]
    _, values = trial.table(leading, ["mean"])
    if values.size and not np.isfinite(values).any():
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
