"""What `diff` finds."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    """One tensor at one step. Steps are numbered as in the first run."""

    mode: str
    step: int
    global_step: int
    tensor: str
    kind: str
    layer: str | None
    #: What differs: "values", "shape", or the name of a statistic.
    what: str
    #: The two shapes, the two statistics, or the two elements that lie furthest apart.
    a: Any
    b: Any
    message: str


@dataclass(frozen=True)
class Comparison:
    #: All that differs at the first step where anything does, in execution order.
    differences: list[Difference]
    #: The search ends at that step, and these count up to it.
    steps_compared: int
    tensors_compared: int
    #: Names that only one side has, and how many steps only one side saved.
    only_in_a: list[str]
    only_in_b: list[str]
    steps_only_in_a: int
    steps_only_in_b: int

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def same(self) -> bool:
        """Whether all that both sides saved agrees."""
        return not self.differences

    def to_json(self) -> dict[str, Any]:
        return {"same": self.same, "first": self.first and asdict(self.first), **asdict(self)}
