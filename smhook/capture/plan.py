"""What one step should save."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from smhook.capture.catalog import HEALTH, Catalog, Entry
from smhook.config.reductions import ReductionConfig
from smhook.model.mode import Mode
from smhook.values import statistics
from smhook.values.info import NUMBER_KINDS, Kind

_EVERY_STEP = frozenset({Kind.LOSS, Kind.METRIC, Kind.SIGNAL})
_OF_PARAMETERS = frozenset({Kind.WEIGHT, Kind.BIAS, Kind.GRADIENT, Kind.UPDATE})
_MAY_BE_SHARDED = _OF_PARAMETERS | {Kind.OPTIMIZER, Kind.BUFFER, Kind.SIGNAL}


class Scope(Enum):
    """Which of the selected tensors this process stores."""

    ALL = "all"
    SHARDS = "shards"  # not the chief: only what the chief cannot see
    NOTHING = "nothing"


class Request(NamedTuple):
    whole: bool
    #: None for no statistics; empty for the shape alone.
    columns: tuple[str, ...] | None = None


WHOLE = Request(True)


class Plan:
    """The answer for every step on which the same collections are due, worked out once."""

    def __init__(
        self,
        catalog: Catalog,
        due: Mapping[str, ReductionConfig | None],
        mode: Mode,
        scope: Scope,
        health: bool,
        health_is_added: bool,
        is_extra_look: bool = False,
    ) -> None:
        #: Whether `health` is selected, and whether its statistics are due, on any worker.
        self.health = health
        self.health_due = HEALTH in due
        #: Whether they are due only because this process asked, so that other ranks may not look.
        self.is_extra_look = is_extra_look
        self.collections = frozenset(due)
        #: If `health` runs beside a selection: as `Step.asked`, for the entries requested so far.
        self.asked: dict[str, tuple[str, ...] | None] | None = {} if health_is_added else None
        self._due = due
        self._scope = scope
        self._requests: dict[Entry, Request | None] = {}
        # Parameters stand still outside training, so `health` does not measure them there.
        # Nor does a rank that looks alone, if it holds only shards of them.
        is_moot = mode in (Mode.EVAL, Mode.PREDICT) or (is_extra_look and catalog.has_shards)
        self._health_skips = _OF_PARAMETERS if is_moot else frozenset()
        kinds = set(_EVERY_STEP & catalog.kinds_of[HEALTH]) if health else set()
        for name in due:
            possible = catalog.possible_kinds(name)
            kinds |= possible - self._health_skips if name == HEALTH else possible
        if scope is not Scope.ALL:
            kinds &= _MAY_BE_SHARDED if scope is Scope.SHARDS else set()
        #: The kinds worth looking at on this step. Test this before doing any work.
        self.kinds = frozenset(kinds)

    def request(self, entry: Entry) -> Request | None:
        """In which forms to save this tensor, or None."""
        try:
            return self._requests[entry]
        except KeyError:
            request = self._requests[entry] = self._work_out(entry, self.health)
            if self.asked is not None and (alone := self._work_out(entry, health=False)):
                self.asked[entry.name] = alone.columns
            return request

    def is_selected(self, entry: Entry) -> bool:
        """Whether the user asked for this tensor on this step, other than through `health`."""
        due = self.collections.intersection(entry.info.collections)
        return bool(due - {HEALTH}) and self.request(entry) is not None

    def wanted(self, entries: Sequence[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.request(entry)]

    def _work_out(self, entry: Entry, health: bool) -> Request | None:
        info = entry.info
        if self._scope is Scope.NOTHING:
            return None
        if info.kind is Kind.TIMING:
            return WHOLE
        if self._scope is Scope.SHARDS and info.shard is None:
            return None
        if info.kind is Kind.SCALAR or (info.kind is Kind.CUSTOM and not entry.named_collections):
            return WHOLE
        if health and info.kind in _EVERY_STEP and HEALTH in info.collections:
            return WHOLE
        due = [name for name in info.collections if name in self._due]
        if HEALTH in due and (not health or info.kind in self._health_skips):
            due.remove(HEALTH)
        if not due:
            return None
        if info.kind in NUMBER_KINDS:
            return WHOLE
        configs = [config for name in due if (config := self._due[name]) is not None]
        whole = any(config.keeps_tensor for config in configs)
        columns = [*statistics.HEALTH * (HEALTH in due), *(c for x in configs for c in x.columns)]
        if not columns:
            return WHOLE if whole else Request(False, ())
        columns += ["nans", "infs"]
        if info.shard is not None:  # only measured statistics can be merged across shards
            columns += statistics.to_measure([*columns, "mean", "abs_mean"])
        return Request(whole, tuple(dict.fromkeys(columns)))
