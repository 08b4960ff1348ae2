"""BaseHook: the lifecycle that every framework's hook shares."""

import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, ClassVar, TypeVar

import numpy as np

from smhook._messages import log
from smhook.capture.backend import NUMPY, Backend
from smhook.capture.catalog import NETWORK_COLLECTIONS, Catalog
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.capture.selection import Selection
from smhook.capture.user_values import save_value
from smhook.cluster.launchers import resolve_worker
from smhook.cluster.worker import Worker
from smhook.config import checks, switches
from smhook.config.collection import Collection
from smhook.config.reductions import ReductionConfig
from smhook.config.schedule import SaveConfig
from smhook.config.settings import Settings
from smhook.config.sources import naming_the_file, resolve_settings
from smhook.exceptions import ConfigError, StopTraining
from smhook.job import lifecycle
from smhook.job.attempt import Attempt
from smhook.job.ending import FINISHED, cause_of, ending_of, is_on_its_way_up
from smhook.job.history import Evidence, Resume
from smhook.job.listeners import build_listeners
from smhook.job.training import Training
from smhook.model.info import Kind, Spec
from smhook.model.mode import Mode, Position, as_mode
from smhook.reader.journal import VOID, Ending

H = TypeVar("H", bound="BaseHook")
Location = str | os.PathLike[str]

#: Told of every new hook. `smhook run` learns here that a script has made its own.
creation_watchers: list[Callable[["BaseHook"], None]] = []


class BaseHook:
    """Records a training job in `out_dir`. docs/hook.md describes the arguments.

    An argument left at None comes from the environment, else from the configuration file, else
    has its default. Nothing is written before the first step. A framework's hook subclasses
    this and drives `self.recorder`: see docs/adding-a-framework.md.
    """

    #: The framework's name, and the oldest version of it that works.
    framework: ClassVar[str] = "none"
    oldest_version: ClassVar[str] = "0"
    built_in_collections: ClassVar[Mapping[str, frozenset[Kind]]] = NETWORK_COLLECTIONS
    always_saved: ClassVar[str] = "losses"
    default_interval: ClassVar[int] = 500
    #: Whether processes that know of no group may be training copies of one model.
    has_replicas: ClassVar[bool] = True
    #: What `close` suggests when no step ever ran.
    how_to_attach: ClassVar[str] = "wrap each step in `with hook.step():`"

    def __init__(
        self,
        out_dir: Location | None = None,
        export_tensorboard: bool | None = None,
        tensorboard_dir: Location | None = None,
        dry_run: bool | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfig | None = None,
        include_regex: Iterable[str] | None = None,
        include_collections: Iterable[str] | None = None,
        save_all: bool | None = None,
        include_workers: str | None = None,
        *,
        save_all_workers: bool | None = None,
        chief_worker: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        strict: bool | None = None,
        overwrite: bool | None = None,
        resume: bool | None = None,
        health: bool | None = None,
        flush_secs: float | None = None,
        queue_bytes: int | None = None,
        spool_dir: Location | None = None,
        max_bytes: int | None = None,
        max_overhead: float | None = None,
        rules: Any = None,
        on_finding: str | Callable[[Any], object] | None = None,
        incidents: str | None = None,
        profile: Any = None,
        config_file: Location | None = None,
    ) -> None:
        given = {k: value for k, value in locals().items() if k != "self" and value is not None}
        self._arguments = given
        settings = resolve_settings(given)
        self._build(settings)
        self._begin_life()
        reason = switches.switched_off() or switches.too_old(
            self.framework, self._framework_version(), self.oldest_version
        )
        if reason:
            log.warning("smhook is off: %s.", reason)
            self.recorder.active = False
        else:
            Attempt.check_destination(settings)
            self._add_listeners()
            lifecycle.register(self)
        self._setup()
        for watcher in creation_watchers:
            watcher(self)

    def _build(self, settings: Settings) -> None:
        catalog = Catalog(self.built_in_collections)
        with naming_the_file(settings):
            selection = Selection(catalog, settings, self.always_saved, self.default_interval)
        self.recorder = Recorder(settings, catalog, selection, self._backend(), self._start)
        self._attempt: Attempt | None = None
        self._training = Training(self.recorder)
        self._loss_so_far: tuple[OpenStep, float] | None = None
        #: The hook that holds the training before this one, until that is known to be over.
        self._earlier: Any = None
        #: The ids of what it was given to follow, all of which it keeps alive.
        self._given: set[int] = set()

    def _begin_life(self) -> None:
        self._resume: Resume | None = None
        self._has_started = self._is_known_new = False
        #: Whether all that earlier attempts finished is in the store.
        self._is_whole = True
        self._thread = threading.current_thread()
        self._once_held: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _add_listeners(self) -> None:
        recorder = self.recorder
        with naming_the_file(recorder.settings):
            recorder.add_listeners([self._training, *build_listeners(recorder, self._arguments)])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy does nothing, so a model that holds its hook can be copied and saved."""
        return _inert_copy, (type(self), self.out_dir, os.getpid())

    @classmethod
    def create_from_json_file(cls: type[H], json_file_path: Location | None = None) -> H:
        """A hook set up by a configuration file: this one, or the one the environment names."""
        return cls(config_file=json_file_path)

    # What a framework's hook overrides

    def _backend(self) -> Backend:
        return NUMPY

    def _framework_version(self) -> str:
        return "0"

    def _framework_worker(self) -> Worker | None:
        """Rank and world size, if the framework has a group running. No collective may be used."""
        return None

    def _setup(self) -> None:
        """Make the adapter's own state. Called last in `__init__`, on an inert hook too."""

    def _detach(self) -> None:
        """Undo everything that was attached to the framework."""

    def _locate_failure(self, error: BaseException) -> Mapping[str, Any]:
        """The `phase` and the `layer` in which the error that ends the job was raised, if known."""
        return {}

    def _begin_manual_step(self, mode: Mode) -> None:
        self.recorder.begin_step(mode)

    def _end_manual_step(self) -> None:
        self.recorder.end_step()
        if self.recorder.stop_reason is not None:
            raise StopTraining(self.recorder.stop_reason)

    # What to save

    @property
    def out_dir(self) -> str:
        return self.recorder.settings.out_dir

    def set_mode(self, mode: Mode | str) -> None:
        """Give the steps from now on this mode, in place of the inferred one."""
        self.recorder.fixed_mode = as_mode(mode)

    def get_collection(self, name: str) -> Collection:
        """The collection of this name, made if there is none."""
        return self.recorder.catalog.collection(name)

    def get_collections(self) -> dict[str, Collection]:
        return dict(self.recorder.catalog.collections)

    def add_collection(self, collection: Collection | str) -> None:
        """Save this collection too."""
        chosen = self.get_collection(collection) if isinstance(collection, str) else collection
        self.recorder.selection.add(chosen)

    # Values from the user

    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: object = None
    ) -> None:
        """Store one number as `scalar/<name>`, whatever the schedule, with the step's time.

        `sm_metric` puts it in the `sm_metrics` collection. smdebug's `timestamp` is ignored.
        """
        self._save(f"scalar/{name}", Kind.SCALAR, value, ["sm_metrics"] if sm_metric else [])

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] | None = None,
    ) -> None:
        """Store a tensor at this step. With collections, follow their schedule and reductions."""
        collections = checks.strings("collections_to_write", collections_to_write)
        for name in collections:
            self.recorder.selection.select(name)
        self._save(tensor_name, Kind.CUSTOM, tensor_value, collections)

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """smdebug's call for a functional loss: store `<name>_output_0`, if it is selected."""
        kind = Kind.LOSS if "loss" in tensor_name.lower() else Kind.OUTPUT
        self._save(f"{tensor_name}_output_0", kind, tensor_value, ())

    def record_loss(self, loss: Any) -> None:
        """Store the step's `loss`, in place of a detected one. Calls within a step add up."""
        recorder = self.recorder

        def add(step: OpenStep) -> None:
            entry = recorder.declare("loss", Kind.LOSS)
            backend = self._backend_for(loss)
            (array,) = backend.fetch(backend.snapshot([loss], recorder.buffers.take))
            total = float(np.mean(array, dtype=np.float64))
            if self._loss_so_far is not None and self._loss_so_far[0] is step:
                total += self._loss_so_far[1]
            self._loss_so_far = (step, total)
            step.scalar(entry, total, Spec("float64" if backend is NUMPY else "float32", ()))

        recorder.guard("record_loss", recorder.on_current_step)(add)

    def _loss_was_recorded(self, step: OpenStep) -> bool:
        return self._loss_so_far is not None and self._loss_so_far[0] is step

    def _backend_for(self, value: Any) -> Backend:
        return self.recorder.backend if self.recorder.backend.owns(value) else NUMPY

    def _save(self, name: str, kind: Kind, value: Any, collections: Iterable[str]) -> None:
        recorder = self.recorder
        recorder.guard(f"saving {name}", save_value)(
            recorder, name, kind, value, self._backend_for(value), collections
        )

    @contextlib.contextmanager
    def step(self, mode: Mode | str = Mode.TRAIN) -> Iterator[None]:
        """Make everything inside the block one step, for loops whose steps cannot be detected."""
        recorder = self.recorder
        if recorder.manual:
            raise ConfigError("hook.step() blocks cannot be nested.")
        recorder.guard("beginning a step", self._begin_manual_step)(as_mode(mode))
        recorder.manual = True
        try:
            yield
        finally:
            recorder.manual = False
        recorder.guard("ending a step", self._end_manual_step)()

    # Lifecycle

    def state_dict(self) -> dict[str, Any]:
        """The step counts, as plain data to keep in a checkpoint."""
        recorder = self.recorder
        resume = self._resume if self._resume and not recorder.started else None
        position = resume.start if resume else recorder.position
        training = resume.training if resume else self._training.name
        return {"steps": position.to_json()} | ({} if training is None else {"training": training})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a checkpoint's step. The steps recorded after it are superseded."""
        try:
            position, training = Position.from_json(state["steps"]), state.get("training")
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"load_state_dict takes what hook.state_dict() returned, not {state!r}."
            ) from None
        self._resume_from(Resume(None if training is None else str(training), position))

    def _resume_from(self, resume: Resume) -> None:
        self._end_attempt(FINISHED)
        self._resume = resume

    def flush(self, timeout: float | None = None) -> bool:
        """Commit the finished steps, and return whether they are all in the store.

        With no `timeout`, it waits as long as the store makes progress.
        """
        if self._earlier is not None and not self._earlier.flush(timeout):
            return False
        if self._attempt is None or not self.recorder.active:
            return self._is_whole
        if timeout is None:
            self.recorder.guard("flush", self.recorder.commit_finished)()
            stored = self._attempt.flush(None)
        else:
            deadline = time.monotonic() + timeout
            # On a thread, because a commit waits for room in the queue.
            commit = threading.Thread(target=self.recorder.commit_finished, daemon=True)
            commit.start()
            commit.join(timeout)
            left = max(deadline - time.monotonic(), 0.0)
            stored = not commit.is_alive() and self._attempt.flush(left)
        self.recorder.raise_stored_failure()
        return stored and self._is_whole

    def close(self) -> None:
        """Commit the open step, write everything and detach. Later calls do nothing."""
        error = sys.exc_info()[1]  # set inside `except` and `finally`
        if error is None or not self.recorder.active:
            self._close(None)
        elif ending_of(error).outcome != "exception" or is_on_its_way_up(error):
            self._close(error)
        else:
            handled = replace(ending_of(error), place=self._place_of(error))
            self._close(None)
            lifecycle.exit_watchers.append(functools.partial(self._if_exit_is_due_to, handled))

    def __enter__(self: H) -> H:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def _start(self) -> None:
        recorder = self.recorder
        with naming_the_file(recorder.settings):
            recorder.selection.validate()
        worker = resolve_worker(recorder.settings, self._framework_worker())
        lifecycle.close_earlier_hooks(self)
        framework = {"name": self.framework, "version": self._framework_version()}
        evidence, is_repeat = self._evidence(), self._has_started
        self._resume, self._has_started, self._thread = None, True, threading.current_thread()
        self._attempt = Attempt(recorder, worker, framework, self._training, self.has_replicas)
        self._attempt.begin(evidence, is_repeat)

    def _evidence(self) -> Evidence:
        training, resume = self._training, self._resume
        said = None if self._has_started else self.recorder.settings.resume
        if said is False:
            return Evidence()
        if training.name is not None and (resume is None or resume.is_evidence):
            resume = resume or Resume()
            resume = resume if resume.training else replace(resume, training=training.name)
        if said:
            resume = replace(resume or Resume(), is_evidence=True)
        if self._is_known_new and resume is None:
            return Evidence()
        return Evidence(resume, None, training.values, training.trainee.updates)

    def _end_attempt(self, ending: Ending) -> None:
        """Write everything. The next step, if there is one, starts a new attempt."""
        recorder = self.recorder
        try:
            recorder.guard("ending the run", recorder.finish)()
        finally:
            if (attempt := self._attempt) is not None:
                if recorder.stop_reason is not None and ending.outcome in ("finished", "stopped"):
                    ending = Ending("stopped", recorder.stop_reason)
                attempt.end(ending)  # if Ctrl-C interrupts it, the attempt is kept for `close`
                self._attempt, self._is_whole = None, self._is_whole and attempt.flush(0.0)
            recorder.stop()
        recorder.raise_stored_failure()

    def _place_of(self, error: BaseException) -> dict[str, Any]:
        recorder, ending = self.recorder, ending_of(error)
        place = {**recorder.place, **ending.place}
        if ending.outcome == "exception":
            place |= recorder.guard("placing an error", self._locate_failure)(cause_of(error)) or {}
        return place

    def _close(self, error: BaseException | None, at_exit: bool = False) -> None:
        if self.recorder.active:
            place = {} if error is None else self._place_of(error)
            self._close_with(replace(ending_of(error), place=place), at_exit)

    def _close_with(self, ending: Ending, at_exit: bool = False) -> None:
        recorder, has_failed = self.recorder, ending.outcome in ("exception", "signal")
        try:
            self._leave_earlier_training()
            if recorder.started and ending.outcome not in ("exception", VOID):
                recorder.guard("reading the weights", self._training.conclude)()
            recorder.guard("detaching", self._detach)()
            # At exit, an unused hook may be a loader worker's that only imported the script.
            is_due = has_failed or not (self._has_started or at_exit)
            if is_due and ending.outcome != VOID and (lifecycle.is_main_process() or not at_exit):
                with contextlib.suppress(ConfigError):
                    recorder.guard("opening the run", recorder.ensure_started)()
            is_unused = not (recorder.has_steps or has_failed or ending.outcome == VOID)
            if is_unused and lifecycle.is_main_process():
                recorder.notice("unused", f"No step was recorded: {self.how_to_attach}.")
            self._end_attempt(ending)
        finally:
            if self._attempt is None or not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                recorder.shut_down()
                lifecycle.unregister(self)

    def _if_exit_is_due_to(self, handled: Ending, error: BaseException) -> None:
        """The block that closed the hook gave up on its error after all."""
        ending = ending_of(error)
        if ending.outcome == "exception" and str(ending.detail).startswith(str(handled.detail)):
            self.recorder.active = True
            self._close_with(replace(handled, detail=ending.detail))

    # A model that follows another, as in folds and trials, or that moves to another hook

    def _take_over(self, model: object) -> None:
        """Have any other hook let go of a model, or optimizer, that this one is given."""
        for other in lifecycle.open_hooks() if not self.recorder.settings.dry_run else ():
            if other not in (self, self._earlier) and id(model) in other._given:
                message = (
                    f"{type(model).__name__} was given to a new hook, on {self.out_dir}, so the "
                    f"one on {other.out_dir} records it no more."
                )
                other.recorder.notice(f"moved:{id(model)}", message)
                other._let_go_of(model)

    def _has(self: H, model: object) -> H | None:
        """This hook, or that of the training before, if it follows the model."""
        return next((x for x in (self, self._earlier) if x and id(model) in x._given), None)

    def _hold(self, model: object) -> None:
        """Note a model that is now followed. One that comes back may continue its own training."""
        self._is_known_new &= bool(self._given) or self._once_held.get(id(model)) is not model
        self._given.add(id(model))
        self._once_held[id(model)] = model

    def _let_go_of(self, model: object) -> None:
        self._close(None, at_exit=True)

    def _begin_next_training(self, rejoin: Callable[[], None] | None = None) -> None:
        """Start afresh, with the same settings and no model.

        With `rejoin`, the new model may instead have joined the running loop. The earlier
        training then stays attached for some steps: if it takes one, it is the current one again,
        and `rejoin` adds the new model to it.
        """
        self._leave_earlier_training()
        earlier, old = object.__new__(type(self)), self.recorder
        vars(earlier).update(vars(self))
        lifecycle.register_before(earlier, self)
        self._build(old.settings)
        self.recorder.fixed_mode = old.fixed_mode
        self.recorder.catalog.collections.update(old.catalog.collections)
        for name in old.selection._added:
            self.recorder.selection.select(name)
        self._earlier, self._is_known_new = earlier, True
        self._add_listeners()
        self._setup()
        if rejoin is None or self._resume is not None:
            self._leave_earlier_training()
            return

        def go_back() -> None:
            dropped = object.__new__(type(self))
            vars(dropped).update(vars(self), _earlier=None)
            vars(self).update(vars(earlier))
            lifecycle.unregister(earlier)
            self._training.on_update = None
            dropped._close_with(Ending(VOID))
            rejoin()

        earlier._training.on_update = go_back
        self._training.on_established = self._leave_earlier_training

    def _leave_earlier_training(self) -> None:
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            earlier._training.on_update = self._training.on_established = None
            earlier._close(None, at_exit=True)
            self._is_whole &= earlier._is_whole


def _inert_copy(kind: type[H], out_dir: str, pid: int) -> H:
    if pid != os.getpid():
        log.warning("smhook: a hook from another process records nothing here. Make a new one.")
    hook = kind.__new__(kind)
    hook._build(Settings(out_dir))
    hook._begin_life()
    hook.recorder.active = False
    hook._setup()
    return hook
