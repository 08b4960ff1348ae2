"""Declaring a layer's tensors to the recorder."""

from typing import Any

from smhook.adapter import Entry, Kind, Plan, Recorder
from smhook.capture.catalog import HEALTH
from smhook_torch.models.model import Layer


def declare(
    recorder: Recorder, layer: Layer, key: object, name: str, kind: Kind, **details: Any
) -> Entry:
    """Make the entry that `layer.entries[key]` will give from now on."""
    model = layer.model.name
    details = {"layer": layer.path or model, "order": layer.order, "model": model, **details}
    entry = layer.entries[key] = recorder.declare(name, kind, layer_type=layer.type, **details)
    return entry


def is_selected(plan: Plan, entry: Entry) -> bool:
    """Whether the user asked for this tensor on this step, other than through `health`."""
    due = plan.collections.intersection(entry.info.collections)
    return bool(due - {HEALTH}) and plan.request(entry) is not None
