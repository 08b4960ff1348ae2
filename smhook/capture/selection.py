"""Which collections are saved, and on which steps."""

import copy
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from smhook._messages import nearest
from smhook.capture.catalog import HEALTH, Catalog
from smhook.capture.looks import WATCHFUL, Allowance, AskedLooks, default_schedule
from smhook.capture.plan import Plan, Scope
from smhook.config.collection import Collection
from smhook.config.reductions import ReductionConfig
from smhook.config.schedule import SaveConfig, Schedule
from smhook.config.settings import Settings
from smhook.exceptions import InvalidCollectionConfiguration
from smhook.model.mode import Mode
from smhook.values import statistics
from smhook.values.position import Position


class Stretch(NamedTuple):
    """What intervals are multiplied by, to hold `max_overhead`."""

    selected: int
    health: int

    def of(self, collection: str) -> int:
        return self.health if collection == HEALTH else self.selected


NO_STRETCH = Stretch(1, 1)


class Selection:
    def __init__(
        self, catalog: Catalog, settings: Settings, always: str, default_interval: int
    ) -> None:
        self.stretch = NO_STRETCH
        #: Changes whenever `describe` may give a new answer.
        self.version = 0
        #: `Collection.edits` when the schedules were worked out.
        self._built_at: int | None = None
        self.catalog = catalog
        #: The collection that is saved whatever else is selected.
        self.always = always
        self._default = SaveConfig(save_interval=default_interval)
        self._scope = Scope.ALL
        self.looks = AskedLooks()
        self.first_steps: Mapping[Mode, int] = {}
        self._is_sharded = False
        self.added: list[str] = []
        #: The collections as the settings alone give them.
        self._stated: dict[str, Collection] = {}
        self._schedules: dict[Mode, list[tuple[str, Schedule]]] = {}
        self._plans: dict[tuple[object, ...], Plan] = {}
        #: For each mode, the latest plan, after its first step and the step that it ends before.
        self._spans: dict[Mode, tuple[int, float, Plan]] = {}
        self.configure(settings)
        self.validate(only_typos=True)

    def configure(self, settings: Settings) -> None:
        """Take new settings, from the next step on."""
        self._settings = settings
        stated = {each.name: copy.copy(each) for each in settings.collections}
        stated.setdefault("default", Collection("default")).include(settings.include_regex)
        for name in dict.fromkeys([*self._stated, *stated, *settings.include_collections]):
            blank = Collection(name)
            before, after = self._stated.get(name, blank), stated.get(name, blank)
            self.catalog.collection(name).restate(before, after)
        self._stated = stated
        self.forget_plans()

    def add(self, collection: Collection) -> None:
        self.catalog.collections[collection.name] = collection
        self.select(collection.name)

    def select(self, name: str) -> None:
        """Save a collection in addition to what the settings ask for."""
        if name not in self.added:
            self.catalog.collection(name)
            self.added.append(name)
            self.forget_plans()

    def forget_plans(self) -> None:
        self._built_at = None

    @property
    def is_unedited(self) -> bool:
        """Since the last plan was made."""
        return self._built_at == Collection.edits

    def start(self, scope: Scope, at: Position) -> None:
        self._scope, self.first_steps, self.looks = scope, at.mode_steps, AskedLooks()
        self.forget_plans()

    def names(self) -> list[str]:
        """The collections that are saved."""
        asked = [name for name in self.asked() if name != HEALTH]
        return [*asked, HEALTH] if self._settings.health else asked

    def asked(self) -> list[str]:
        """Those that the user chose. With no selection, that counts as choosing `health`."""
        settings, catalog = self._settings, self.catalog
        names = [*settings.include_collections, *["all"] * settings.save_all]
        if not names and not settings.include_regex:
            names.append(HEALTH)
        if not settings.include_collections:
            names += [name for name, each in catalog.collections.items() if each.has_members]
        if catalog.collections["default"].has_members:
            names.append("default")
        return list(dict.fromkeys([*names, *self.added, self.always]))

    def due(self, mode: Mode, mode_step: int, stretch: Stretch) -> list[str]:
        if self._built_at != Collection.edits or self._is_sharded != self.catalog.has_shards:
            self._rebuild()
        return [
            name
            for name, when in self._schedules[mode]
            if when.next_due(mode_step, stretch.of(name)) == mode_step
        ]

    def plan(self, mode: Mode, mode_step: int) -> Plan:
        if self._built_at == Collection.edits and (span := self._spans.get(mode)):
            first, end, plan = span
            if first <= mode_step < end:
                return plan
        due = self.due(mode, mode_step, self.stretch)
        asked_at = self.looks.next_from(mode, mode_step)
        is_extra = asked_at == mode_step and HEALTH not in due and self._may_ask()
        key = (mode, is_extra, *due)
        if key not in self._plans:
            reductions = {name: self._reductions(name) for name in [*due, *[HEALTH] * is_extra]}
            health = self._settings.health
            is_added = health and HEALTH not in self.asked()
            self._plans[key] = Plan(
                self.catalog, reductions, mode, self._scope, health, is_added, is_extra
            )
        schedules = self._schedules[mode]
        end = min(when.next_change(mode_step, self.stretch.of(name)) for name, when in schedules)
        self._spans[mode] = (mode_step, min(end, max(asked_at, mode_step + 1)), self._plans[key])
        return self._plans[key]

    def plan_for(self, due: Sequence[str], mode: Mode) -> tuple[Plan, tuple[str, ...]]:
        """The chief's plan for a step on which these are due, and all that it may have measured.

        It is for a compiled step, which must be built before any step asks for it.
        """
        configs = {name: self._reductions(name) for name in due}
        columns = [x for config in configs.values() if config for x in config.columns]
        columns += statistics.HEALTH * (HEALTH in due)
        plan = Plan(self.catalog, configs, mode, Scope.ALL, self._settings.health, False)
        return plan, statistics.to_measure([*columns, "nans", "infs"] if columns else ())

    def next_chosen(self, mode: Mode, step: int) -> float:
        """The first step from this one on with a look, or with more due than is always saved."""
        if not self.is_unedited or self.catalog.collections[self.always].has_members:
            return step
        others = (each for each in self._schedules[mode] if each[0] != self.always)
        due = (when.next_due(step, self.stretch.of(name)) for name, when in others)
        return min([self.looks.next_from(mode, step), *due])

    def look_at(self, mode: Mode, step: int, now: int) -> None:
        """Something has happened, or will. `now` is the mode's next step."""
        self._ask(mode, range(step, step + 1), now, self.looks.for_events)

    def look_by(self, mode: Mode, latest: int, now: int) -> None:
        """A rule wants to make sure. Any look up to that step will do."""
        self._ask(mode, range(now, max(latest, now) + 1), now, self.looks.for_rules[mode])

    @property
    def has_last_look(self) -> bool:
        return self._may_ask() and self._scope is Scope.ALL and not self.catalog.has_shards

    def last_look(self) -> Plan | None:
        """A plan of `health` alone, to add to a step that turns out to be the last."""
        if not self.has_last_look:
            return None
        due, is_added = {HEALTH: self._reductions(HEALTH)}, HEALTH not in self.asked()
        return Plan(self.catalog, due, Mode.TRAIN, Scope.ALL, True, is_added, is_extra_look=True)

    def _ask(self, mode: Mode, steps: range, now: int, allowance: Allowance) -> None:
        scheduled = self.schedule(HEALTH, mode).next_due(steps[0], 1)
        is_met = min(scheduled, self.looks.next_from(mode, steps[0])) <= steps[-1]
        if not is_met and self._may_ask() and allowance.take(now):
            self.looks.add(mode, steps[-1], now)
            self._spans.pop(mode, None)

    def _may_ask(self) -> bool:
        """A schedule or a budget that the user has set is kept."""
        is_default = self.catalog.collections[HEALTH].save_config is None
        return self._settings.health and is_default and self.stretch.health == 1

    def set_stretch(self, stretch: Stretch) -> None:
        self.stretch = stretch
        self._spans.clear()

    def schedule(self, name: str, mode: Mode) -> Schedule:
        own = self.catalog.collections[name].save_config
        if name == HEALTH:
            own = own or default_schedule(self.first_steps.get(mode, 0), self._is_sharded)
            return Schedule.resolve(mode, own, _WATCHFUL_SCHEDULE)
        return Schedule.resolve(mode, own, self._settings.save_config, self._default)

    def describe(self) -> dict[str, Any]:
        """Every collection as JSON data, for the run."""
        selected = self.names()
        described = {}
        for name, collection in self.catalog.collections.items():
            reductions = self._reductions(name)
            schedules = {mode.name: msgspec.to_builtins(self.schedule(name, mode)) for mode in Mode}
            for schedule in schedules.values():
                schedule["save_steps"] = list(schedule["save_steps"])
            described[name] = {
                "selected": name in selected,
                "include_regex": list(collection.include_regex),
                "save_histogram": collection.save_histogram,
                "reduction_config": reductions and dict(vars(reductions)),
                "save_config": schedules,
            }
        return described

    def _reductions(self, name: str) -> ReductionConfig | None:
        own = self.catalog.collections[name].reduction_config
        return own if name == HEALTH else own or self._settings.reduction_config or _WHOLE

    def _rebuild(self) -> None:
        self._built_at, self._is_sharded = Collection.edits, self.catalog.has_shards
        self.version += 1
        self._plans.clear()
        self._spans.clear()
        names = self.names()
        self._schedules = {
            mode: [(name, self.schedule(name, mode)) for name in names] for mode in Mode
        }
        for entry in list(self.catalog.entries.values()):
            self.catalog.amend(entry)

    def validate(self, only_typos: bool = False) -> None:
        """Refuse unknown, empty collections. Until the first step, one may yet get patterns."""
        built_in = self.catalog.kinds_of
        for name in self._settings.include_collections:
            is_known = name in built_in or name in self.added
            if is_known or self.catalog.collections[name].has_members:
                continue
            close = difflib.get_close_matches(name.lower(), built_in, n=1, cutoff=0.8)
            if only_typos and not (close and close[0] not in name):
                continue
            raise InvalidCollectionConfiguration(
                f"include_collections: {name!r} is not a built-in collection and has no patterns. "
                f"{nearest(name, built_in)} For your own, call "
                f"hook.get_collection({name!r}).include(regex) before training."
            )


_WATCHFUL_SCHEDULE = SaveConfig(save_interval=WATCHFUL)
_WHOLE = ReductionConfig(save_raw_tensor=True)
