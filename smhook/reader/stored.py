"""A whole tensor's place in a run, and what can be wrong at a place."""

from typing import NamedTuple

from smhook.format import events, frames
from smhook.format.frames import Buffer
from smhook.storage import Store
from smhook.values.statistics import Array


class Fault(NamedTuple):
    file: str | None
    offset: int | None
    message: str

    @classmethod
    def of_record(cls, url: str, offset: int, cause: object) -> "Fault":
        return cls(url, offset, f"The record in {url} at offset {offset} is damaged: {cause}.")


class StoredTensor(NamedTuple):
    """Where a step record says that one of its whole tensors is."""

    name: str
    step: int
    path: str
    start: int
    end: int

    def fault(self, store: Store, cause: object) -> Fault:
        url = store.url_of(self.path)
        where = f"{self.name} at step {self.step}, in {url} at offset {self.start}"
        return Fault(url, self.start, f"{where}, is damaged: {cause}.")


def decode_stored(tensor: StoredTensor, data: Buffer) -> Array:
    """Raises one of `records.MALFORMED`."""
    if tensor.start < 0 or len(data) != tensor.end - tensor.start:
        raise ValueError("it is cut short")
    parsed = [events.parse(payload) for payload in frames.payloads(data)]
    if any((value.tag, event.step) != (tensor.name, tensor.step) for event, value in parsed):
        raise ValueError("another tensor is in its place")
    return events.decode_tensor([value.tensor for _, value in parsed])
