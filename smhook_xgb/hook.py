"""The XGBoost callback."""

import inspect
from dataclasses import replace
from functools import cached_property
from typing import Any

import xgboost
from xgboost.callback import TrainingCallback

from smhook import modes
from smhook.adapter import BaseHook, Kind, Recorder, Trainee, Worker
from smhook.current import current_hook
from smhook.hook import Location
from smhook.job import lifecycle
from smhook.job.ending import FINISHED, ending_of
from smhook.job.history import Resume, position_at
from smhook.job.stopping import GroupStop
from smhook.probes import Probes
from smhook.profiler.listener import Profiler
from smhook.profiler.phases import Phase
from smhook.reader.journal import Ending
from smhook_xgb.copies import Family, Recipe
from smhook_xgb.fit import EvalsLog, Fit
from smhook_xgb.given import Given
from smhook_xgb.sources import SOURCES

#: smdebug's XGBoost hook takes its own three arguments after the ten that all hooks take.
_SHARED_POSITIONAL = 10
_OWN_ARGUMENTS = ("hyperparameters", "train_data", "validation_data")


def _given(name: str) -> property:
    """An argument that can also be set later, as on a hook made from a file."""

    def assign(hook: "Hook", value: Any) -> None:
        given = hook._recipe.given.with_arguments(**{name: value})
        hook._recipe = replace(hook._recipe, given=given)

    return property(lambda hook: getattr(hook._recipe.given, name), assign)


class Hook(BaseHook, TrainingCallback):
    """A callback for `xgboost.train`, `xgboost.cv` and the scikit-learn estimators.

    It takes BaseHook's arguments, and three more. `train_data` is what SHAP values are computed
    on; `validation_data` gives `predictions` and `labels`. Each is a DMatrix or `(X, y)`.
    `hyperparameters` replaces the booster's own in the collection of that name.

    A step is a boosting round, and has that round's number. Each fit from scratch is a training
    of its own, and is complete in the store when the fit returns.
    """

    framework = "xgboost"
    oldest_version = "2.0"
    built_in_collections = {  # noqa: RUF012
        **{source.collections[0]: frozenset() for source in SOURCES},
        "metrics": frozenset({Kind.METRIC, Kind.LOSS}),
        "losses": frozenset({Kind.LOSS}),
        "health": frozenset({Kind.METRIC, Kind.LOSS, Kind.SIGNAL, Kind.PROBE}),
    }
    always_saved = "metrics"
    default_interval = 10
    has_replicas = False
    how_to_attach = "pass the hook in `callbacks`, to xgboost.train or to the estimator"

    _fit: Fit | None
    _probes: Probes

    hyperparameters = _given("hyperparameters")
    train_data = _given("train_data")
    validation_data = _given("validation_data")

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        bound = _SIGNATURE.bind(*positional, **keywords).arguments
        given = Given().with_arguments(**{name: bound.pop(name, None) for name in _OWN_ARGUMENTS})
        self._recipe = Recipe(dict(bound), given, Family())
        self._is_copy = False
        super().__init__(**bound)
        if self.recorder.active:
            try:
                self._require_data()
            except Exception:
                self._forget()
                raise

    def _require_data(self) -> None:
        """A configuration file cannot give data, so what it selects is only reported missing."""
        from_file = self.recorder.settings.in_file.get("include_collections", ())
        selected = self.recorder.selection.names()
        self._recipe.given.require_data_for(name for name in selected if name not in from_file)

    # The callback

    def before_training(self, model: Any) -> Any:
        self.recorder.guard("beginning a fit", self._begin_fit)(model)
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        # Stopping here, not after the round, hides nothing from other callbacks and suits `cv`.
        return bool(self._guarded_begin(evals_log))

    def after_iteration(self, model: Any, epoch: int, evals_log: EvalsLog) -> bool:
        self._guarded_end()
        return False

    def after_training(self, model: Any) -> Any:
        self.recorder.guard("ending a fit", self._end_fit)()
        if self._is_copy and self.recorder.active:
            self._fall_asleep()
        return model

    def _begin_fit(self, model: Any) -> None:
        recorder, given = self.recorder, self._recipe.given
        if not self._is_copy:
            self._require_data()
        if self._fit is not None:
            self._fit = None
            place = recorder.place
            self._end_attempt(Ending("exception", "The fit raised before it ended.", place=place))
        self._fit = self._training.trainee = Fit(recorder, self._probes, model, given)
        if self._resume is None and not recorder.started:
            first = self._fit.first_round
            start = position_at(first, recorder.fixed_mode or modes.TRAIN)
            is_forced = recorder.settings.resume and not (first or self._has_started)
            self._resume = Resume(position=None if is_forced else start, is_evidence=first > 0)
        recorder.ensure_started()
        self._recipe.family.has_started = True

    def _begin_round(self, evals_log: EvalsLog) -> bool:
        if self._fit is None:
            return False
        if self._group_stop.reason() is not None:
            return True
        self._fit.begin_round(evals_log)
        return False

    def _end_round(self) -> None:
        if self._fit is not None:
            self._fit.end_round()
            self._training.describe()

    def _end_fit(self) -> None:
        fit, self._fit = self._fit, None
        try:
            if fit is not None:
                fit.finish()
        finally:
            self._training.trainee = Trainee()
            self._end_attempt(FINISHED)

    # What BaseHook asks of a framework

    def _setup(self) -> None:
        self._fit = None
        self._probes = Probes(self.recorder)
        self._group_stop = GroupStop(self.recorder)
        if profiler := self.recorder.listeners.find(Profiler):
            phases = (Phase.DATA_WAIT, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
            profiler.cannot_tell(*phases, why="XGBoost runs a round as one call")
        self._guarded_begin = self.recorder.guard("beginning a round", self._begin_round)
        self._guarded_end = self.recorder.guard("ending a round", self._end_round)

    def _detach(self) -> None:
        self._fit, self._training.trainee = None, Trainee()

    def _framework_version(self) -> str:
        return xgboost.__version__

    def _framework_worker(self) -> Worker | None:
        group = xgboost.collective
        if not group.is_distributed():
            return None
        return Worker(group.get_rank(), group.get_world_size(), "xgboost.collective")

    def _close(self, error: BaseException | None, at_exit: bool = False) -> None:
        if not self._is_awake:
            return
        is_used = self._has_started or self.recorder.has_steps or ending_of(error) != FINISHED
        if self._recipe.family.has_copies and not is_used:
            self._forget()  # its copies do the recording, as in a grid search
        super()._close(error, at_exit)

    def _forget(self) -> None:
        self.recorder.active = False
        lifecycle.unregister(self)

    # Copies. One sleeps, as a mere recipe, except while it is in use: a grid search makes
    # thousands, and a pickled model is loaded where `out_dir` may not exist.

    @property
    def _is_awake(self) -> bool:
        return "recorder" in vars(self)

    def _current_recipe(self) -> Recipe:
        return self._recipe.with_choices_of(self) if self._is_awake else self._recipe

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hook":
        self._recipe.family.has_copies = True
        return _sleeping_copy(type(self), self._current_recipe())

    def __copy__(self) -> "Hook":
        return self.__deepcopy__({})

    def __reduce__(self) -> tuple[Any, ...]:
        self._recipe.family.has_copies = True
        return _sleeping_copy, (type(self), self._current_recipe().for_pickle())

    def _sleep_as(self, recipe: Recipe) -> None:
        self._recipe, self._is_copy, self._attempt = recipe, True, None

    def _fall_asleep(self) -> None:
        recipe = self._current_recipe()
        self._close(None)
        vars(self).clear()
        self._sleep_as(recipe)

    @cached_property
    def recorder(self) -> Recorder:  # type: ignore[override]
        """Reached only by a sleeping copy, which wakes: BaseHook sets the attribute."""
        BaseHook.__init__(self, **self._recipe.arguments_now())
        self._recipe.apply_choices(self)
        return self.recorder


def _sleeping_copy(hook_class: type[Hook], recipe: Recipe) -> Hook:
    """Pickles name this function, so it must stay where it is."""
    hook = hook_class.__new__(hook_class)
    hook._sleep_as(recipe)
    return hook


def get_hook(
    json_config_path: Location | None = None, create_if_not_exists: bool = True
) -> Hook | None:
    """This process's hook; else one made from the configuration; None if there is neither."""
    return current_hook(Hook, json_config_path, create_if_not_exists)


def _signature() -> inspect.Signature:
    shared = list(inspect.signature(BaseHook).parameters.values())
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = [inspect.Parameter(name, kind, default=None) for name in _OWN_ARGUMENTS]
    return inspect.Signature([*shared[:_SHARED_POSITIONAL], *own, *shared[_SHARED_POSITIONAL:]])


_SIGNATURE = Hook.__signature__ = _signature()  # type: ignore[attr-defined]
