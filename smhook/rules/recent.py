"""What a rule with `invoke_at_step` reads inside the job, where there is no stored run yet."""

import re
from collections.abc import Iterable
from dataclasses import replace

from smhook.exceptions import StepUnavailable, TensorUnavailable, TensorUnavailableForStep
from smhook.model.mode import Mode
from smhook.values.statistics import Array
from smhook.values.step import Step

_KEPT = 256


class RecentTrial:
    """The common part of Trial, over the last 256 saved steps. Only the newest is whole."""

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def add(self, step: Step) -> None:
        if self._steps:
            self._steps[-1] = replace(self._steps[-1], tensors={})
        self._steps.append(step)
        del self._steps[:-_KEPT]

    def numbered(self, mode: Mode) -> dict[int, Step]:
        if mode is Mode.GLOBAL:
            return {step.global_step: step for step in self._steps}
        return {step.mode_step: step for step in self._steps if step.mode is mode}

    def at(self, number: int, mode: Mode = Mode.GLOBAL) -> Step:
        is_newest = mode is Mode.GLOBAL and self._steps[-1].global_step == number
        step = self._steps[-1] if is_newest else self.numbered(mode).get(number)
        if step is None:
            raise StepUnavailable(f"{mode.name} step {number} is not among the recent ones.")
        return step

    def steps(self, mode: Mode = Mode.GLOBAL) -> list[int]:
        return list(self.numbered(mode))

    def wait_for_steps(self, required_steps: Iterable[int], mode: Mode = Mode.GLOBAL) -> None:
        for number in required_steps:
            self.at(number, mode)

    def mode(self, global_step: int) -> Mode:
        return self.at(global_step).mode

    def mode_step(self, global_step: int) -> int:
        return self.at(global_step).mode_step

    def tensor_names(
        self,
        *,
        step: int | None = None,
        mode: Mode = Mode.GLOBAL,
        regex: str | None = None,
        collection: str | None = None,
    ) -> list[str]:
        steps = self.numbered(mode).values() if step is None else [self.at(step, mode)]
        infos = self._steps[-1].infos
        return sorted(
            name
            for name in {name for each in steps for name in each.specs}
            if re.search(regex or "", name) and collection in (None, *infos[name].collections)
        )

    def has_tensor(self, tname: str) -> bool:
        return any(tname in step.specs for step in reversed(self._steps))

    def tensor(self, tname: str) -> "RecentTensor":
        if not self.has_tensor(tname):
            raise TensorUnavailable(f"No recent step has a tensor {tname!r}.")
        return RecentTensor(self, tname)


class RecentTensor:
    def __init__(self, trial: RecentTrial, name: str) -> None:
        self._trial = trial
        self.name = name

    def steps(self, mode: Mode = Mode.GLOBAL) -> list[int]:
        return [at for at, step in self._trial.numbered(mode).items() if self.name in step.specs]

    def prev_steps(self, step: int, n: int | None = None, mode: Mode = Mode.GLOBAL) -> list[int]:
        return [at for at in self.steps(mode) if at <= step][-(n or 0) :]

    def value(self, step_num: int, mode: Mode = Mode.GLOBAL) -> Array:
        value = self._trial.at(step_num, mode).value(self.name)
        if value is None:
            raise TensorUnavailableForStep(f"Step {step_num} does not have {self.name} whole.")
        return value

    def reduction_value(
        self, step_num: int, reduction_name: str, mode: Mode = Mode.GLOBAL, abs: bool = False
    ) -> float:
        column = f"abs_{reduction_name}" if abs else reduction_name
        value = self._trial.at(step_num, mode).statistic(self.name, column)
        if value is None:
            raise TensorUnavailableForStep(f"Step {step_num} has no {column} of {self.name}.")
        return value
