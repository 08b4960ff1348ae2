"""Recording the rounds of one call of `train`, `cv` or `fit`."""

from collections.abc import Iterable, Mapping

from smhook.adapter.boosting.collectors import COLLECTORS, Collector, Inputs
from smhook.adapter.boosting.model import BoostedModel, Score
from smhook.capture.catalog import Entry
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Plan, Scope
from smhook.capture.recorder import Recorder
from smhook.job.training import Trainee
from smhook.model.mode import Mode
from smhook.probes import Probes
from smhook.values.info import Kind


class Fit(Trainee):
    def __init__(
        self, recorder: Recorder, probes: Probes, model: BoostedModel, inputs: Inputs
    ) -> None:
        self._recorder, self._probes, self._model, self._inputs = recorder, probes, model, inputs
        self._collectors = [collector(model, inputs) for collector in COLLECTORS]
        self._rounds_done = model.first_round
        self._step: OpenStep | None = None
        self._metrics: dict[str, dict[str, Entry]] = {}
        self._due: dict[Plan, list[Collector]] = {}

    def hyperparameters(self) -> Mapping[str, object]:
        if self._rounds_done == self._model.first_round:
            return {}
        return self._inputs.hyperparameters or self._model.parameters()

    def begin_round(self) -> None:
        self._step = self._recorder.begin_step(Mode.TRAIN)

    def end_round(self, scores: Iterable[Score]) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._rounds_done += 1
        try:
            if self._rounds_done == self._model.first_round + 1:
                self._model.inspect()
            self._store_scores(step, scores)
            self._store_model(step)
        finally:
            self._recorder.end_step()

    def finish(self, scores: Iterable[Score]) -> None:
        """Settle the last round. A callback that stops training hides it from those after it."""
        if self._step is not None and self._model.rounds() <= self._rounds_done:
            self._recorder.discard_step()
        else:
            self.end_round(scores)
        self._recorder.look_back(self._store_model)

    def _store_model(self, step: OpenStep) -> None:
        for collector in self._collectors_due(step.plan):
            self._store(step, collector)

    def _store_scores(self, step: OpenStep, scores: Iterable[Score]) -> None:
        for eval_set, metric, score, deviation in scores:
            entries = self._metrics.setdefault(eval_set, {})
            if metric not in entries:
                entries[metric] = self._declare_metric(eval_set, metric)
            entry = entries[metric]
            if deviation is not None:
                place = {"model": eval_set, "order": entry.info.order, "source": entry.name}
                spread = self._recorder.declare(
                    f"{entry.name}-std", Kind.SIGNAL, collections=["metrics"], **place
                )
                step.scalar(spread, float(deviation))
            step.scalar(entry, float(score))

    def _declare_metric(self, eval_set: str, metric: str) -> Entry:
        collections = ["metrics", "losses"] if "loss" in metric else ["metrics"]
        entry = self._recorder.declare(f"{eval_set}-{metric}", Kind.METRIC, collections=collections)
        # A count of errors moves in jumps, so the rules get it only for want of a loss.
        judged = min(self._model.falling_metrics, key=lambda name: "error" in name, default=None)
        curve = "training" if eval_set == self._model.training_set else "validation"
        order = list(self._metrics).index(eval_set)
        # An earlier fit may have declared the name for another part.
        self._recorder.catalog.amend(
            entry, model=eval_set, order=order, curve=curve if metric == judged else None
        )
        return entry

    def _collectors_due(self, plan: Plan) -> list[Collector]:
        if plan not in self._due:
            asked_for = [each for each in self._collectors if self._is_asked_for(each, plan)]
            self._due[plan] = [each for each in asked_for if self._is_possible(each)]
        return self._due[plan]

    def _is_asked_for(self, collector: Collector, plan: Plan) -> bool:
        if self._recorder.scope is not Scope.ALL:  # this worker stores nothing
            return False
        if not plan.collections.isdisjoint(collector.collections):
            return True
        if collector.kind not in plan.kinds:
            return False
        return bool(plan.wanted([self._entry(collector, name) for name in collector.names()]))

    def _is_possible(self, collector: Collector) -> bool:
        obstacle, name = collector.obstacle(), collector.collections[0]
        if obstacle is not None and name != "health":
            message = f"Collection {name!r} is not stored: {obstacle}."
            self._recorder.notice(f"skipped:{name}", message)
        return obstacle is None

    def _entry(self, collector: Collector, name: str) -> Entry:
        return self._recorder.declare(name, collector.kind, collections=collector.collections)

    def _store(self, step: OpenStep, collector: Collector) -> None:
        try:
            values = collector.values()
            if Probes.due(step):
                collector.feed(self._probes, step)
        except Exception as error:
            self._recorder.failed(f"reading {collector.collections[0]}", error)
            return
        arrays = {}
        for name, value in values.items():
            if type(value) is float:
                step.scalar(self._entry(collector, name), value)
            else:
                arrays[self._entry(collector, name)] = value
        step.capture(arrays.keys(), arrays.values())
