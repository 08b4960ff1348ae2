"""What a framework knows of a job's vital signs."""

from collections.abc import Sequence
from typing import NamedTuple

from smhook.reader.stalls import Frame


class Whereabouts(NamedTuple):
    #: `loader`, `forward`, `backward` or `update`.
    phase: str | None = None
    #: Whether it waits for other ranks; None if that is not known.
    waits: bool | None = None
    #: Its last collectives in words, the latest first.
    collectives: tuple[str, ...] = ()


class Vitals:
    """Made on the training thread, and asked from another: no method may touch a device."""

    #: The seconds after which a collective gives up.
    timeout: float | None = None

    def locate(self, stack: Sequence[Frame]) -> Whereabouts:
        """Where the training thread stands still. The innermost frame is first."""
        return Whereabouts()

    def device_memory(self) -> tuple[float, float] | None:
        """The bytes that tensors hold on the accelerator, and those left at the worst moment."""
        return None
