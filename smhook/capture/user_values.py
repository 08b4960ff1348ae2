"""Values that the user hands to the hook."""

import math
import numbers
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import numpy as np

from smhook.capture.backend import NUMPY, Backend, fresh_memory
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.exceptions import ConfigError, UnsupportedTensor
from smhook.values import names
from smhook.values.info import Kind, Spec
from smhook.values.statistics import Array

#: In the year 5138. The present, counted in milliseconds, is beyond it.
_LATEST_TIMESTAMP = 1e11


def save_value(
    recorder: Recorder,
    name: str,
    kind: Kind,
    value: Any,
    backend: Backend,
    collections: Iterable[str],
) -> None:
    if not _is_storable(name):
        message = f"A value is not stored: its name must be text, not {name!a}."
        recorder.notice(f"skipped:{name!a}", message)
        return
    entry = recorder.declare(name, kind, collections=collections)
    try:
        if entry.info.kind is not kind:
            raise UnsupportedTensor(f"the name is taken by a tensor of kind {entry.info.kind}")
        spec = backend.describe(value)
        if kind is Kind.SCALAR and (math.prod(spec.shape) != 1 or spec.dtype == "string"):
            raise UnsupportedTensor(
                f"save_scalar takes one number, not {spec.dtype} of shape {spec.shape}; "
                "use save_tensor"
            )
        if not recorder.has_steps or not recorder.started:
            # It waits for the first step, and may be changed before then.
            copies = backend.snapshot([value], fresh_memory)
            value, backend = backend.fetch(copies)[0], NUMPY
    except (TypeError, ValueError) as error:
        recorder.skipped(entry, error)
        return
    if not entry.named_collections.issuperset(collections):
        entry.named_collections = entry.named_collections.union(collections)
        recorder.catalog.amend(entry)
        recorder.selection.forget_plans()
    timestamp = recorder.catalog.timestamps.get(name)

    def save(step: OpenStep) -> None:
        if entry.named_collections:  # which may have been selected just now
            step.plan = recorder.selection.plan(step.mode, step.mode_step)
        if step.has(entry):
            message = f"{name} was saved twice in one step; the last value is kept."
            recorder.notice(f"repeated:{name}", message)
        step.capture([entry], [value], backend)
        step.stamp(entry, timestamp)

    recorder.on_current_step(save)


def add_loss(recorder: Recorder, loss: Any, backend: Backend, step: OpenStep) -> None:
    entry = recorder.declare(names.LOSS, Kind.LOSS)

    def add(array: Array) -> None:
        step.recorded_loss = (step.recorded_loss or 0.0) + float(np.mean(array, dtype=np.float64))
        step.scalar(
            entry, step.recorded_loss, Spec("float64" if backend is NUMPY else "float32", ())
        )

    copies = backend.snapshot([loss], fresh_memory)
    if backend.is_ready(copies):
        add(*backend.fetch(copies))
    else:
        step.recorded_loss = step.recorded_loss or 0.0
        step.on_host([loss], add, backend)


def set_timestamp(recorder: Recorder, name: str, timestamp: Any) -> None:
    """Give the next value of this name a time of its own, or with None its step's."""
    timestamps = recorder.catalog.timestamps
    timestamps.pop(name, None)
    is_number = isinstance(timestamp, numbers.Real) and not isinstance(timestamp, bool)
    if isinstance(timestamp, datetime):
        timestamps[name] = timestamp.timestamp()
    elif is_number and 0 <= timestamp < _LATEST_TIMESTAMP:
        timestamps[name] = float(timestamp)
    elif timestamp is not None:
        message = (
            f"The timestamp of {name} must be a datetime, or seconds since 1970 as time.time() "
            f"gives them, not {timestamp!r}."
        )
        if recorder.settings.strict:
            raise ConfigError(message)
        recorder.notice(f"timestamp:{name}", f"{message} It is stored with the step's time.")


def _is_storable(name: object) -> bool:
    """A file name that was decoded with surrogates, for one, has no UTF-8 form."""
    return isinstance(name, str) and name.encode(errors="ignore").decode() == name
