"""Some rows of the sets that a fit was given, for the rules on validation."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from smhook.rules.builtin.validation_probe import Sheet
from smhook.values.statistics import Array

#: The training set, and the others by name. None stands for one that cannot be read.
Sheets = tuple[Sheet | None, dict[str, Sheet | None]]

_HELD_ROWS, _FEWEST_ROWS, _MOST_ROWS, _MOST_COLUMNS = 1024, 2048, 32768, 128


def locals_of(package: str, *names: str) -> Mapping[str, Any] | None:
    """Those of the nearest caller in this package that has them. Callbacks are given no data."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_inside = frame.f_globals.get("__package__") == package
        if is_inside and set(names) <= set(frame.f_code.co_varnames):
            return frame.f_locals
    return None


def rows_of(rows: int, is_training: bool) -> Array:
    """In order, but with uneven gaps: labels may take turns."""
    most = min(max(rows // 32, _FEWEST_ROWS), _MOST_ROWS) if is_training else _HELD_ROWS
    places = np.arange(min(rows, most))
    return places if rows <= most else ((places + places * 0.618034 % 1) * rows / most).astype(int)


def sheet_of(
    features: Any,
    labels: Any,
    training: Any = None,
    recodes: bool = True,
    *,
    names: Any = None,
    is_sample: bool = False,
) -> Sheet | None:
    """None unless it is an array, a sparse matrix or a pandas frame.

    `training` is given with a validation set. If the framework `recodes`, a frame's categories are
    numbered as that one's are.
    """
    is_frame, is_sparse = hasattr(features, "iloc"), hasattr(features, "tocsr")
    if not (is_frame or is_sparse or isinstance(features, np.ndarray)) or features.ndim != 2:
        return None
    (count, width), names = features.shape, getattr(features, "columns", names)
    if not (count and width):
        return None
    rows = np.arange(count) if is_sample else rows_of(count, training is None)
    columns = slice(0, width, -(-width // _MOST_COLUMNS))
    if is_frame:
        values = _numbers(features.iloc[rows, columns], training if recodes else None, columns)
    elif is_sparse:
        values = features.tocsr()[rows][:, columns].toarray()
    else:
        values = np.asarray(features)[rows, columns]
    labels = np.asarray(labels).squeeze()
    is_labelled = labels.shape == (count,) and labels.dtype.kind in "biuf"
    names = [str(each) for each in (range(width) if names is None else names)[columns]]
    try:
        return Sheet(values.astype(np.float32), labels[rows] if is_labelled else None, count, names)
    except (TypeError, ValueError):  # the framework will say what is wrong with it
        return None


def _numbers(frame: Any, training: Any, columns: slice) -> Array:
    references = training.dtypes.iloc[columns].tolist() if hasattr(training, "iloc") else []
    for place, dtype in enumerate(frame.dtypes):
        if dtype.name == "category":
            column = frame.iloc[:, place].cat
            if len(references) == frame.shape[1] and references[place].name == "category":
                column = column.set_categories(references[place].categories).cat
            frame.isetitem(place, column.codes)
    return np.asarray(frame.astype(np.float32, errors="ignore"))
