"""What `diff` finds."""

from dataclasses import asdict, dataclass, field
from typing import Any

from smhook.reader.setup import Change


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
class Effect:
    """The statistic of a tensor that moved most, and the stretch of steps in which it did."""

    tensor: str
    kind: str
    layer: str | None
    statistic: str
    mode: str
    first_step: int
    last_step: int
    #: Each side's median over those steps.
    a: float
    b: float
    #: The gap, in units of the most that a change of seed is taken to make.
    size: float

    @property
    def message(self) -> str:
        steps = f"{self.mode} steps {self.first_step} to {self.last_step}"
        return f"its {self.statistic} is {self.a:.3g} against {self.b:.3g} over {steps}"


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
    #: What differs in how the two were set up.
    changes: list[Change] = field(default_factory=list)
    #: Over all steps, the largest first. Empty if nothing differs.
    effects: list[Effect] = field(default_factory=list)
    #: Whether they part at once, in their initial weights or their batches, as two seeds do.
    start_apart: bool = False
    #: Whether that is all: no effect exceeds a seed's, and the settings and layers are the same.
    like_seeds: bool = False

    @property
    def first(self) -> Difference | None:
        return self.differences[0] if self.differences else None

    @property
    def same(self) -> bool:
        """Whether all that both sides saved agrees."""
        return not self.differences

    def to_json(self) -> dict[str, Any]:
        first, changes = self.first and asdict(self.first), [x._asdict() for x in self.changes]
        return {"same": self.same, "first": first, **asdict(self), "changes": changes}
