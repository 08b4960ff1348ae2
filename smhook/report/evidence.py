"""What stands behind a finding: its plot, its tensor, and its step's numbers and batch."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from smhook.format.records import MALFORMED
from smhook.reader import query
from smhook.reader.tables import UNREADABLE
from smhook.reader.timeline import Timeline
from smhook.report.numbers import OUTPUTS
from smhook.report.spikes import spike_of
from smhook.rules import Finding
from smhook.rules.profiled import RULES as PROFILER_RULES
from smhook.values.info import Kind, TensorInfo
from smhook.values.names import EXPERT_SHARE, NON_FINITE

COLUMNS = ("nans", "infs", "min", "max", "mean", "std")
_MOST_ROWS = 8
_BATCH = (Kind.BATCH, Kind.LABEL)
_MAP_OF_KIND = {Kind.GRADIENT: "gradients", Kind.UPDATE: "updates"}
_MAP_OF_KIND |= dict.fromkeys(OUTPUTS, "outputs")
_MAP_OF_RULE = {"dead_relu": "dead", "weight_update_ratio": "updates"}


def tensor_of(finding: Finding, infos: Mapping[str, TensorInfo]) -> TensorInfo | None:
    """The one that it names, else its layer's output, else the loss."""
    if finding.tensor and finding.tensor in infos:
        return infos[finding.tensor]
    own = [x for x in infos.values() if finding.layer and x.layer == finding.layer]
    own.sort(key=lambda x: (x.kind not in OUTPUTS, x.kind is not Kind.GRADIENT))
    losses = [x for x in infos.values() if x.kind is Kind.LOSS]
    return next(iter(own + losses), None)


def plot_of(finding: Finding, info: TensorInfo | None, plots: Mapping[str, Any]) -> str:
    """The plot that shows it best."""
    key = _MAP_OF_RULE.get(finding.rule) or (info and _MAP_OF_KIND.get(info.kind))
    if any(each["key"] == key for each in plots["maps"]):
        return f"map-{key}"
    if finding.rule == "feature_importance_overweight" and plots["bars"]:
        return f"bars-{plots['bars'][0]['key']}"
    if plots["time"] and any(finding.rule == rule.name for rule in PROFILER_RULES):
        return "time"
    is_charted = info is None or any(info.name in each["names"] for each in plots["charts"])
    return "curves" if is_charted else "history"


def of_step(finding: Finding, timeline: Timeline) -> dict[str, Any]:
    """`facts` by their labels, and `rows` of a name and its COLUMNS."""
    facts = {"Layer": finding.layer, "Step": f"{finding.mode.name} step {finding.step}"}
    batch: list[str] = []
    rows: list[Sequence[Any]] = []
    with contextlib.suppress(*UNREADABLE):
        batch, rows = _saved(finding, timeline)
    for note in timeline.notes(NON_FINITE):
        if (note.global_step, note.worker) == (finding.global_step, finding.worker):
            with contextlib.suppress(*MALFORMED):
                incident = note.data.get("incident") or {}
                maker = note.data.get("operation"), incident.get("source")
                facts["Made by"] = ", at ".join(filter(None, maker))
                batch += _kept_of_batch(incident)
                rows += _replayed(incident.get("layers", []))
    spike = spike_of(finding, timeline)
    batch += filter(None, [spike.get("batch")])
    facts["Batch"] = "; ".join(batch) or "not saved at this step"
    known = {label: text for label, text in facts.items() if text}
    return {"facts": known, "rows": rows, "spike": spike}


def _saved(finding: Finding, timeline: Timeline) -> tuple[list[str], list[Sequence[Any]]]:
    """The shapes of the batch, and the statistics of it and of the finding's layer."""
    worker = finding.worker if finding.worker in query.workers(timeline) else None
    for step in query.steps(timeline, np.array([finding.global_step]), worker):
        infos = [step.infos[name] for name in step.specs]
        batch = [x.name for x in infos if x.kind in _BATCH][:_MOST_ROWS]
        own = [x.name for x in infos if finding.layer and x.layer == finding.layer]
        own = [x for x in own if not x.startswith(EXPERT_SHARE)]  # these are drawn
        wanted = [finding.tensor or "", *own[:_MOST_ROWS], *batch]
        names, values = step.table(list(dict.fromkeys(wanted)), COLUMNS)
        shapes = [f"{x}: {step.specs[x].dtype} {list(step.specs[x].shape)}" for x in batch]
        return shapes, [(name, *row) for name, row in zip(names, values.tolist(), strict=True)]
    return [], []


def _kept_of_batch(incident: Mapping[str, Any]) -> Iterator[str]:
    if incident.get("micro_batch") is not None:
        yield f"micro-batch {incident['micro_batch']} of this step"
    if incident.get("attachment"):
        yield "smhook_torch.reproduce loads it"
    elif incident.get("replayed"):
        yield 'incidents="full" would have kept its values'


def _replayed(layers: Sequence[Mapping[str, Any]]) -> Iterator[Sequence[Any]]:
    """The outputs on either side of the first bad one."""
    for place in [place for place, row in enumerate(layers) if row["nans"] or row["infs"]][:1]:
        for row in layers[max(place - 2, 0) : place + 3]:
            yield f"output of {row['layer']}, on replay", *map(row.get, COLUMNS)
