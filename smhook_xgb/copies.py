"""Copying and pickling a hook, as scikit-learn does with the estimator that holds it."""

import copy
import pickle
from dataclasses import dataclass, replace
from typing import Any

from smhook import Collection, modes
from smhook.adapter import BaseHook
from smhook_xgb.given import Given

#: What acts only on the first fit.
_SPENT = {"overwrite": False, "resume": None}


@dataclass
class Family:
    """What a hook shares with its copies in this process."""

    has_copies: bool = False
    #: Once one has started, `overwrite` is spent, or each fit of a search would erase the last.
    has_started: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that it takes to make the hook again. It holds no lock, thread or file."""

    arguments: dict[str, Any]
    given: Given
    family: Family
    collections: tuple[Collection, ...] = ()
    selected: tuple[str, ...] = ()
    fixed_mode: modes | None = None

    def with_choices_of(self, hook: BaseHook) -> "Recipe":
        """Add what was set on the hook after it was made."""
        recorder = hook.recorder
        return replace(
            self,
            arguments=self.arguments | {"out_dir": recorder.settings.out_dir},
            collections=tuple(copy.deepcopy(list(recorder.catalog.collections.values()))),
            selected=tuple(recorder.selection.asked()),
            fixed_mode=recorder.fixed_mode,
        )

    def arguments_now(self) -> dict[str, Any]:
        return self.arguments | (_SPENT if self.family.has_started else {})

    def apply_choices(self, hook: BaseHook) -> None:
        recorder = hook.recorder
        recorder.fixed_mode = self.fixed_mode
        for collection in copy.deepcopy(self.collections):
            recorder.catalog.collections[collection.name] = collection
        for name in self.selected:
            recorder.selection.select(name)

    def for_pickle(self) -> "Recipe":
        """Without the data, which has no place in a model's file, or anything unpicklable."""
        arguments = self.arguments | _SPENT
        given = self.given.hyperparameters
        return replace(
            self,
            arguments={key: value for key, value in arguments.items() if _pickles(value)},
            given=Given(given if _pickles(given) else None),
            family=Family(),
        )


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
