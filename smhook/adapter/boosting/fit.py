"""Recording the rounds of one call of `train`, `cv` or `fit`."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from smhook.adapter.boosting.collectors import COLLECTORS, Collector, Inputs
from smhook.adapter.boosting.model import BoostedModel, Score
from smhook.adapter.boosting.passing import Passing
from smhook.adapter.boosting.sheets import Sheets
from smhook.capture.catalog import HEALTH, Entry
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Plan, Scope
from smhook.capture.recorder import Recorder
from smhook.job.stacks import users_line
from smhook.job.training import Trainee
from smhook.model.mode import Mode
from smhook.probes import Probes
from smhook.profiler.listener import Profiler
from smhook.values.info import Kind

#: The first rounds take the usual way, since the estimate of the hook's cost is made from them.
_FIRST_PASSING = 22
_UNCHOSEN = frozenset({HEALTH, "metrics"})


class Fit(Trainee):
    def __init__(
        self,
        recorder: Recorder,
        probes: Probes,
        profiler: Profiler,
        model: BoostedModel,
        inputs: Inputs,
    ) -> None:
        self._recorder, self._probes, self._profiler = recorder, probes, profiler
        self._model, self._inputs = model, inputs
        self._collectors = [collector(model, inputs) for collector in COLLECTORS]
        self.passing = Passing(recorder, self._by_name)
        self.sheets: Sheets | None = None
        #: Those that took the usual way.
        self._rounds = 0
        self._metrics: dict[tuple[str, str], str] = {}
        self._due: dict[Plan, list[Collector]] = {}
        #: The latest look's round, and what it left out.
        self._put_off: tuple[int, list[Collector]] = (-1, [])

    def hyperparameters(self) -> Mapping[str, object]:
        if not self._rounds:
            return {}
        return self._inputs.hyperparameters or self._model.parameters()

    def begin_round(self) -> None:
        self._recorder.begin_step(Mode.TRAIN)

    def end_round(self, scores: Iterable[Score]) -> None:
        recorder = self._recorder
        self.passing.catch_up()
        if (step := recorder.step) is None:
            return
        self._rounds += 1
        try:
            if self._rounds == 1:
                self._model.inspect()
                self._compare_sets(step)
            for name, number in self._by_name(scores).items():
                step.scalar(recorder.catalog.entries[name], number)
            self._store(self._collectors_now(step), step)
        finally:
            recorder.end_step()
        if self._may_pass(step.plan):
            following = step.mode_step + 1
            self.passing.allow(recorder.selection.next_chosen(step.mode, following) - following)

    def finish(self, scores: Iterable[Score]) -> None:
        """Settle the last round. A callback that stops training hides it from those after it."""
        recorder = self._recorder
        self.passing.catch_up()
        if recorder.step is not None and self._model.rounds() <= self._rounds_held:
            recorder.discard_step()
        else:
            self.end_round(scores)
        if self._put_off[0] == self._rounds_held and (owed := self._put_off[1]):
            recorder.look_back(functools.partial(self._store, owed), in_any_case=True)
        else:
            recorder.look_back(lambda step: self._store(self._collectors_due(step.plan), step))

    def _compare_sets(self, step: OpenStep) -> None:
        (training, held), self.sheets = self.sheets or (None, {}), None
        if training and (known := {name: x for name, x in held.items() if x}):
            compare = self._recorder.guard("comparing the sets", self._probes.validation.sheets)
            compare(step, training, known, self._model.is_classifier, line=users_line())

    @property
    def _rounds_held(self) -> int:
        return self._model.first_round + self._rounds + self.passing.count

    def _may_pass(self, plan: Plan) -> bool:
        """If all scores are stored as `health`, and nothing acts on each round or times it."""
        settings = self._recorder.settings
        is_followed = settings.may_stop or settings.max_overhead is not None or self._profiler.on
        has_scores = plan.health and plan.asked is None and self._recorder.scope is Scope.ALL
        return has_scores and not is_followed and self._rounds >= _FIRST_PASSING

    def _collectors_now(self, step: OpenStep) -> list[Collector]:
        """A look that nobody chose leaves out what can wait, at the latest for the last look."""
        plan, due = step.plan, self._collectors_due(step.plan)
        is_unchosen = plan.collections <= _UNCHOSEN and not plan.is_extra_look
        if not (due and is_unchosen and self._recorder.selection.has_last_look):
            return due
        self._put_off = (self._rounds_held, [each for each in due if each.can_wait()])
        return [each for each in due if each not in self._put_off[1]]

    def _by_name(self, scores: Iterable[Score]) -> dict[str, float]:
        numbers = {}
        for eval_set, metric, score, deviation in scores:
            name = self._metrics.get((eval_set, metric))
            if name is None:
                name = self._declare_metric(eval_set, metric, deviation is not None)
            if deviation is not None:
                numbers[f"{name}-std"] = float(deviation)
            numbers[name] = float(score)
        return numbers

    def _declare_metric(self, eval_set: str, metric: str, has_deviation: bool) -> str:
        collections = ["metrics", "losses"] if "loss" in metric else ["metrics"]
        entry = self._recorder.declare(f"{eval_set}-{metric}", Kind.METRIC, collections=collections)
        # A count of errors moves in jumps, so the rules get it only for want of a loss.
        judged = min(self._model.falling_metrics, key=lambda name: "error" in name, default=None)
        curve = "training" if eval_set == self._model.training_set else "validation"
        self._metrics[eval_set, metric] = entry.name
        order = list(dict.fromkeys(each for each, _ in self._metrics)).index(eval_set)
        # An earlier fit may have declared the name for another part.
        self._recorder.catalog.amend(
            entry, model=eval_set, order=order, curve=curve if metric == judged else None
        )
        if has_deviation:
            place: dict[str, Any] = {"model": eval_set, "order": order, "source": entry.name}
            spread = f"{entry.name}-std"
            self._recorder.declare(spread, Kind.SIGNAL, collections=["metrics"], **place)
        return entry.name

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

    def _store(self, collectors: Iterable[Collector], step: OpenStep) -> None:
        for collector in collectors:
            try:
                values = collector.values()
                if Probes.due(step):
                    collector.feed(self._probes, step)
            except Exception as error:
                self._recorder.failed(f"reading {collector.collections[0]}", error)
                continue
            arrays, known = {}, self._recorder.catalog.entries
            for name, value in values.items():
                entry = known.get(name) or self._entry(collector, name)
                if type(value) is float:
                    step.scalar(entry, value)
                else:
                    arrays[entry] = value
            if arrays:
                step.capture(arrays.keys(), arrays.values())
