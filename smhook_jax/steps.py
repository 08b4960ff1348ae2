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
from smhook_jax.marks import IS_UPDATE, Label, Role
from smhook_jax.optimizers import Optimizers
from smhook_jax.passes import is_in_pass
from smhook_jax.programs import Program
from smhook_jax.reading import marks_in
from smhook_jax.stages import RECORDED_LOSS, Entries, Layout, Stage, in_order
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
        self.trainee = JaxTrainee()
        self._programs: dict[object, Program] = {}
        self._unmarked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tally: Tally | None = None
        self._mode, self._is_done = Mode.TRAIN, False
        #: The optimizers that the open step has applied; and one that `MultiSteps` may have.
        self._applied: set[int] = set()
        self._unsure: tuple[int, Result] | None = None
        self._has_met: bool | None = None
        self._begins_anew = recorder.guard("placing a model", begins_anew)
        self._before = recorder.guard("beginning a step", self._begin)
        self._after = recorder.guard("recording a step", self._record)

    def around_call(self, run: Function, /, *args: Any, **options: Any) -> Any:
        """Takes the place of the function with which JAX runs a compiled program."""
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
        marks = [mark for mark, _ in marks_in(jaxpr.jaxpr)]
        owners = {mark.owner for mark in marks} - {None}
        is_a_pass = is_in_pass() or any(mark.role is Role.LOSS for mark in marks)
        program = None
        if self._optimizers in owners or (marks and is_a_pass and not owners):
            make = recorder.guard("tracing a step's twin", Program)
            program = make(recorder, self._entries, options, args)
        if program is None or (program.mesh and not self._all_have_hooks()):
            self._unmarked.add(jaxpr)
            return None
        if len(self._programs) >= _MOST_PROGRAMS:  # a script may trace anew on every step
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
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
        if self._unsure is None or recorder.settings.may_stop:
            self._step_for(first, self._mode_of(program), may_stop=True)
        step, count = recorder.step, max(program.updates, 1)
        plans = [step.plan] if step else []
        plans += [recorder.peek(Mode.TRAIN, n) for n in range(count - (self._unsure is None))]
        due = [plan.collections if recorder.scope is Scope.ALL else frozenset() for plan in plans]
        is_one_to_one = len(due) == count and program.has_a_step_for_each_update
        return due if is_one_to_one and not recorder.manual else [frozenset().union(*due)] * count

    def _is_a_step(self, program: Program) -> bool:
        return program.trains or is_in_pass() or RECORDED_LOSS in program.outline[0].places

    def _mode_of(self, program: Program) -> Mode:
        return Mode.TRAIN if program.trains or is_in_pass() else Mode.EVAL

    def _step_for(self, layout: Layout, mode: Mode, may_stop: bool = False) -> OpenStep:
        """The open step, unless this stage begins the next."""
        recorder, step = self._recorder, self._recorder.step
        if layout.is_late and step is not None:
            return step
        if self._unsure is not None:
            # A call later, so that the device has its next work before the host waits.
            (optimizer, has_updated), self._unsure = self._unsure, None
            if not has_updated.read():
                self._applied.discard(optimizer)
        is_repeat = self._applied and layout.optimizer in (None, *self._applied)
        is_over = is_repeat or self._mode is not mode or self._is_done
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
        for stage, at in in_order(parts):
            layout = stage.layout
            step = self._step_for(layout, mode) if self._is_a_step(program) else None
            if step is not None and step.plan.kinds and recorder.scope is Scope.ALL:
                self._store(step, stage, at, due[min(done, len(due) - 1)])
            for label, array in zip(layout.given, stage.given, strict=True):
                self._give(label, Result(array, at))
            if RECORDED_LOSS in layout.places:
                self._give(_LOSS, Result(stage.numbers, (*at, layout.places[RECORDED_LOSS])))
            if layout.optimizer is not None:
                done += 1
                self._finish(layout, stage, at)
        is_blind = self._optimizers.has_missed and program.trains and not program.updates
        if is_blind or (mode is Mode.EVAL and self._is_a_step(program)):
            self._is_done = True
            recorder.finish_step()

    def _finish(self, layout: Layout, stage: Stage, at: tuple[int, ...]) -> None:
        optimizer, backend = int(layout.optimizer or 0), self._recorder.backend
        self._applied.add(optimizer)
        if IS_UPDATE in layout.places:
            self._unsure = optimizer, Result(stage.numbers, (*at, layout.places[IS_UPDATE]))
        if isinstance(backend, JaxBackend):
            backend.latest = stage.numbers
        self._recorder.finish_step()

    def _store(
        self, step: OpenStep, stage: Stage, at: tuple[int, ...], due: frozenset[str]
    ) -> None:
        layout = stage.layout
        # A rule may have asked for a look since the call began. It did not take one.
        has_looked = step.plan.collections <= due
        if has_looked and layout.whole:
            step.capture(layout.whole, [Result(array, at) for array in stage.whole])
        tally = self._tally or Tally(step)
        store = functools.partial(self._arrivals.store, tally, layout, has_looked)
        step.on_host([Result(array, at) for array in (stage.numbers, *stage.samples)], store)
