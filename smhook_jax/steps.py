"""Following the calls of marked programs, and telling the recorder where steps begin and end."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from smhook.adapter import Function, Kind, Mode, OpenStep, Recorder, Scope, names
from smhook.exceptions import StopTraining
from smhook_jax import _private
from smhook_jax.arrival import Arrivals, Tally
from smhook_jax.backend import JaxBackend, Result
from smhook_jax.dispatch import UNCHECKED, Dispatch
from smhook_jax.marks import IS_UPDATE, Label, Role
from smhook_jax.optimizers import Optimizers
from smhook_jax.passes import is_in_pass
from smhook_jax.programs import Program
from smhook_jax.reading import marks_in
from smhook_jax.stages import (
    HAS_RUN,
    RECORDED_LOSS,
    At,
    Entries,
    Layout,
    Loop,
    Runs,
    Stage,
    in_order,
)
from smhook_jax.trainee import JaxTrainee

_PATIENCE_MS = 60_000
_MOST_PROGRAMS = 1024
_MEETINGS = itertools.count()
_LOSS = Label(Kind.LOSS, names.LOSS)


class Steps:
    """`give` stores a value of the user's, as if it had been given outside `jit`.

    `begins_anew` may hand the run over to the next training, which has Steps of its own.
    """

    def __init__(
        self,
        recorder: Recorder,
        optimizers: Optimizers,
        give: Callable[[Label, Any], None],
        begins_anew: Callable[[], bool],
    ) -> None:
        self._recorder, self._optimizers, self._give = recorder, optimizers, give
        self._entries, self._arrivals = Entries(recorder), Arrivals(recorder)
        self.trainee, self.dispatch = JaxTrainee(), Dispatch()
        self._programs: dict[object, Program] = {}
        self._unmarked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tally: Tally | None = None
        self._mode, self._is_done = Mode.TRAIN, False
        #: The optimizers that the open step has applied; or may have, with the number that tells.
        self._applied: dict[int, Result | None] = {}
        self._has_met: bool | None = None
        self._begins_anew = recorder.guard("placing a model", begins_anew)
        self._before = recorder.guard("beginning a step", self._begin)
        self._after = recorder.guard("recording a step", self._record)

    def around_call(self, run: Function, /, *args: Any, **options: Any) -> Any:
        """Takes the place of the function with which JAX runs a compiled program."""
        if parcel := options.pop(UNCHECKED, None):
            args = parcel.pop()
        key, optimizers = tuple(options.values()), self._optimizers
        program = self._programs.get(key) or self._find_program(key, options, args)
        if program is None:
            return run(*args, **options)
        self.trainee.before_call(program.outline, args)
        if optimizers.has_fresh_state and program.updates and not program.mesh:
            optimizers.has_fresh_state = False
            if self._begins_anew():
                return getattr(_private.pjit, _private.RUN_COMPILED)(*args, **options)
        due = self._before(program) or [frozenset()] * max(program.updates, 1)
        try:
            twin, flags = program.prepare(due, args)
            outputs, parts = twin(flags, *args)
        except Exception as error:
            if any(isinstance(arg, jax.Array) and arg.is_deleted() for arg in args):
                raise
            result = run(*args, **options)  # if this fails too, the fault was not the twin's
            del self._programs[key]
            self._unmarked.add(options["jaxpr"])
            self._recorder.failed("running a step's twin", error)
            return result
        self._after(program, outputs, parts, due)
        return outputs, None, None, []  # with no executable, JAX comes here on each call

    def forget(self) -> None:
        self._programs.clear()
        self.trainee.forget()

    def _find_program(
        self, key: object, options: dict[str, Any], args: Sequence[Any]
    ) -> Program | None:
        jaxpr, recorder = options["jaxpr"], self._recorder
        if jaxpr in self._unmarked or not recorder.active:
            return None
        marks = [mark for mark, _ in marks_in(jaxpr)]
        owners = {mark.owner for mark in marks} - {None}
        is_a_pass = is_in_pass() or any(mark.role is Role.LOSS for mark in marks)
        program = None
        if self._optimizers in owners or (marks and is_a_pass and not owners):
            make = recorder.guard("tracing a step's twin", Program)
            program = make(recorder, self._entries, options, args)
        if not (program and program.outline) or (program.mesh and not self._all_have_hooks()):
            self._unmarked.add(jaxpr)
            return None
        if len(self._programs) >= _MOST_PROGRAMS:  # a script may trace anew on every step
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        self.dispatch.jaxprs.add(jaxpr)
        return program

    def _all_have_hooks(self) -> bool:
        """A twin has collectives of its own. The barrier is passed by all processes, or by none."""
        if self._has_met is None:
            try:
                _private.group.client.wait_at_barrier(f"smhook {next(_MEETINGS)}", _PATIENCE_MS)
                self._has_met = True
            except Exception:
                self._has_met = False
                message = "No step is recorded: every process needs a hook, and `hook.wrap`."
                self._recorder.notice("failed:meeting", message)
        return self._has_met

    def _begin(self, program: Program) -> list[frozenset[str]]:
        """The collections that are due at each of the call's updates."""
        recorder, first = self._recorder, program.outline[0]
        if not self._is_a_step(program):
            return []
        flags = self._repeated_by(first)
        is_sure = not flags or None in flags or recorder.settings.may_stop
        if is_sure:
            self._step_for(first, self._mode_of(program), may_stop=True)
        step, count = recorder.step, max(program.updates, 1)
        plans = [step.plan] if step else []
        plans += [recorder.peek(Mode.TRAIN, n) for n in range(count - is_sure)]
        due = [plan.collections if recorder.scope is Scope.ALL else frozenset() for plan in plans]
        is_one_to_one = len(due) == count and program.has_a_step_for_each_update
        return due if is_one_to_one and not recorder.manual else [frozenset().union(*due)] * count

    def _is_a_step(self, program: Program) -> bool:
        return program.trains or is_in_pass() or RECORDED_LOSS in program.outline[0].places

    def _mode_of(self, program: Program) -> Mode:
        return Mode.TRAIN if program.trains or is_in_pass() else Mode.EVAL

    def _repeated_by(self, layout: Layout) -> list[Result | None]:
        return [flag for number, flag in self._applied.items() if layout.serves in (None, number)]

    def _is_repeat(self, layout: Layout) -> bool:
        """This may wait for the last call. So ask only when the device has its next work."""
        flags = self._repeated_by(layout)
        return None in flags or any(flag and flag.read() for flag in flags)

    def _step_for(self, layout: Layout, mode: Mode, may_stop: bool = False) -> OpenStep:
        """The open step, unless this stage begins the next."""
        recorder, step = self._recorder, self._recorder.step
        if layout.is_late and step is not None:
            return step
        is_over = self._is_repeat(layout) or self._mode is not mode or self._is_done
        if step is None or (is_over and not recorder.manual):
            recorder.end_step()
            if may_stop and recorder.stop_reason is not None and mode is Mode.TRAIN:
                raise StopTraining(recorder.stop_reason)  # before the call takes donated arrays
            step = recorder.begin_step(mode)
        if self._tally is None or self._tally.step is not step:
            self._tally, self._mode, self._is_done = Tally(step), mode, False
            self._applied.clear()
        return step

    def _record(
        self, program: Program, outputs: Sequence[Any], parts: Any, due: list[frozenset[str]]
    ) -> None:
        recorder, mode, done = self._recorder, self._mode_of(program), 0
        self.trainee.after_call(outputs)
        if program.mesh:
            parts = jax.tree.map(lambda array: array.addressable_data(0), parts)
        is_a_step = self._is_a_step(program)
        for index, (stage, at) in enumerate(in_order(parts, self._count)):
            layout, own = stage.layout, due[min(done, len(due) - 1)]
            done += layout.optimizer is not None
            has_run = True
            # Where nothing depends on it yet, the host does not wait to learn the branch.
            if layout.runs is not Runs.ALWAYS and (
                stage.whole
                or stage.given
                or RECORDED_LOSS in layout.places
                or (index and layout.runs is Runs.SOMETIMES and self._is_repeat(layout))
            ):
                has_run = bool(_number(stage, at, HAS_RUN).read())
            if not has_run and layout.runs is Runs.SOMETIMES:
                continue
            step = self._step_for(layout, mode) if is_a_step else None
            if step and step.plan.kinds and recorder.scope is Scope.ALL and not layout.is_late:
                self._store(step, stage, at, own if has_run else frozenset())
            for label, array in zip(layout.given, stage.given, strict=True) if has_run else ():
                self._give(label, Result(array, at))
            if has_run and RECORDED_LOSS in layout.places:
                self._give(_LOSS, _number(stage, at, RECORDED_LOSS))
            if layout.optimizer is not None:
                self._finish(layout.optimizer, stage, at)
        is_blind = self._optimizers.has_missed and program.trains and not program.updates
        if is_blind or (mode is Mode.EVAL and is_a_step):
            self._is_done = True
            recorder.finish_step()

    def _count(self, loop: Loop, at: At) -> int:
        trips = loop.length if loop.trips is None else int(Result(loop.trips, at).read())
        if trips > loop.length:
            self._recorder.notice(
                "missed:iterations",
                f"Of the {trips} iterations of a lax.while_loop, only the first {loop.length - 1} "
                "and the last are recorded. A lax.scan has no such limit.",
            )
        return min(trips, loop.length)

    def _finish(self, optimizer: int, stage: Stage, at: At) -> None:
        layout, backend = stage.layout, self._recorder.backend
        flag = IS_UPDATE if IS_UPDATE in layout.places else HAS_RUN
        is_sure = flag == HAS_RUN and layout.runs is not Runs.SOMETIMES
        self._applied[optimizer] = None if is_sure else _number(stage, at, flag)
        if isinstance(backend, JaxBackend):
            backend.latest = stage.numbers
        self._recorder.finish_step()

    def _store(self, step: OpenStep, stage: Stage, at: At, due: frozenset[str]) -> None:
        layout = stage.layout
        # A rule may have asked for a look since the call began. It did not take one.
        has_looked = step.plan.collections <= due
        if has_looked and layout.whole:
            step.capture(layout.whole, [Result(array, at) for array in stage.whole])
        tally = self._tally or Tally(step)
        store = functools.partial(self._arrivals.store, tally, layout, has_looked)
        step.on_host([Result(array, at) for array in (stage.numbers, *stage.samples)], store)


def _number(stage: Stage, at: At, name: str) -> Result:
    return Result(stage.numbers, (*at, stage.layout.places[name]))
