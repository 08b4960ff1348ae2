"""smdebug's way for a rule to name the tensors that it will read."""

import re
from collections.abc import Callable, Iterable

from smhook.exceptions import StepUnavailable, TensorUnavailable, TensorUnavailableForStep
from smhook.reader.tensor import Tensor
from smhook.reader.trial import Trial

#: A rule that meets one of these at a step has nothing to say about that step.
NOT_SAVED = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


class RequiredTensors:
    """The tensors that `set_required_tensors` names for a step."""

    def __init__(self, trials: Callable[[], list[Trial]]) -> None:
        self._trials = trials
        self._steps: dict[tuple[Trial, str], list[int]] = {}

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        trial, steps = self._or_base(trial), list(steps)
        matches = (
            [x for x in trial.tensor_names() if re.match(name, x)] if should_match_regex else [name]
        )
        for match in matches:
            known = self._steps.get((trial, match), [])
            self._steps[trial, match] = sorted({*known, *steps})

    def get_names(self, trial: Trial | None = None) -> list[str]:
        return [name for owner, name in self._steps if owner is self._or_base(trial)]

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        return [self._or_base(trial).tensor(name) for name in self.get_names(trial)]

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return self._steps[self._or_base(trial), name]

    def clear(self) -> None:
        self._steps.clear()

    def fetch(self) -> None:
        """Wait for the steps that were named."""
        for (trial, _), steps in self._steps.items():
            trial.wait_for_steps(steps)

    def _or_base(self, trial: Trial | None) -> Trial:
        return trial or self._trials()[0]
