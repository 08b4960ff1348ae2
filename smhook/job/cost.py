"""What the hook costs: one estimate early on, a budget if asked for, and totals at the end."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from smhook._messages import human_bytes, log
from smhook.capture.catalog import HEALTH
from smhook.capture.commits import MOST_LATE_STEPS
from smhook.capture.listener import Listener
from smhook.capture.open_step import OpenStep
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.capture.selection import NO_STRETCH, Stretch
from smhook.model.mode import Mode
from smhook.values.info import Kind
from smhook.values.step import Step
from smhook.writer.dry_run import stored_bytes

_ESTIMATE_AFTER_STEPS, _ESTIMATE_AFTER_SECS, _FEWEST_STEPS = 20, 60.0, 3
_HEAVY_SHARE, _HEAVY_BYTES_PER_HOUR = 0.10, 20e9
_MOST_STRETCH = 2**16
#: A tensor's fixed cost, as the number of elements that take as long.
_ELEMENTS_PER_TENSOR = 10_000
_RECORD_BYTES = 80
#: The profiler stores its events in batches, of which the first steps see too few to tell.
_EVENT_BYTES_PER_PROFILED_STEP = 400


@dataclass(frozen=True)
class Estimate:
    """Averages for a step, once the schedules' first steps are over and before any stretching."""

    training_secs: float
    #: What every step costs, and what each scheduled collection adds to the average.
    fixed_secs: float
    fixed_bytes: float
    secs: dict[str, float]
    size: dict[str, float]

    @property
    def own_secs(self) -> float:
        return self.fixed_secs + sum(self.secs.values())

    @property
    def bytes_per_hour(self) -> float:
        steps_per_hour = 3600 / (self.training_secs + self.own_secs)
        return (self.fixed_bytes + sum(self.size.values())) * steps_per_hour

    def dearest(self, names: Iterable[str]) -> str | None:
        return max(names, key=lambda name: (self.secs[name], self.size[name]), default=None)

    def stretch_for(self, budget: float) -> Stretch:
        """The least powers of two that hold the budget, or come near one that cannot be held.

        `health` is served first, so that a dear selection cannot starve the rules.
        """
        allowed = budget * self.training_secs
        # A tenth is kept in hand, since these are medians of noisy times.
        room, least = 0.9 * allowed - self.fixed_secs, 0.1 * allowed
        health_secs = self.secs.get(HEALTH, 0.0)
        health = _power_of_two(health_secs / max(room, least))
        selected_secs = sum(self.secs.values()) - health_secs
        return Stretch(
            _power_of_two(selected_secs / max(room - health_secs / health, least)), health
        )


def estimate_text(
    seconds_per_step: float, share: float, bytes_per_hour: float, dearest: str | None
) -> str:
    return (
        f"recording takes about {seconds_per_step * 1000:.2f} ms a step ({share:.1%}) and "
        f"{human_bytes(bytes_per_hour)} an hour"
        + (f"; the dearest collection is {dearest!r}." if dearest else ".")
    )


def _power_of_two(needed: float) -> int:
    return int(min(2 ** math.ceil(math.log2(max(needed, 1.0))), _MOST_STRETCH))


class _UnscheduledBytes:
    """What no schedule governs: each step's numbers, and what the script saves by itself."""

    def __init__(self) -> None:
        #: By name: the first and the last step that had it, and its bytes after the first.
        self._seen: dict[str, tuple[int, int, int]] = {}

    def add(self, step: int, sizes: dict[str, int]) -> None:
        for name, size in sizes.items():
            first, _, total = self._seen.get(name, (step, step, -size))
            self._seen[name] = (first, step, total + size)

    def per_step(self, now: int) -> float:
        """A tensor that came once counts for nothing, and one that has stopped, for ever less."""
        seen = self._seen.values()
        return sum(total / max(last - first, now - last, 1) for first, last, total in seen)


class CostMeter(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.attempt_began()

    def attempt_began(self) -> None:
        self._began = self._mark = self._recorder.clocks()
        self._recorder.listeners.mute(self, False)
        self._recorder.commits.show_timed_steps(self, True)
        self._first_step = self._recorder.position.global_step
        #: Those that were measured.
        self._steps = 0
        self._estimated = False
        self._mode = Mode.GLOBAL
        self._due: deque[tuple[int, frozenset[str]]] = deque(maxlen=MOST_LATE_STEPS + 1)
        self._mode_counts: Counter[Mode] = Counter()
        self._training: deque[float] = deque(maxlen=50)
        self._quiet: deque[float] = deque(maxlen=25)
        #: The own time of steps that saved a collection, and its share of their work.
        self._secs: dict[str, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=5))
        #: From the last step that saved each collection.
        self._size: dict[str, float] = {}
        self._unscheduled = _UnscheduledBytes()
        self._work: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()

    def step_began(self, step: OpenStep) -> None:
        self._steps += 1
        last_mark, self._mark = self._mark, self._recorder.clocks()
        if self._steps == 1:
            self._began = self._mark
        else:
            self._add_sample(self._mark[0] - last_mark[0], self._mark[1] - last_mark[1])
        self._mode = step.mode
        self._due.append((step.global_step, step.plan.collections))
        self._count_skipped(step)

    def step_ended(self, step: Step) -> None:
        size: Counter[str] = Counter()
        unscheduled = {"": _RECORD_BYTES}  # the step's own record has no name
        collections = dict(self._due).get(step.global_step, frozenset())
        for name, count in stored_bytes(step).items():
            info = step.infos[name]
            if due := [each for each in info.collections if each in collections]:
                owner = min(due, key=lambda each: each == HEALTH)
                size[owner] += count
                self._work[owner] += math.prod(step.specs[name].shape) + _ELEMENTS_PER_TENSOR
            elif info.kind is not Kind.TIMING:
                unscheduled[name] = count
            elif name in step.scalars:
                unscheduled[name] = count
                unscheduled[""] = _RECORD_BYTES + _EVENT_BYTES_PER_PROFILED_STEP
        self._size |= size
        if not self._estimated:
            self._unscheduled.add(self._steps, unscheduled)

    def attempt_ending(self) -> None:
        recorder = self._recorder
        if recorder.scope is not Scope.ALL or not self._steps:
            return
        if not self._estimated and self._training:
            self._announce(self.estimate())
        now, own = recorder.clocks()
        recorder.store_note(
            "cost",
            steps=recorder.position.global_step - self._first_step,
            seconds=now - self._began[0],
            own_seconds=own - self._began[1],
            skipped=dict(self._skipped),
        )

    def estimate(self) -> Estimate:
        ((mode, _),) = self._mode_counts.most_common(1)
        fixed = median(self._quiet) if self._quiet else 0.0
        selection, secs, size = self._recorder.selection, {}, {}
        next_step = self._recorder.position.mode_steps[mode]
        for name, samples in self._secs.items():
            schedule = selection.schedule(name, mode)
            if name in selection.names() and next_step < (schedule.end_step or math.inf):
                extra = median(max(own - fixed, 0.0) * share for own, share in samples)
                secs[name] = extra / schedule.save_interval
                size[name] = self._size[name] / schedule.save_interval
        # The first step may hold tracing or compiling, which says nothing of the others.
        training = fmean(list(self._training)[self._steps <= 51 :] or self._training)
        return Estimate(
            max(training, 1e-9), fixed, self._unscheduled.per_step(self._steps), secs, size
        )

    def _add_sample(self, wall: float, own: float) -> None:
        self._mode_counts[self._mode] += 1
        self._training.append(max(wall - own, 0.0))
        work, self._work = self._work, Counter()
        if work:
            for name, amount in work.items():
                self._secs[name].append((own, amount / work.total()))
        else:
            self._quiet.append(own)
        if self._steps <= _FEWEST_STEPS:
            return
        budget = self._recorder.settings.max_overhead
        if budget is not None and work:
            self._hold(budget)
        is_time = self._mark[0] - self._began[0] >= _ESTIMATE_AFTER_SECS
        if not self._estimated and (is_time or self._steps > _ESTIMATE_AFTER_STEPS):
            self._announce(self.estimate())

    def _hold(self, budget: float) -> None:
        recorder = self._recorder
        if recorder.catalog.has_shards:
            recorder.notice(
                "max_overhead:sharded",
                "max_overhead is not applied to a sharded model: every rank must save the same "
                "steps, and their timings differ. Lengthen save_interval instead.",
            )
            return
        estimate = self.estimate()
        if estimate.fixed_secs > budget * estimate.training_secs:
            recorder.notice(
                "max_overhead:fixed",
                f"max_overhead={budget:g} cannot be held: what is done on every step takes "
                f"{estimate.fixed_secs / estimate.training_secs:.1%} of one.",
            )
        needed, current = estimate.stretch_for(budget), recorder.selection.stretch
        # Shrunk only with room to spare, so that the intervals do not flap.
        factors = zip(needed, current, estimate.stretch_for(0.7 * budget), strict=True)
        self._set_stretch(Stretch(*(now if x <= now <= ample else x for x, now, ample in factors)))

    def _set_stretch(self, stretch: Stretch) -> None:
        recorder = self._recorder
        if stretch != recorder.selection.stretch:
            recorder.selection.set_stretch(stretch)
            budget = recorder.settings.max_overhead
            recorder.store_note(
                "budget",
                stretch=stretch.selected,
                health_stretch=stretch.health,
                max_overhead=budget,
            )
            message = f"To hold max_overhead={budget}, some scheduled steps are not saved."
            recorder.notice("max_overhead:stretched", message)

    def _count_skipped(self, step: OpenStep) -> None:
        selection = self._recorder.selection
        if selection.stretch != NO_STRETCH:
            unstretched = selection.due(step.mode, step.mode_step, NO_STRETCH)
            self._skipped.update(x for x in unstretched if x not in step.plan.collections)

    def _announce(self, estimate: Estimate) -> None:
        self._estimated = True
        recorder, dearest = self._recorder, estimate.dearest(estimate.secs)
        recorder.listeners.mute(self, recorder.settings.max_overhead is None)
        recorder.commits.show_timed_steps(self, False)
        if recorder.scope is not Scope.ALL:
            return
        figures: dict[str, Any] = {
            "seconds_per_step": estimate.own_secs,
            "share": estimate.own_secs / estimate.training_secs,
            "bytes_per_hour": estimate.bytes_per_hour,
            "dearest": dearest,
        }
        recorder.store_note("estimate", **figures)
        text = f"smhook{' dry run' * recorder.settings.dry_run}: {estimate_text(**figures)}"
        advice = self._advice(estimate)
        if advice:
            log.warning("%s That is heavy: %s", text, advice)
        elif recorder.settings.dry_run:
            log.info("%s", text)
        else:
            log.debug("%s", text)

    def _advice(self, estimate: Estimate) -> str | None:
        """Only about what the user chose, even where `health` takes longer."""
        recorder = self._recorder
        scheduled = {x for x in estimate.secs if recorder.catalog.collections[x].save_config}
        unchosen = {HEALTH, recorder.selection.always} - scheduled
        name = estimate.dearest(x for x in estimate.secs if x not in unchosen)
        if name is None or recorder.settings.max_overhead is not None:
            return None
        is_slow = estimate.secs[name] > _HEAVY_SHARE * estimate.training_secs
        if not (is_slow or estimate.bytes_per_hour > _HEAVY_BYTES_PER_HOUR):
            return None
        owner = f"the {name!r} collection's" if name in scheduled else "the hook's"
        fewer = "select less than save_all, " if name == "all" else ""
        return (
            f"raise save_interval in {owner} save_config, {fewer}store statistics with "
            "reduction_config, or set max_overhead=0.02."
        )
