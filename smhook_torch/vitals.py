"""Where a rank stands still, its collectives and its accelerator's memory, from the host alone."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import torch
import torch.distributed as dist

from smhook.adapter import Frame, Vitals, Whereabouts
from smhook_torch import _private
from smhook_torch.models.model import Model

#: By the end of a frame's path. The first that a stack has counts.
_PHASES = {
    "torch/utils/data/dataloader.py": "loader",
    "torch/autograd/graph.py": "backward",
    "torch/nn/modules/module.py": "forward",
    "torch/optim/optimizer.py": "update",
}
#: The same files also save and load.
_ENTRANCES = ("__next__", "__iter__", "_engine_run_backward", _private.PLAIN_CALL, "wrapper")
_MOST_COLLECTIVES = 8


class TorchVitals(Vitals):
    def __init__(self, models: Sequence[Model]) -> None:
        self._is_in_group = dist.is_available() and dist.is_initialized()
        self.timeout = _timeout() if self._is_in_group else None
        devices = (x.device for model in models for x in model.module.parameters())
        self._device = next((x for x in devices if x.type in ("cuda", "xpu")), None)
        if self._device is not None:
            self._allocator = getattr(torch, self._device.type)
            self._total = self._allocator.get_device_properties(self._device).total_memory

    def locate(self, stack: Sequence[Frame]) -> Whereabouts:
        files = [PurePath(x.file).as_posix() for x in stack if x.function in _ENTRANCES]
        found = (phase for end, phase in _PHASES.items() if any(x.endswith(end) for x in files))
        phase = next(found, None)
        if not self._is_in_group:
            return Whereabouts(phase)
        # Gloo does not record a send or a receive.
        is_calling = any(x.file.endswith("distributed_c10d.py") for x in stack[:1])
        records = list(_flight_records())
        groups = {k: x for each in records for k, x in each.get("pg_status", {}).items()}
        if not groups:
            return Whereabouts(phase, is_calling or None)
        counts = {
            name: (int(x["last_enqueued_collective"]), int(x["last_completed_collective"]))
            for name, x in groups.items()
        }
        is_open = any(begun > max(ended, 0) for begun, ended in counts.values())
        entries = [x for each in records for x in each.get("entries", [])][::-1]
        entries.sort(key=lambda x: bool(x.get("retired")))
        collectives = [_in_words(x) for x in entries[:_MOST_COLLECTIVES]] or [
            f"group {name} has begun {begun} collectives and finished {max(ended, 0)}"
            for name, (begun, ended) in sorted(counts.items(), key=lambda x: x[1][1] - x[1][0])
        ]
        waits = is_open or is_calling
        return Whereabouts(phase, waits, tuple(collectives[:_MOST_COLLECTIVES]))

    def device_memory(self) -> tuple[float, float] | None:
        if self._device is None:
            return None
        held = self._allocator.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
        return held["current"], self._total - held["peak"]


def _timeout() -> float | None:
    """The shortest of the default group's backends."""
    group, timeouts = dist.group.WORLD, []
    for kind in ("cpu", "cuda", "xpu"):
        with contextlib.suppress(RuntimeError, AttributeError):  # it has none for this device
            timeouts.append(_private.group_timeout(group, torch.device(kind)).total_seconds())
    return min(timeouts, default=None)


def _flight_records() -> Iterator[dict[str, Any]]:
    """Of NCCL's, only the counts: listing its entries queries the device's events."""
    for dump, with_entries in zip(_private.flight_recorders(), (True, False), strict=True):
        if dump is not None:
            yield json.loads(dump(with_entries))


def _in_words(entry: dict[str, Any]) -> str:
    name, sizes = str(entry.get("profiling_name")), entry.get("input_sizes")
    text = f"{name.rpartition(':')[2]} number {entry.get('collective_seq_id')}"
    return f"{text}, of shape {sizes[0]}" if sizes else text
