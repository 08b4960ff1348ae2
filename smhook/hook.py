"""BaseHook: the lifecycle that every framework's hook shares."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, ClassVar, TypeVar

import numpy as np

from smhook._messages import log
from smhook.capture.backend import NUMPY, Backend
from smhook.capture.catalog import NETWORK_COLLECTIONS, Catalog
from smhook.capture.open_step import OpenStep
from smhook.capture.recorder import Recorder
from smhook.capture.selection import Selection
from smhook.capture.user_values import save_value, set_timestamp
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
from smhook.job.listeners import build_listeners
from smhook.model.info import Kind, Spec
from smhook.model.mode import Mode, Position, as_mode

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
        reason = switches.switched_off() or switches.too_old(
            self.framework, self._framework_version(), self.oldest_version
        )
        if reason:
            log.warning("smhook is off: %s.", reason)
            self.recorder.active = False
        else:
            Attempt.check_destination(settings)
            with naming_the_file(settings):
                self.recorder.add_listeners(build_listeners(self.recorder, given))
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
        self._resume_at: Position | None = None
        self._has_started = False
        self._loss_so_far: tuple[OpenStep, float] | None = None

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
        """Store one number as `scalar/<name>`, whatever the schedule.

        `sm_metric` puts it in the `sm_metrics` collection. `timestamp`, a datetime or seconds
        since 1970, is its time in place of the step's.
        """
        name = f"scalar/{name}"
        self.recorder.guard(f"saving {name}", set_timestamp)(self.recorder, name, timestamp)
        self._save(name, Kind.SCALAR, value, ["sm_metrics"] if sm_metric else [])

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
        position = recorder.position if recorder.started else self._resume_at or recorder.position
        return {"steps": position.to_json()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a checkpoint's step. The steps recorded after it are superseded."""
        try:
            position = Position.from_json(state["steps"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise ConfigError(
                f"load_state_dict takes what hook.state_dict() returned, not {state!r}."
            ) from None
        self._end_attempt("finished")
        self._resume_at = position

    def flush(self, timeout: float | None = None) -> bool:
        """Commit the finished steps, and return whether they are all in the store.

        With no `timeout`, it waits as long as the store makes progress.
        """
        if self._attempt is None or not self.recorder.active:
            return True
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
        return stored

    def close(self) -> None:
        """Commit the open step, write everything and detach. Later calls do nothing."""
        self._close(*lifecycle.ending_of(sys.exc_info()[1]))  # set inside a `finally`

    def __enter__(self: H) -> H:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(*lifecycle.ending_of(error))

    def _start(self) -> None:
        recorder = self.recorder
        with naming_the_file(recorder.settings):
            recorder.selection.validate()
        worker = resolve_worker(recorder.settings, self._framework_worker())
        lifecycle.close_earlier_hooks(self)
        framework = {"name": self.framework, "version": self._framework_version()}
        self._attempt = Attempt(recorder, worker, framework, self._resume_at, self._has_started)
        self._resume_at, self._has_started = None, True
        self._attempt.begin()

    def _end_attempt(self, outcome: str, detail: str | None = None) -> None:
        """Write everything. The next step, if there is one, starts a new attempt."""
        recorder = self.recorder
        try:
            recorder.guard("ending the run", recorder.finish)()
        finally:
            attempt, self._attempt = self._attempt, None
            if attempt is not None:
                if recorder.stop_reason is not None and outcome in ("finished", "stopped"):
                    outcome, detail = "stopped", recorder.stop_reason
                attempt.end(outcome, detail)
            recorder.stop()
        recorder.raise_stored_failure()

    def _close(self, outcome: str, detail: str | None = None, at_exit: bool = False) -> None:
        recorder = self.recorder
        if not recorder.active:
            return
        try:
            recorder.guard("detaching", self._detach)()
            # At exit, an unused hook may be a loader worker's that only imported the script.
            if not self._has_started and not at_exit:
                with contextlib.suppress(ConfigError):
                    recorder.guard("opening the run", recorder.ensure_started)()
            if not recorder.has_steps and lifecycle.is_main_process():
                recorder.notice("unused", f"No step was recorded: {self.how_to_attach}.")
            self._end_attempt(outcome, detail)
        finally:
            recorder.shut_down()
            lifecycle.unregister(self)


def _inert_copy(kind: type[H], out_dir: str, pid: int) -> H:
    if pid != os.getpid():
        log.warning("smhook: a hook from another process records nothing here. Make a new one.")
    hook = kind.__new__(kind)
    hook._build(Settings(out_dir))
    hook.recorder.active = False
    hook._setup()
    return hook
