"""The sets that `train` or an estimator's `fit` was called with."""

from typing import Any

import numpy as np
import xgboost
from xgboost import DMatrix

from smhook.adapter.boosting import Sheets, locals_of, rows_of, sheet_of
from smhook.probes import Sheet

#: From 3.1 on, XGBoost gives a validation set's categories the numbers of training's.
_RECODES = hasattr(DMatrix, "get_categories")


def given_sheets() -> Sheets | None:
    call = locals_of("xgboost", "dtrain", "evals", "xgb_model")
    if call is None or xgboost.collective.is_distributed():
        return None
    training = call["dtrain"]
    held = {at: each for at, each in enumerate(call["evals"]) if each[0] is not training}
    if not held:
        return None
    # An estimator's matrices hold only the numbers of bins.
    if (fit := locals_of("xgboost", "X", "eval_set", "train_dmatrix")) is not None:
        return sheet_of(fit["X"], training.get_label()), {
            name: sheet_of(fit["eval_set"][at][0], matrix.get_label(), fit["X"], _RECODES)
            for at, (matrix, name) in held.items()
        }
    return _sheet(training, True), {name: _sheet(matrix, False) for matrix, name in held.values()}


def _sheet(matrix: Any, is_training: bool) -> Sheet | None:
    count = matrix.num_row()
    try:
        part = matrix.slice(rows_of(count, is_training), allow_groups=True)
    except (xgboost.core.XGBoostError, ValueError):  # it is quantized, or in external memory
        return None
    values = part.get_data()
    if _RECODES and "c" in (kinds := matrix.feature_types or ()):
        values.data[(np.array(kinds) == "c")[values.indices]] = 0
    sheet = sheet_of(values, part.get_label(), names=matrix.feature_names, is_sample=True)
    return sheet and sheet._replace(rows=count)
