"""The XGBoost callback."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback

from smhook.adapter import Worker, hook_getter
from smhook.adapter.boosting import BoostingHook, Score, sleeping_copy
from smhook_xgb.ensemble import Ensemble
from smhook_xgb.given import read_data
from smhook_xgb.sheets import given_sheets

#: Every round's score, by eval set and metric. In `cv` a score is a mean and a deviation.
EvalsLog = Mapping[str, Mapping[str, Sequence[Any]]]


class Hook(BoostingHook, TrainingCallback):
    """A callback for `xgboost.train`, `xgboost.cv` and the estimators: see docs/xgboost.md."""

    framework = "xgboost"
    oldest_version = "2.0"
    how_to_attach = "pass the hook in `callbacks`, to xgboost.train or to the estimator"
    data_forms = "a DMatrix, features, (X, y) or (path, 'csv' or 'libsvm')"
    _read_data = staticmethod(read_data)

    def before_training(self, model: Any) -> Any:
        self._sample(given_sheets)
        self._begin_fit(lambda: Ensemble(model))
        self._evals_log: EvalsLog = {}
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        self._evals_log = evals_log
        # Stopping here, not after the round, hides nothing from other callbacks and suits `cv`.
        return bool(self._begin_round())

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        self._end_round(_latest_scores(evals_log))
        return False

    def after_training(self, model: Any) -> Any:
        self._end_fit(_latest_scores(self._evals_log))
        return model

    def _framework_version(self) -> str:
        return xgboost.__version__

    def _framework_worker(self) -> Worker | None:
        group = xgboost.collective
        if not group.is_distributed():
            return None
        return Worker(group.get_rank(), group.get_world_size(), "xgboost.collective")


get_hook = hook_getter(Hook)


def _latest_scores(evals_log: EvalsLog) -> Iterator[Score]:
    for eval_set, metrics in evals_log.items():
        for metric, scores in metrics.items():
            score, deviation = scores[-1] if isinstance(scores[-1], tuple) else (scores[-1], None)
            yield eval_set, metric, score, deviation


def _sleeping_copy(hook_class: type[Hook], recipe: Any) -> Hook:
    """Converts a hook that release da073f1 pickled. Those pickles name this function."""
    collections = {collection.name: collection for collection in recipe.collections}
    choices = (collections, recipe.selected, recipe.fixed_mode)
    return sleeping_copy(hook_class, recipe.arguments | vars(recipe.given), choices)
