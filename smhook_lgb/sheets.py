"""The sets that `train` was called with."""

from collections.abc import Mapping
from typing import Any

from smhook.adapter.boosting import Sheets, locals_of, sheet_of

_HELD = ("name_valid_sets", "reduced_valid_sets")


def running_train() -> Mapping[str, Any] | None:
    """Its variables, if it has a set to validate on."""
    call = locals_of("lightgbm", "train_set", *_HELD)
    return call if call and call.get(_HELD[1]) else None


def sheets_of(call: Mapping[str, Any]) -> Sheets:
    training, held = call["train_set"], zip(*(call[name] for name in _HELD), strict=True)
    return sheet_of(training.data, training.label), {
        name: sheet_of(each.data, each.label, training.data) for name, each in held
    }
