"""What a configuration file says. One grammar takes smhook's layout and SageMaker's."""

from collections.abc import Iterator, Mapping
from typing import Any

from smhook.config import checks, files, keys, values
from smhook.config.keys import COLLECTION_KEYS, HOOK_KEYS, Stated
from smhook.exceptions import ConfigError

SAGEMAKER_OUT_DIR = "/opt/ml/output/tensors"
SAGEMAKER_TENSORBOARD_DIR = "/opt/ml/output/tensorboard"

#: SageMaker uploads LocalPath to S3OutputPath itself.
_SAGEMAKER_KEYS = ("LocalPath", "S3OutputPath", "HookParameters", "CollectionConfigurations")
#: Tables that only group keys, named after the hook's arguments.
_GROUPS = ("save_config", "reduction_config")


def parse_hook_file(data: bytes, path: str) -> Stated:
    document = files.parse_document(data, path)
    with checks.errors_start_with(f"{path}: "):
        stated = _read_document(document)
        # Built once here, so that keys which contradict each other are blamed on the file.
        keys.as_arguments(stated)
        keys.collections(stated)
    if path.lower().endswith(".json") or not document.keys().isdisjoint(_SAGEMAKER_KEYS):
        stated.setdefault("out_dir", SAGEMAKER_OUT_DIR)
    return stated


def read_tensorboard_file(path: str) -> Stated:
    document = files.read_document(path)
    with checks.errors_start_with(f"{path}: "):
        checks.refuse_unknown("The file", document, ("LocalPath", "S3OutputPath"))
        folder = document.get("LocalPath")
        folder = SAGEMAKER_TENSORBOARD_DIR if values.is_unset(folder) else folder
        folder = checks.checked("LocalPath", folder, str, is_text=True)
    return {"export_tensorboard": True, "tensorboard_dir": folder}


def _read_document(document: Mapping[str, Any]) -> Stated:
    sections = (*_SAGEMAKER_KEYS, "collections")
    own = {key: value for key, value in document.items() if key not in sections}
    stated = _read_table(own, "", HOOK_KEYS, sections)
    _add(stated, _read_table(document.get("HookParameters"), "HookParameters.", HOOK_KEYS))
    if not values.is_unset(document.get("LocalPath")):
        _add(
            stated,
            {"out_dir": checks.checked("LocalPath", document["LocalPath"], str, is_text=True)},
        )
    selected = stated.pop("include_collections", [])
    for name, place, table in _collection_tables(document):
        parameters = _read_table(table, place, COLLECTION_KEYS)
        _add(stated, {keys.collection_key(name, key): x for key, x in parameters.items()})
        selected.append(name)
    return stated | ({"include_collections": list(dict.fromkeys(selected))} if selected else {})


def _collection_tables(document: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each collection's name, its place for errors, and its parameters."""
    for name, table in values.as_table("collections", document.get("collections")).items():
        yield name, keys.collection_key(name, ""), table
    listed = document.get("CollectionConfigurations")
    if values.is_unset(listed) or listed == {}:
        return
    for number, item in enumerate(listed if isinstance(listed, list) else [listed]):
        place = f"CollectionConfigurations[{number}]"
        entry = values.as_table(place, item)
        checks.refuse_unknown(place, entry, ("CollectionName", "CollectionParameters"))
        if entry:
            key = f"{place}.CollectionName"
            name = checks.checked(key, entry.get("CollectionName") or "", str, is_text=True)
            if not name:
                raise ConfigError(f"{place} has no CollectionName.")
            yield name, f"{place}.CollectionParameters.", entry.get("CollectionParameters")


def _read_table(
    table: Any, place: str, kinds: Mapping[str, Any], sections: tuple[str, ...] = ()
) -> Stated:
    stated: Stated = {}
    for key, value in _flattened(table, place):
        if key not in kinds and (key in HOOK_KEYS or key in COLLECTION_KEYS):
            owner = "the hook" if key in HOOK_KEYS else "a collection"
            raise ConfigError(f"{place}{key} is in the wrong place. It belongs to {owner}.")
        checks.refuse_unknown(place.rstrip(".") or "The file", [key], (*kinds, *sections))
        if not values.is_unset(value):
            _add(stated, {key: checks.checked(place + key, value, kinds.get(key), is_text=True)})
    return stated


def _flattened(table: Any, place: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A table's keys, with those of a `[train]` table as "train.<key>"."""
    for key, value in values.as_table(place.rstrip("."), table).items():
        if key in _GROUPS:
            yield from _flattened(value, f"{place}{key}.", prefix)
        elif key.lower() in keys.MODES:
            yield from _flattened(value, f"{place}{key}.", f"{prefix}{key.lower()}.")
        else:
            yield prefix + key.strip(), value


def _add(stated: Stated, more: Stated) -> None:
    for key, value in more.items():
        if stated.setdefault(key, value) != value:
            raise ConfigError(f"{key} is given twice, as {stated[key]!r} and as {value!r}.")
