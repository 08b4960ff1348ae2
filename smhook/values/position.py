"""A job's position on the step axis."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from smhook.model.mode import Mode


@dataclass(frozen=True, slots=True)
class Position:
    """The numbers that the next step gets: among all steps, and within each mode."""

    global_step: int = 0
    mode_steps: Mapping[Mode, int] = field(default_factory=lambda: dict.fromkeys(Mode, 0))

    @property
    def trained(self) -> int:
        return self.mode_steps[Mode.TRAIN]

    def __add__(self, other: "Position") -> "Position":
        counts = {mode: self.mode_steps[mode] + other.mode_steps[mode] for mode in Mode}
        return Position(self.global_step + other.global_step, counts)

    def lead_over(self, other: "Position") -> "Position":
        counts = {mode: max(self.mode_steps[mode] - other.mode_steps[mode], 0) for mode in Mode}
        return Position(max(self.global_step - other.global_step, 0), counts)

    def to_json(self) -> dict[str, int]:
        by_mode = {mode.name: self.mode_steps.get(mode, 0) for mode in Mode}
        return {"global_step": self.global_step, **by_mode}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Position":
        mode_steps = {mode: data.get(mode.name, 0) for mode in Mode}
        counts = (data["global_step"], *mode_steps.values())
        if not all(isinstance(count, int) and 0 <= count < 2**62 for count in counts):
            raise ValueError(f"step counts must be whole numbers from 0, not {dict(data)!r}")
        return cls(data["global_step"], mode_steps)
