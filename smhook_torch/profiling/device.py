"""An accelerator's time, from events in its current stream."""

from typing import Any

import torch


class EventClock:
    def __init__(self, device: torch.device, backend: Any) -> None:
        """`backend` is the device's module, such as `torch.cuda`."""
        self._device = device
        self._backend = backend
        self._is_capturing = getattr(backend, "is_current_stream_capturing", lambda: False)

    @classmethod
    def of(cls, device: torch.device) -> "EventClock | None":
        """None where work is not queued on streams: on the CPU, and on MPS, whose events wait."""
        backend = None if device.type == "cpu" else getattr(torch, device.type, None)
        needed = ("Event", "current_stream", "memory_allocated")
        return cls(device, backend) if all(hasattr(backend, name) for name in needed) else None

    def stamp(self) -> Any:
        if self._is_capturing():  # the event would become a part of the script's graph
            return None
        event = self._backend.Event(enable_timing=True)
        event.record(self._backend.current_stream(self._device))
        return event

    def has_passed(self, stamp: Any) -> bool:
        return not self._is_capturing() and bool(stamp.query())

    def seconds(self, first: Any, second: Any) -> float:
        return max(float(first.elapsed_time(second)) / 1000, 0.0)

    def allocated_bytes(self) -> float:
        return float(self._backend.memory_allocated(self._device))
