"""Copying and pickling a hook, as scikit-learn does with the estimator that holds it.

A copy sleeps, as mere arguments and choices, except while it is in use: a grid search makes
thousands, and a pickled model is loaded where `out_dir` may not exist.
"""

import copy
import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from smhook.adapter.boosting.collectors import Inputs
from smhook.capture.recorder import Recorder
from smhook.hook import BaseHook
from smhook.job import lifecycle
from smhook.job.choices import Choices
from smhook.job.ending import FINISHED, ending_of

H = TypeVar("H", bound="CopyableHook")

#: What acts only on the first fit.
_SPENT: dict[str, Any] = {"overwrite": False, "resume": None}
_NO_DATA = {"train_data": None, "validation_data": None}


@dataclass
class _Family:
    """What a hook shares with its copies in this process."""

    has_copies: bool = False
    #: Once one has started, `overwrite` is spent, or each fit of a search would erase the last.
    has_started: bool = False


class CopyableHook(BaseHook):
    def __deepcopy__(self: H, memo: dict[int, Any]) -> H:
        self._family.has_copies = True
        return sleeping_copy(type(self), *self._snapshot(), self._family)

    def __copy__(self: H) -> H:
        return self.__deepcopy__({})

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the data, which has no place in a model's file, or anything unpicklable."""
        self._family.has_copies = True
        recipe, choices = self._snapshot()
        kept = {key: x for key, x in (recipe | _SPENT | _NO_DATA).items() if _pickles(x)}
        return sleeping_copy, (type(self), kept, choices)

    @cached_property
    def recorder(self) -> Recorder:  # type: ignore[override]
        """Reached only while the hook sleeps, and wakes it: BaseHook sets the attribute."""
        shared = {key: x for key, x in self._recipe.items() if key not in Inputs._fields}
        super().__init__(**shared | (_SPENT if self._family.has_started else {}))
        if self._choices is not None:
            Choices(*copy.deepcopy(self._choices)).apply(self.recorder)
        return self.recorder

    def _sleep_as(
        self,
        recipe: dict[str, Any],
        choices: tuple[Any, ...] | None = None,
        family: _Family | None = None,
    ) -> None:
        """`recipe` has the arguments. Only a copy has `choices`."""
        self._recipe, self._choices, self._family = recipe, choices, family or _Family()
        self._attempt, self._earlier, self._is_whole = None, None, True  # all that `flush` reads

    def _snapshot(self) -> tuple[dict[str, Any], tuple[Any, ...] | None]:
        if "recorder" not in vars(self):
            return dict(self._recipe), self._choices
        choices = copy.deepcopy(tuple(Choices.of(self.recorder)))
        return self._recipe | {"out_dir": self.out_dir}, choices

    def _fall_asleep(self) -> None:
        snapshot, family = self._snapshot(), self._family
        self._close(None)
        is_whole = self._is_whole
        vars(self).clear()
        self._sleep_as(*snapshot, family)
        self._is_whole = is_whole

    def _close(self, error: BaseException | None, at_exit: bool = False) -> None:
        if "recorder" not in vars(self):
            return
        is_used = self._has_started or self.recorder.has_steps or ending_of(error) != FINISHED
        if self._family.has_copies and not is_used:
            self._forget()  # its copies do the recording, as in a grid search
        super()._close(error, at_exit)

    def _forget(self) -> None:
        self.recorder.active = False
        lifecycle.unregister(self)


def sleeping_copy(hook_class: type[H], *state: Any) -> H:
    """Pickles name this function, so it must stay where it is."""
    hook = hook_class.__new__(hook_class)
    hook._sleep_as(*state)
    return hook


def _pickles(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True
