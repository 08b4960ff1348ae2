"""Recording the rounds of one call of `train`, `cv` or `fit`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from smhook import modes
from smhook.adapter import Entry, Kind, OpenStep, Plan, Recorder, Scope, Trainee
from smhook.probes import Probes
from smhook_xgb.ensemble import Ensemble
from smhook_xgb.given import Given
from smhook_xgb.sources import SOURCES, Source
from smhook_xgb.sources.hyperparameters import in_use

#: Every round's score, by eval set and metric. In `cv` a score is a mean and a deviation.
EvalsLog = Mapping[str, Mapping[str, Sequence[Any]]]


class Fit(Trainee):
    def __init__(self, recorder: Recorder, probes: Probes, model: Any, given: Given) -> None:
        self._probes = probes
        self._recorder = recorder
        self._given = given
        self._ensemble = Ensemble(model)
        self.first_round = 0 if self._ensemble.is_cv else self._ensemble.rounds
        self._rounds_done = self.first_round
        self._evals_log: EvalsLog = {}
        self._step: OpenStep | None = None
        self._metrics: dict[tuple[str, str, bool], Entry] = {}
        self._due: dict[Plan, list[Source]] = {}

    def hyperparameters(self) -> Mapping[str, object]:
        if self._rounds_done == self.first_round:  # a fold may not be asked before it has run
            return {}
        return self._given.hyperparameters or in_use(self._ensemble.read_config())

    def begin_round(self, evals_log: EvalsLog) -> None:
        self._evals_log = evals_log
        self._step = self._recorder.begin_step(modes.TRAIN)

    def end_round(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._rounds_done += 1
        try:
            self._store_metrics(step)
            for source in self._sources_due(step.plan):
                self._store(step, source)
        finally:
            self._recorder.end_step()

    def finish(self) -> None:
        """Settle the last round. A callback that stops training hides it from those after it."""
        if self._step is not None and self._ensemble.rounds <= self._rounds_done:
            self._recorder.discard_step()
        else:
            self.end_round()

    def _store_metrics(self, step: OpenStep) -> None:
        for eval_set, metrics in self._evals_log.items():
            for metric, scores in metrics.items():
                score = scores[-1]
                if isinstance(score, tuple):
                    score, deviation = score
                    step.scalar(self._metric(eval_set, metric, is_std=True), float(deviation))
                step.scalar(self._metric(eval_set, metric, is_std=False), float(score))

    def _metric(self, eval_set: str, metric: str, is_std: bool) -> Entry:
        key = (eval_set, metric, is_std)
        if key not in self._metrics:
            name = f"{eval_set}-{metric}"
            self._metrics[key] = self._recorder.declare(
                f"{name}-std" if is_std else name,
                Kind.SIGNAL if is_std else Kind.METRIC,
                collections=["metrics", *["losses"] * ("loss" in metric and not is_std)],
                model=eval_set,
                order=list(self._evals_log).index(eval_set),
                source=name if is_std else None,
            )
        return self._metrics[key]

    @cached_property
    def _sources(self) -> list[Source]:
        return [source(self._ensemble, self._given) for source in SOURCES]

    def _sources_due(self, plan: Plan) -> list[Source]:
        if plan not in self._due:
            asked_for = [source for source in self._sources if self._is_asked_for(source, plan)]
            self._due[plan] = [source for source in asked_for if self._is_possible(source)]
        return self._due[plan]

    def _is_asked_for(self, source: Source, plan: Plan) -> bool:
        if self._recorder.scope is not Scope.ALL:  # this worker stores nothing
            return False
        if not plan.collections.isdisjoint(source.collections):
            return True
        if source.kind not in plan.kinds:
            return False
        return bool(plan.wanted([self._entry(source, name) for name in source.names()]))

    def _is_possible(self, source: Source) -> bool:
        obstacle, name = source.obstacle(), source.collections[0]
        if obstacle is not None and name != "health":
            message = f"Collection {name!r} is not stored: {obstacle}."
            self._recorder.notice(f"skipped:{name}", message)
        return obstacle is None

    def _entry(self, source: Source, name: str) -> Entry:
        return self._recorder.declare(name, source.kind, collections=source.collections)

    def _store(self, step: OpenStep, source: Source) -> None:
        try:
            values = source.values()
            if Probes.due(step):
                source.feed(self._probes, step)
        except Exception as error:
            self._recorder.failed(f"reading {source.collections[0]}", error)
            return
        arrays = {}
        for name, value in values.items():
            if type(value) is float:
                step.scalar(self._entry(source, name), value)
            else:
                arrays[self._entry(source, name)] = value
        step.capture(arrays.keys(), arrays.values())
