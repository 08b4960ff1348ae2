"""TensorBoard's view of a run: scalars, statistics and histograms, a folder for each mode."""

import contextlib
import re
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from smhook.exceptions import TensorUnavailableForStep
from smhook.format import frames
from smhook.values import statistics
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Array, Floats
from smhook.values.step import Step
from smhook.writer.destination import Destination
from smhook.writer.segments import SegmentWriter

_BINS = 64
_PIECE = 1 << 16
_SEGMENT_BYTES = 256 << 20


class TensorBoardExport:
    def __init__(
        self,
        destination: Destination,
        folder: str,
        wants_histogram: Callable[[TensorInfo], bool],
        name_workers: bool,
    ) -> None:
        # Imported late: any part of tensorboardX imports torch, where that is installed.
        from tensorboardX.proto import event_pb2, summary_pb2

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        self._destination = destination
        self._folder = f"{folder}/" if folder else ""
        self._wants_histogram = wants_histogram
        self._name_workers = name_workers
        self._file = f"events.out.tfevents.{int(time.time())}.smhook-{secrets.token_hex(4)}"
        self._streams: dict[str, SegmentWriter] = {}

    def add(self, step: Step) -> None:
        by_time: dict[float, list[Any]] = {}
        for fields in self._values(step):
            wall_time = step.timestamps.get(fields["tag"], step.wall_time)
            by_time.setdefault(wall_time, []).append(self._summary.Value(**fields))
        for wall_time, values in by_time.items():
            summary = self._summary(value=values)
            event = self._event(wall_time=wall_time, step=step.mode_step, summary=summary)
            self._destination.append(self._stream(step), [frames.frame(event.SerializeToString())])

    def _stream(self, step: Step) -> SegmentWriter:
        run = step.mode.name
        if self._name_workers:  # smdebug's can be devices, such as "/replica:0/task:0"
            run += "/" + re.sub(r"[^\w-]", "_", step.worker)
        if run not in self._streams:
            prefix = f"{self._folder}{run}/{self._file}"
            self._streams[run] = self._destination.stream(
                lambda start: f"{prefix}.{start:016}", _SEGMENT_BYTES
            )
        return self._streams[run]

    def _values(self, step: Step) -> Iterator[dict[str, Any]]:
        for name, value in step.scalars.items():
            if name != "profile/start":  # a time of day, not a duration
                yield _scalar(name, value)
        for block in step.blocks:
            for name, row in zip(block.names, block.values.tolist(), strict=True):
                for column, value in zip(block.columns, row, strict=True):
                    yield _scalar(f"{name}/{column}", value)
        for name in step.tensors:
            is_numeric = statistics.has_statistics(step.specs[name].dtype)
            info = step.infos[name]
            if is_numeric and info.kind is not Kind.TIMING and self._wants_histogram(info):
                with contextlib.suppress(TensorUnavailableForStep):  # evicted under max_bytes
                    yield from _histogram(name, step.tensors[name])


def _scalar(tag: str, value: float) -> dict[str, Any]:
    with np.errstate(over="ignore"):
        return {"tag": tag, "simple_value": float(np.float32(value))}


def _histogram(name: str, array: Array) -> Iterator[dict[str, Any]]:
    """A histogram of the finite values, and the count of the others if there are any."""
    extents = [(x.size, float(x.min()), float(x.max())) for x in _finite_pieces(array)]
    count = sum(size for size, _, _ in extents)
    if count < array.size:
        yield _scalar(f"{name}/non_finite", array.size - count)
    if not count:
        return
    low, high = min(x for _, x, _ in extents), max(x for _, _, x in extents)
    with np.errstate(all="ignore"):
        # Interpolated, because high - low can overflow; equal edges merge for a narrow range.
        shares = np.linspace(0, 1, _BINS + 1)[1:]
        limits = np.unique(np.clip(low * (1 - shares) + high * shares, low, high))
        counts, total, squares = np.zeros(limits.size, np.int64), 0.0, 0.0
        for piece in _finite_pieces(array):
            counts += np.bincount(np.searchsorted(limits, piece), minlength=limits.size)
            total += float(piece.sum())
            squares += float(np.square(piece).sum())
    sums = {"num": count, "sum": total, "sum_squares": squares}
    buckets = {"bucket_limit": limits.tolist(), "bucket": counts.tolist()}
    yield {"tag": name, "histo": {"min": low, "max": high, **sums, **buckets}}


def _finite_pieces(array: Array) -> Iterator[Floats]:
    """In pieces, since a large tensor's float64 copies would take many times its memory."""
    flat = array.reshape(-1)
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        values = (np.abs(piece) if piece.dtype.kind == "c" else piece).astype(np.float64)
        if (finite := values[np.isfinite(values)]).size:
            yield finite
