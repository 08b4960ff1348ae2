"""What a script set on a hook after making it, which a copy or a successor must have too."""

from collections.abc import Mapping
from typing import NamedTuple

from smhook.capture.recorder import Recorder
from smhook.config.collection import Collection
from smhook.model.mode import Mode


class Choices(NamedTuple):
    collections: Mapping[str, Collection]
    added: tuple[str, ...] = ()
    fixed_mode: Mode | None = None

    @classmethod
    def of(cls, recorder: Recorder) -> "Choices":
        collections = dict(recorder.catalog.collections)
        return cls(collections, tuple(recorder.selection.added), recorder.fixed_mode)

    def apply(self, recorder: Recorder) -> None:
        recorder.fixed_mode = self.fixed_mode
        recorder.catalog.collections.update(self.collections)
        for name in self.added:
            recorder.selection.select(name)
