"""In place of a writer: it counts the steps that it is given and stores nothing."""

from collections import Counter
from collections.abc import Callable

from smhook._messages import human_bytes
from smhook.values.step import Step


def stored_bytes(step: Step) -> dict[str, int]:
    """About how many bytes each of a step's tensors takes in the run."""
    sizes = dict.fromkeys(step.scalars, 8)
    for block in step.blocks:
        sizes |= dict.fromkeys(block.names, 8 * len(block.columns) + 4)
    for name, array in step.tensors.items():
        sizes[name] = sizes.get(name, 0) + array.nbytes + len(name) + 96
    return sizes


class DryRun:
    def __init__(self) -> None:
        self._steps = 0
        self._last_step = -1
        self._bytes: Counter[str] = Counter()

    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        self._steps += step.global_step != self._last_step
        self._last_step = step.global_step
        self._bytes.update(stored_bytes(step))
        if written is not None:
            written()

    def submit_plain(self, steps: list[Step]) -> None:
        for step in steps:
            self.submit(step, True, None)

    def summary(self) -> str:
        total = human_bytes(sum(self._bytes.values()))
        text = f"{len(self._bytes)} tensors at {self._steps} steps would be saved, about {total}."
        largest = [f"{name} ({human_bytes(size)})" for name, size in self._bytes.most_common(5)]
        return f"{text} The largest: {', '.join(largest)}." if largest else text
