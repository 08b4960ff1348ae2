"""Which of a step's numbers are the training and the validation loss."""

import re

import numpy as np

from smhook.model.mode import Mode
from smhook.values import names
from smhook.values.info import Kind
from smhook.values.step import Step

_VALIDATION = re.compile(r"(^|[^a-z])(val|valid|validation|eval|test|dev)[^a-z]?loss", re.I)
_OF_A_SET = re.compile(r"(?P<set>.+?)-(?P<metric>[a-z][\w@.-]*)")
_SCORE = re.compile(r"auc|map|ndcg|pre\b|ams|acc|f1|r2|recall|score")
_LOSS = re.compile(r"loss|nloglik|deviance|rmse|rmsle|mae|mape|mphe|quantile|mse")


class Curves:
    """Chooses once for each set of names that steps have."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[str, ...], tuple[str | None, str | None]] = {}
        #: Whether the curves are a booster's metrics, over all the data on every round.
        self.are_metrics = False

    def choose(self, step: Step) -> tuple[str | None, str | None]:
        """The names of the step's own loss, and of a validation loss recorded beside it."""
        key = (*step.scalars, *step.tensors)
        chosen = self._chosen.get(key)
        if chosen is None:
            if len(self._chosen) >= 64:
                self._chosen.clear()
            chosen = self._chosen[key] = self._work_out(step, key)
        return chosen

    def _work_out(self, step: Step, present: tuple[str, ...]) -> tuple[str | None, str | None]:
        kinds = {name: step.infos[name].kind for name in present}
        numbers = [x for x in step.scalars if kinds[x] in (Kind.LOSS, Kind.METRIC, Kind.SCALAR)]
        validation = next(filter(_VALIDATION.search, numbers), None)
        losses = [x for x in present if kinds[x] is Kind.LOSS and x != validation]
        if names.LOSS in step.scalars:
            return names.LOSS, validation
        if losses:
            return losses[0], validation
        stated = {curve: name for name in numbers if (curve := step.infos[name].curve)}
        metrics = [x for x in numbers if kinds[x] is Kind.METRIC and _OF_A_SET.fullmatch(x)]
        if (stated or metrics) and step.mode is not Mode.EVAL:
            self.are_metrics = True
            return (
                (stated.get("training"), stated.get("validation"))
                if stated
                else _of_a_booster(metrics)
            )
        return next((x for x in numbers if x.endswith(("/loss", "/train_loss"))), None), validation


def _of_a_booster(metrics: list[str]) -> tuple[str | None, str | None]:
    """A metric that should fall, on the training set and on the last other one."""
    matches = [match for name in metrics if (match := _OF_A_SET.fullmatch(name))]
    falling = [x for x in matches if _LOSS.search(x["metric"])]
    falling += [x for x in matches if "error" in x["metric"] and not _SCORE.search(x["metric"])]
    if not falling:
        return None, None
    sets = [x.string for x in matches if x["metric"] == falling[0]["metric"]]
    # scikit-learn's interface only numbers the sets; by custom the first of several is trained on.
    numbered = sets[0] if len(sets) > 1 and sets[0].startswith("validation_0") else None
    training = next((name for name in sets if "train" in name.lower()), numbered)
    return training, next((name for name in reversed(sets) if name != training), None)


def per_example(step: Step, name: str) -> float:
    """A loss as a mean over its batch."""
    value = step.scalars.get(name)
    if value is None:
        return float(np.mean(step.tensors[name], dtype=np.float64))
    return value / (step.scalars.get(names.BATCH_SIZE) or 1)
