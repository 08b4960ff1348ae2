"""This process's place in its job."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Worker:
    #: None for a process that never writes: a parameter server, scheduler or evaluator.
    rank: int | None = 0
    world_size: int = 1
    #: What told the rank, such as "torch.distributed"; None for a process in no known group.
    source: str | None = None

    @property
    def name(self) -> str:
        return f"worker_{self.rank}"
