"""The collections that a run recorded."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from smhook.config.collection import Collection
from smhook.config.reductions import ReductionConfig
from smhook.config.schedule import SaveConfig, SaveConfigMode
from smhook.format.records import MALFORMED
from smhook.model.mode import Mode
from smhook.values.info import TensorInfo
from smhook.values.step import Note


def stored_collections(notes: Sequence[Note], infos: Iterable[TensorInfo]) -> dict[str, Collection]:
    """Each collection as it was last set, with the saved tensors that are in it."""
    members: dict[str, set[str]] = {}
    for info in infos:
        for name in filter(None, info.collections):
            members.setdefault(name, set()).add(info.name)
    collections = {name: Collection(name) for name in members}
    for note in notes[-1:]:
        with contextlib.suppress(*MALFORMED):
            described = note.data["collections"].items()
            collections |= {name: _from_json(name, data) for name, data in described}
    for name, tensor_names in members.items():
        collections[name].tensor_names = tensor_names
    return collections


def _from_json(name: str, data: Mapping[str, Any]) -> Collection:
    schedules = {Mode[mode]: SaveConfigMode(**each) for mode, each in data["save_config"].items()}
    reductions = data["reduction_config"]
    return Collection(
        name,
        data["include_regex"],
        reduction_config=reductions and ReductionConfig(**reductions),
        save_config=SaveConfig(schedules),
        save_histogram=data["save_histogram"],
    )
