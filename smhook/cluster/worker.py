"""This process's place in its job."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Launch:
    """What can be told, without a collective, of one start of a job's processes."""

    #: The launcher's names for it. All its ranks see the same; another launch may too.
    names: tuple[str, ...] = ()
    #: How often the launcher has started the job again, after a failure or a preemption.
    #: None if it does not tell: the run then does, by the job's name.
    restarts: int | None = 0
    #: Whether the ranks have formed a group, so that each was alive before any took a step.
    has_met: bool = False
    #: The launcher's name for the job, which its restarts keep.
    job: str = ""


@dataclass(frozen=True, slots=True)
class Worker:
    #: None for a process that never writes: a parameter server, scheduler or evaluator.
    rank: int | None = 0
    world_size: int = 1
    #: What told the rank, such as "torch.distributed"; None for a process in no known group.
    source: str | None = None
    launch: Launch = field(default=Launch(), compare=False)

    @property
    def name(self) -> str:
        return f"worker_{self.rank}"
