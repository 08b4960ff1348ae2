"""The records of a step stream. Decoders raise one of MALFORMED on bytes that make no sense."""

import functools
import json
import struct
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from smhook.format import dtypes
from smhook.model.mode import Mode
from smhook.values.info import Spec, TensorInfo
from smhook.values.step import Block, Step

STEP = "smhook/step"
BEGIN, TENSORS, LAYOUT = "smhook/begin", "smhook/tensors", "smhook/layout"
NOTE, PROGRESS, END = "smhook/note", "smhook/progress", "smhook/end"
#: The one column of the block, a step's last, that holds its `timestamps`.
TIMESTAMP = ("timestamp",)

MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(OverflowError, RecursionError, struct.error, zlib.error, msgspec.DecodeError),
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
    def names(self) -> list[str]:
        return [*self.scalars, *self.shaped]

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
        layout = msgspec.convert([data.get(field) for field in cls._fields], cls)
        _check_specs(layout.scalar_specs)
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
    fields = msgspec.to_builtins(info, enc_hook=_plain)
    return {key: value for key, value in fields.items() if value is not None}


def info_from_json(data: Mapping[str, Any]) -> TensorInfo:
    keys = ("layer", "layer_type", "model", "source", "curve")  # an adapter may give any object
    texts = {key: str(data[key]) for key in keys if key in data}
    info = msgspec.convert({**data, **texts}, TensorInfo, strict=False)
    if info.shard:
        _check_sizes(info.shard.offset)
        _check_sizes(info.shard.whole_shape)
    return info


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
    specs = msgspec.json.decode(text, type=tuple[Spec, ...])
    _check_specs(specs)
    if len(specs) != count:
        raise ValueError(f"it has {len(specs)} shapes for {count} tensors")
    return specs


def _check_specs(specs: Iterable[Spec]) -> None:
    for dtype, shape in specs:
        if dtype not in dtypes.CODES:
            raise ValueError(f"{dtype!r} is not a dtype")
        _check_sizes(shape)


def _check_sizes(sizes: tuple[int, ...]) -> None:
    if len(sizes) > 64 or not all(0 <= n < 2**62 for n in sizes):
        raise ValueError(f"{sizes} is not a shape")
