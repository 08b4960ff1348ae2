"""The LightGBM callback. LightGBM calls it after each round, and not as a fit begins or ends."""

import math
import threading
from typing import Any

import lightgbm
from lightgbm.callback import CallbackEnv, EarlyStopException

from smhook.adapter import Function, Patches, hook_getter
from smhook.adapter.boosting import BoostingHook
from smhook_lgb.ensemble import Ensemble, read_data, scores_of
from smhook_lgb.sheets import running_train, sheets_of


class Hook(BoostingHook):
    """A callback for `lightgbm.train`, `lightgbm.cv` and the estimators: see docs/lightgbm.md."""

    framework = "lightgbm"
    oldest_version = "4.0"
    how_to_attach = "pass the hook in `callbacks`, to lightgbm.train or to the estimator's fit"
    data_forms = "features, or (X, y) with numbers as labels"
    _read_data = staticmethod(read_data)
    #: First among the callbacks, since one that stops training hides the round from later ones.
    order = property(lambda hook: -math.inf)
    _model: Ensemble | None = None
    _stop: tuple[int, Any] | None

    @property
    def before_iteration(self) -> bool:
        """`train` asks this of each callback just before it bins its sets and frees their rows."""
        if call := running_train():
            self._sample(lambda: sheets_of(call))
        return False

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            self._begin_fit(lambda: self._follow(env))
            self._begin_round()
        if self._model is None or self._model.native is not env.model:
            return
        if self._stop is not None:
            raise EarlyStopException(*self._stop)
        self._model.count_round()
        self._end_round(scores_of(env))
        if env.iteration + 1 == env.end_iteration:
            self._end_fit()
        elif self._begin_round():
            # Raised at the next call, once the other callbacks have seen this round too.
            self._stop = (env.iteration, env.evaluation_result_list)

    def _follow(self, env: CallbackEnv) -> Ensemble:
        thread = threading.current_thread()

        def end_early(original: Function, *positional: Any, **keywords: Any) -> None:
            original(*positional, **keywords)
            if threading.current_thread() is thread:
                self._end_fit()

        self._model, self._stop = Ensemble(env), None
        self._patches.wrap(EarlyStopException, "__init__", end_early)
        return self._model

    def _setup(self) -> None:
        super()._setup()
        self._patches = Patches()

    def _detach(self) -> None:
        super()._detach()
        self._model = None
        self._patches.undo()

    def _framework_version(self) -> str:
        return lightgbm.__version__


get_hook = hook_getter(Hook)
