"""Reading the data that the hook is given."""

import os
from typing import Any

import xgboost
from xgboost import DMatrix

from smhook.adapter.boosting import Data


class Given:
    """Only pickles of release da073f1 hold one: see `hook._sleeping_copy`."""


def read_data(data: Any) -> Data:
    matrix = data if isinstance(data, DMatrix) else _as_matrix(data)
    labels, rows = matrix.get_label(), matrix.num_row()
    labels = labels.reshape(rows, -1) if labels.size > rows else labels
    return Data(matrix, rows, matrix.num_col(), labels if labels.size else None)


def _as_matrix(data: Any) -> DMatrix:
    if xgboost.collective.is_distributed():
        raise ValueError(
            "in distributed training only a DMatrix will do, since making one is a collective "
            "call, which all workers must make together."
        )
    features, second = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    if not (isinstance(features, str | os.PathLike) and isinstance(second, str)):
        return DMatrix(features, label=second, enable_categorical=True)
    # smdebug's form: a file whose first column is the label.
    if "csv" in second.lower():
        return DMatrix(f"{os.fspath(features)}?format=csv&label_column=0")
    if "libsvm" in second.lower():
        return DMatrix(f"{os.fspath(features)}?format=libsvm")
    raise ValueError(f"the content type is {second!r}")
