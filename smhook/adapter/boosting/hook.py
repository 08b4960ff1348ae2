"""The hook of any boosting framework."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from smhook.adapter.boosting.collectors import COLLECTORS, Inputs
from smhook.adapter.boosting.copies import CopyableHook
from smhook.adapter.boosting.fit import Fit
from smhook.adapter.boosting.model import BoostedModel, Data, Score
from smhook.adapter.boosting.sheets import Sheets
from smhook.adapter.entry import HookFactory
from smhook.exceptions import ConfigError
from smhook.hook import BaseHook
from smhook.job.ending import FINISHED
from smhook.job.history import Resume, position_at
from smhook.job.training import Trainee
from smhook.model.mode import Mode
from smhook.probes import Probes
from smhook.profiler.phases import COMPUTING, Phase
from smhook.reader.journal import Ending
from smhook.values.info import Kind

#: smdebug's XGBoost hook takes its own three arguments after the ten that all hooks take.
_SHARED_POSITIONAL = 10
#: The argument without which a collection cannot be made.
_NEEDS = {x.collections[0]: x.argument for x in COLLECTORS if x.collections[0] != "health"}


def _signature() -> inspect.Signature:
    shared = list(inspect.signature(BaseHook).parameters.values())
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = [inspect.Parameter(name, kind, default=None) for name in Inputs._fields]
    return inspect.Signature([*shared[:_SHARED_POSITIONAL], *own, *shared[_SHARED_POSITIONAL:]])


def _input(name: str) -> property:
    """An argument that can also be set later, as on a hook made from a file."""

    def assign(hook: "BoostingHook", value: Any) -> None:
        hook._recipe[name] = None if value is None else hook._converted(name, value)

    return property(lambda hook: hook._recipe.get(name), assign)


class BoostingHook(CopyableHook):
    """It takes BaseHook's arguments, and three more.

    `train_data` is what SHAP values are computed on; `validation_data` gives `predictions` and
    `labels`. `hyperparameters` replaces the model's own in the collection of that name.

    A step is a boosting round, and has that round's number. Each fit from scratch is a training
    of its own, and is complete in the store when the fit returns.
    """

    __signature__ = _signature()
    built_in_collections = {  # noqa: RUF012
        **{collector.collections[0]: frozenset() for collector in COLLECTORS},
        "metrics": frozenset({Kind.METRIC, Kind.LOSS}),
        "losses": frozenset({Kind.LOSS}),
        "health": frozenset({Kind.METRIC, Kind.LOSS, Kind.SIGNAL, Kind.PROBE}),
    }
    always_saved = "metrics"
    default_interval = 10
    has_replicas = False
    #: What `_read_data` takes, for messages.
    data_forms: ClassVar[str]

    hyperparameters = _input("hyperparameters")
    train_data = _input("train_data")
    validation_data = _input("validation_data")

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        self._sleep_as(self.__signature__.bind(*positional, **keywords).arguments)
        for name in Inputs._fields:
            setattr(self, name, self._recipe.get(name))
        if self.recorder.active:
            try:
                self._require_data(self._inputs())
            except Exception:
                self._forget()
                raise

    @classmethod
    def added_to(cls, callbacks: Sequence[Any], make_hook: HookFactory) -> Sequence[Any]:
        """A fit's callbacks under `smhook run`: with the run's hook, unless they have one."""
        hook = None if any(isinstance(each, cls) for each in callbacks) else make_hook(cls)
        return callbacks if hook is None else [*callbacks, hook]

    def _read_data(self, data: Any) -> Data:
        """From what the user gave, or from an earlier `native`. Else TypeError or ValueError."""
        raise NotImplementedError

    def _sample(self, read: Callable[[], Sheets | None]) -> None:
        """Before `_begin_fit`: take some rows of the fit's sets, to compare in its first round."""
        if self.recorder.settings.health:
            self._sheets = self.recorder.guard("sampling the data", read)()

    # An adapter calls these two, and `_begin_round` and `_end_round` between them.

    def _begin_fit(self, make_model: Callable[[], BoostedModel]) -> None:
        self.recorder.guard("beginning a fit", self._open_fit)(make_model)

    def _end_fit(self, scores: Iterable[Score] = ()) -> None:
        """`scores` are the last round's, in case that has run and `_end_round` was not called."""
        self.recorder.guard("ending a fit", self._close_fit)(scores)
        if self._choices is not None and self.recorder.active:
            self._fall_asleep()

    def _setup(self) -> None:
        self._fit: Fit | None = None
        self._probes = Probes(self.recorder)
        self.recorder.listeners.mute(self._training)  # trees leave no trail of weights
        self._profiler.cannot_tell(Phase.DATA_WAIT, *COMPUTING, why="a round runs as one call")
        self._begin_round = self.recorder.guard("beginning a round", self._open_round)
        self._end_round = self.recorder.guard("ending a round", self._close_round)

    def _detach(self) -> None:
        """Called at the end of each fit too."""
        if self._fit is not None:
            self._fit.passing.catch_up()
        self._fit, self._training.trainee = None, Trainee()

    def _open_fit(self, make_model: Callable[[], BoostedModel]) -> None:
        recorder, inputs = self.recorder, self._inputs()
        if self._choices is None:  # a copy may have had to leave its data behind
            self._require_data(inputs)
        if self._fit is not None:
            self._detach()
            place = recorder.place
            self._end_attempt(Ending("exception", "The fit raised before it ended.", place=place))
        model = make_model()
        self._fit = Fit(recorder, self._probes, self._profiler, model, inputs)
        self._training.trainee = self._fit
        if self._resume is None and not recorder.started:
            first = model.first_round
            start = position_at(first, recorder.fixed_mode or Mode.TRAIN)
            is_forced = recorder.settings.resume and not (first or self._has_started)
            self._resume = Resume(position=None if is_forced else start, is_evidence=first > 0)
        recorder.ensure_started()
        self._family.has_started = True
        self._fit.sheets = vars(self).pop("_sheets", None)

    def _open_round(self) -> bool:
        """Before the round's work. True if training must stop instead."""
        if self._fit is None or self._fit.passing.begin():
            return False
        if self.recorder.stop_reason is not None:
            return True
        self._fit.begin_round()
        return False

    def _close_round(self, scores: Iterable[Score]) -> None:
        if self._fit is not None and not self._fit.passing.end(scores):
            self._fit.end_round(scores)
            self._training.describe()

    def _close_fit(self, scores: Iterable[Score]) -> None:
        try:
            if self._fit is not None:
                self._fit.finish(scores)
        finally:
            self._detach()
            self._end_attempt(FINISHED)

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return dict(value) if name == "hyperparameters" else self._read_data(value).native
        except (TypeError, ValueError) as error:
            form = "map names to values" if name == "hyperparameters" else f"be {self.data_forms}"
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(f"{name} must {form}: {cause}") from None

    def _inputs(self) -> Inputs:
        given = (self.train_data, self.validation_data)
        return Inputs(
            self.hyperparameters, *(x if x is None else self._read_data(x) for x in given)
        )

    def _require_data(self, inputs: Inputs) -> None:
        """A configuration file cannot give data, so what it selects is only reported missing."""
        from_file = self.recorder.settings.in_file.get("include_collections", ())
        for name in self.recorder.selection.names():
            if _NEEDS.get(name) and name not in from_file:
                data = getattr(inputs, _NEEDS[name])
                if data is None:
                    advice = f"give the hook {_NEEDS[name]}=, as {self.data_forms}"
                    raise ConfigError(f"Collection {name!r} needs data: {advice}.")
                if name == "labels" and data.labels is None:
                    raise ConfigError("Collection 'labels' needs validation_data that has labels.")
