"""Walking two runs side by side, up to the first step at which they part."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from smhook.config import checks
from smhook.difference.compare import Mismatch, Side, Tolerance, compare
from smhook.difference.effects import effects
from smhook.difference.result import Comparison, Difference
from smhook.exceptions import ConfigError, SMHookError
from smhook.model.mode import Mode, as_mode
from smhook.reader import setup
from smhook.reader.trial import Trial, create_trial
from smhook.values.info import Kind, TensorInfo
from smhook.values.names import FINGERPRINT, LABEL_SIZE, LABELS, LAST_LOOK
from smhook.values.step import Step

Location = Trial | str | os.PathLike[str]

#: The order of things within a step. A step's weights are those that it began with.
_PHASES = (
    (Kind.WEIGHT, Kind.BIAS, Kind.BUFFER),
    (Kind.BATCH,),
    (Kind.LABEL,),
    (Kind.INPUT, Kind.OUTPUT),
    (Kind.PREDICTION,),
    (Kind.LOSS,),
    (Kind.GRADIENT,),
    (Kind.SIGNAL,),
    (Kind.UPDATE, Kind.OPTIMIZER),
)
_PHASE_OF = {kind: phase for phase, kinds in enumerate(_PHASES) for kind in kinds}
_OF_PARAMETERS = (Kind.WEIGHT, Kind.BIAS, Kind.GRADIENT, Kind.UPDATE)
#: What a seed decides. Labels that differ on the same batch were changed by something else.
_DRAWN = (Kind.WEIGHT, Kind.BIAS, Kind.BATCH)
#: What these probes stand for.
_KIND_OF = {FINGERPRINT: Kind.BATCH, LABELS: Kind.LABEL, LABEL_SIZE: Kind.LABEL}
#: What data-parallel workers have in common. The rest follows each worker's own batch.
_REPLICATED = {Kind.WEIGHT, Kind.BIAS, Kind.GRADIENT, Kind.UPDATE, Kind.OPTIMIZER, Kind.CUSTOM}


class NothingToCompare(SMHookError):
    """The two sides saved no tensor in common at any step."""


def diff(
    a: Location,
    b: Location | None = None,
    *,
    worker_a: str | None = None,
    worker_b: str | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
    mode: Mode | str = Mode.GLOBAL,
    regex: str | Sequence[str] | None = None,
    kinds: Iterable[Kind | str] | None = None,
    progress: Callable[[Iterator[Step], int], Iterable[Step]] | None = None,
) -> Comparison:
    """Where two runs first differ, what differs most over all steps, and how their set-ups do.

    Without `b`, two workers of `a` are compared: the first two, unless they are named.
    `mode`, `regex` and `kinds` narrow what is compared. `progress` may wrap the steps of `a`,
    and is given their count. docs/diff.md has the details.
    """
    for argument, value in (("rtol", rtol), ("atol", atol)):
        if not 0 <= value < math.inf:
            raise ConfigError(f"{argument} must be a number from 0 up, not {value!r}.")
    mode, first = as_mode(mode), _open(a)
    second = first if b is None else _open(b)
    if b is None:
        worker_a, worker_b = _two_workers(first, worker_a, worker_b)
    are_replicas = first.path == second.path and worker_a != worker_b
    infos = [_select(trial, regex, kinds, are_replicas) for trial in (first, second)]
    names = sorted(
        (name for name in infos[0] if name in infos[1]), key=lambda x: _place(infos[0][x])
    )
    by_smdebug = [{note.attempt for note in trial.notes("smdebug")} for trial in (first, second)]
    tolerance = Tolerance(rtol, atol)
    partner = _Partner(second, worker_b, first)
    steps: Iterable[Step] = first.iter_steps(mode, worker_a)
    if progress is not None:
        steps = progress(iter(steps), len(first.steps(mode)))
    differences: list[Difference] = []
    compared: set[str] = set()
    steps_compared = 0
    for step in steps:
        if (other := partner.of(step)) is None:
            continue
        sides = (
            Side(step, step.attempt in by_smdebug[0]),
            Side(other, other.attempt in by_smdebug[1]),
        )
        shared = (name for name in names if name in step.specs and name in other.specs)
        if (LAST_LOOK in step.scalars) != (LAST_LOOK in other.scalars):  # one is after the update
            shared = (x for x in shared if infos[0][x].kind not in (Kind.WEIGHT, Kind.BIAS))
        results = {name: x for name in shared if (x := compare(name, *sides, tolerance))}
        compared.update(results)
        steps_compared += bool(results)
        differences = [
            _difference(step, infos[0][name], result)
            for name, result in results.items()
            if isinstance(result, Mismatch)
        ]
        if differences:
            break
    if not compared:
        lacking = "saved values of the same tensor at no step" if names else "share no tensor"
        raise NothingToCompare(f"Nothing to compare: {first.path} and {second.path} {lacking}.")
    saved = [partner.keys(trial, mode) for trial in (first, second)]
    only = sorted(infos[0].keys() - infos[1].keys()), sorted(infos[1].keys() - infos[0].keys())
    result = Comparison(
        *(differences, steps_compared, len(compared), *only),
        *(len(saved[0] - saved[1]), len(saved[1] - saved[0])),
        setup.changes([first.setup(), second.setup()]),
    )
    if result.first is None:
        return result
    has_modes = mode is Mode.GLOBAL and first.modes() and second.modes()
    sources = (first._timeline, worker_a), (second._timeline, worker_b)
    found = effects(*sources, [infos[0][x] for x in names], first.modes() if has_modes else [mode])
    start_apart = result.first.step == 0 and not are_replicas and result.first.kind in _DRAWN
    unshared = [each[name].kind for each, some in zip(infos, only, strict=True) for name in some]
    reshaped = [each.kind for each in differences if each.what == "shape"]
    has_other_parts = any(kind in _OF_PARAMETERS for kind in (*unshared, *reshaped))
    has_other_settings = any(change.section == setup.SETTINGS for change in result.changes)
    is_small = bool(found) and found[0].size <= 1 and not (has_other_parts or has_other_settings)
    return replace(
        result, effects=found, start_apart=start_apart, like_seeds=start_apart and is_small
    )


class _Partner:
    """Finds the second run's step for each of the first's, which come in order.

    Steps pair up within their mode, so that runs which evaluate at different times still match.
    If either run has no modes, they pair up by their global number.
    """

    def __init__(self, trial: Trial, worker: str | None, other: Trial) -> None:
        self._by_mode = bool(trial.modes() and other.modes())
        modes = Mode if self._by_mode else [Mode.GLOBAL]
        self._steps = {mode: trial.iter_steps(mode, worker) for mode in modes}
        self._ahead: dict[Mode, Step | None] = {}

    def of(self, step: Step) -> Step | None:
        mode, number = key = self._key(step)
        found = self._ahead.get(mode) or next(self._steps[mode], None)
        while found and (self._key(found)[0] is not mode or self._key(found)[1] < number):
            found = next(self._steps[mode], None)
        self._ahead[mode] = found
        return found if found and self._key(found) == key else None

    def keys(self, trial: Trial, mode: Mode) -> set[tuple[Mode, int]]:
        modes = trial.modes() if self._by_mode and mode is Mode.GLOBAL else [mode]
        return {(each, number) for each in modes for number in trial.steps(each)}

    def _key(self, step: Step) -> tuple[Mode, int]:
        return (step.mode, step.mode_step) if self._by_mode else (Mode.GLOBAL, step.global_step)


def _open(location: Location) -> Trial:
    return (location if isinstance(location, Trial) else create_trial(location)).with_health()


def _two_workers(trial: Trial, a: str | None, b: str | None) -> tuple[str, str]:
    others = (worker for worker in trial.workers() if worker not in (a, b))
    a, b = a or next(others, None), b or next(others, None)
    if a is None or b is None or a == b:
        raise ConfigError(
            f"Give a second run, or two workers. {trial.path} has "
            f"{', '.join(trial.workers()) or 'no steps'}; save_all_workers=True stores all."
        )
    return a, b


def _select(
    trial: Trial,
    regex: str | Sequence[str] | None,
    kinds: Iterable[Kind | str] | None,
    are_replicas: bool,
) -> dict[str, TensorInfo]:
    valid = [kind.value for kind in Kind]
    wanted = [checks.choice("kinds", kind, valid) for kind in checks.strings("kinds", kinds)]
    patterns = checks.patterns("regex", regex)
    infos = [x for x in trial.infos(*wanted) if wanted or x.kind is not Kind.TIMING]
    infos = [x for x in infos if not patterns or any(re.search(each, x.name) for each in patterns)]
    if are_replicas:
        infos = [info for info in infos if info.shard is None]
        if not wanted and not patterns:
            # smdebug took each rank's gradients before the all-reduce.
            shared = _REPLICATED - {Kind.GRADIENT} if trial.notes("smdebug") else _REPLICATED
            infos = [info for info in infos if info.kind in shared] or infos
    return {info.name: info for info in infos}


def _place(info: TensorInfo) -> tuple[int, bool, int, bool]:
    order = info.order or 0
    phase = _PHASE_OF.get(_KIND_OF.get(info.name, info.kind), len(_PHASES))
    backwards = info.kind is Kind.GRADIENT
    return phase, info.order is None, -order if backwards else order, info.kind is Kind.OUTPUT


def _difference(step: Step, info: TensorInfo, mismatch: Mismatch) -> Difference:
    where = step.mode.name, step.mode_step, step.global_step
    return Difference(
        *where, info.name, _KIND_OF.get(info.name, info.kind).value, info.layer, *mismatch
    )
