"""The records of a step stream. Decoders raise one of MALFORMED on bytes that make no sense."""

import functools
import json
import struct
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from smhook.format import dtypes
from smhook.model.mode import Mode
from smhook.values.info import Kind, Shard, Spec, TensorInfo
from smhook.values.step import Block, Step

STEP = "smhook/step"
BEGIN, TENSORS, LAYOUT = "smhook/begin", "smhook/tensors", "smhook/layout"
NOTE, PROGRESS, END = "smhook/note", "smhook/progress", "smhook/end"
#: The one column of the block, a step's last, that holds its `timestamps`.
TIMESTAMP = ("timestamp",)

MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(OverflowError, RecursionError, struct.error, zlib.error),
)

#: mode_step, layout number, scalar count, whole tensor count, mode.
STEP_HEAD = struct.Struct("<qIIII")
#: Where a whole tensor is: its segment's start, and its own offset and length, in the stream.
LOCATION = struct.Struct("<qqq")


class Layout(NamedTuple):
    """The names in a step record. Steps that save the same tensors share one."""

    scalars: tuple[str, ...]
    scalar_specs: tuple[Spec, ...]
    #: Names and columns of each block of statistics.
    blocks: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]
    whole: tuple[str, ...]
    #: The items of `Step.asked`.
    asked: tuple[tuple[str, tuple[str, ...] | None], ...] | None = None

    @property
    def shaped(self) -> list[str]:
        """The names whose dtype and shape each step record gives, in that order."""
        return [*(name for names, _ in self.blocks for name in names), *self.whole]

    @property
    def statistics_span(self) -> tuple[int, int]:
        """Where the blocks start and end in a step record."""
        start = STEP_HEAD.size + 8 * len(self.scalars) + LOCATION.size * len(self.whole)
        return start, start + 8 * sum(len(names) * len(columns) for names, columns in self.blocks)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Layout":
        asked = data.get("asked")
        layout = cls(
            _texts(data["scalars"]),
            tuple(_spec(*spec) for spec in data["scalar_specs"]),
            tuple((_texts(names), _texts(columns)) for names, columns in data["blocks"]),
            _texts(data["whole"]),
            None if asked is None else tuple(_asked(*each) for each in asked),
        )
        if len(layout.scalars) != len(layout.scalar_specs):
            raise ValueError("it has not one spec for each scalar")
        if any(set(spec.shape) - {1} for spec in layout.scalar_specs):
            raise ValueError("it gives a scalar more than one element")
        if any(spec.dtype == dtypes.STRING for spec in layout.scalar_specs):
            raise ValueError("it calls a number a string")
        return layout


class Detail(NamedTuple):
    """The part of a step record that no index holds."""

    blocks: list[Block]
    specs: Sequence[Spec]


def encode_json(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def info_to_json(info: TensorInfo) -> dict[str, Any]:
    return {key: value for key, value in asdict(info).items() if value is not None}


def info_from_json(data: Mapping[str, Any]) -> TensorInfo:
    shard = data.get("shard")
    keys = ("layer", "layer_type", "model", "source", "curve")
    texts = {key: str(data[key]) for key in keys if key in data}
    return TensorInfo(
        str(data["name"]),
        Kind(data["kind"]),
        order=int(data["order"]) if "order" in data else None,
        shard=shard
        and Shard(_sizes(shard["offset"]), _sizes(shard["whole_shape"]), bool(shard["is_norm"])),
        collections=_texts(data.get("collections", ())),
        **texts,
    )


def layout_of(step: Step, whole: Iterable[str]) -> Layout:
    scalar_specs = tuple(map(step.specs.__getitem__, step.scalars))
    blocks = tuple([(block.names, block.columns) for block in _stored_blocks(step)])
    asked = None if step.asked is None else tuple(step.asked.items())
    return Layout(tuple(step.scalars), scalar_specs, blocks, tuple(whole), asked)


def _stored_blocks(step: Step) -> list[Block]:
    if not step.timestamps:
        return step.blocks
    times = np.array([*step.timestamps.values()]).reshape(-1, 1)
    return [*step.blocks, Block(tuple(step.timestamps), TIMESTAMP, times)]


def encode_numbers(
    mode: Mode, mode_step: int, layout: int, scalars: Collection[float], whole: int = 0
) -> bytes:
    """A step record's head and scalars, which are all of it if the step has nothing else."""
    count = len(scalars)
    return _head_and_scalars(count).pack(mode_step, layout, count, whole, mode.value, *scalars)


@functools.lru_cache(maxsize=64)
def _head_and_scalars(count: int) -> struct.Struct:
    return struct.Struct(f"{STEP_HEAD.format}{count}d")


def encode_step(step: Step, layout: Layout, number: int, locations: Iterable[bytes]) -> bytes:
    parts = [
        encode_numbers(step.mode, step.mode_step, number, step.scalars.values(), len(layout.whole)),
        *locations,
        *[block.values.astype("<f8", copy=False).tobytes() for block in _stored_blocks(step)],
    ]
    if layout.blocks or layout.whole:
        parts.append(_encode_specs(tuple([step.specs[name] for name in layout.shaped])))
    return b"".join(parts)


def decode_detail(content: bytes, layout: Layout) -> Detail:
    offset = layout.statistics_span[0]
    blocks, shaped = [], len(layout.whole)
    for names, columns in layout.blocks:
        values = np.frombuffer(content, "<f8", len(names) * len(columns), offset)
        blocks.append(Block(names, columns, values.reshape(len(names), len(columns))))
        offset += values.nbytes
        shaped += len(names)
    return Detail(blocks, _decode_specs(content[offset:], shaped) if shaped else ())


@functools.lru_cache(maxsize=16)
def _encode_specs(specs: tuple[Spec, ...]) -> bytes:
    return zlib.compress(encode_json(specs), 1)


@functools.lru_cache(maxsize=16)
def _decode_specs(data: bytes, count: int) -> tuple[Spec, ...]:
    text = zlib.decompressobj().decompress(data, 1024 * count)
    specs = tuple(_spec(*spec) for spec in json.loads(text))
    if len(specs) != count:
        raise ValueError(f"it has {len(specs)} shapes for {count} tensors")
    return specs


def _asked(name: str, columns: Any) -> tuple[str, tuple[str, ...] | None]:
    return str(name), None if columns is None else _texts(columns)


def _spec(dtype: str, shape: Iterable[int]) -> Spec:
    if dtype not in dtypes.CODES:
        raise ValueError(f"{dtype!r} is not a dtype")
    return Spec(dtype, _sizes(shape))


def _sizes(values: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(values)
    if len(sizes) > 64 or not all(isinstance(n, int) and 0 <= n < 2**62 for n in sizes):
        raise ValueError(f"{sizes} is not a shape")
    return sizes


def _texts(values: Iterable[str]) -> tuple[str, ...]:
    texts = tuple(values)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a name is not a string")
    return texts
