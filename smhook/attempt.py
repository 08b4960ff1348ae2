"""One launch's recording: who writes, from which step, and through which writer."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from smhook._messages import log
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.cluster.claim import Claim
from smhook.cluster.launchers import SAGEMAKER
from smhook.cluster.process import this_process
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.exceptions import ConfigError, SMHookError
from smhook.format import paths, run_file
from smhook.joining import Joining
from smhook.model.info import TensorInfo
from smhook.model.mode import Position
from smhook.model.step import Note, Step
from smhook.storage import LocalStore, open_store
from smhook.writer.background import BackgroundWriter, Export
from smhook.writer.destination import Destination
from smhook.writer.dry_run import DryRun
from smhook.writer.encoder import Encoder
from smhook.writer.tensorboard import TensorBoardExport


class Attempt:
    """The recorder's Sink. The writer is made when there is first something to write."""

    def __init__(
        self,
        recorder: Recorder,
        worker: Worker,
        framework: Mapping[str, str],
        resume_at: Position | None,
        is_repeat: bool,
    ) -> None:
        self._recorder = recorder
        self._settings = settings = recorder.settings
        self._worker = worker
        self._framework = framework
        self._store = open_store(settings.out_dir)
        self._number = 0
        self._start = resume_at or Position()
        self._resume_at = resume_at
        self._overwrite = settings.overwrite and not (is_repeat or worker.launch.is_restart)
        self._joining: Joining | None = None
        self._claim: Claim | None = None
        self._dry_run = DryRun() if settings.dry_run else None
        self._writer: BackgroundWriter | None = None
        self._opening = threading.RLock()
        self._ended = threading.Event()
        if int(settings.chief_worker.removeprefix("worker_")) >= worker.world_size:
            raise ConfigError(
                f"chief_worker: there is no {settings.chief_worker} among {worker.world_size}. "
                f"The last is 'worker_{worker.world_size - 1}'."
            )
        self._is_chief = worker.name == settings.chief_worker
        self._scope = Scope.ALL if self._is_chief or settings.save_all_workers else Scope.SHARDS
        if worker.rank is None:
            self._scope = Scope.NOTHING

    @staticmethod
    def check_destination(settings: Settings) -> None:
        """Raise now what would otherwise go wrong at the first step."""
        for argument in ("out_dir", "tensorboard_dir"):
            if (location := getattr(settings, argument)) is None:
                continue
            try:
                store = open_store(location)
                if not settings.dry_run:
                    store.check_writable()
                    run_file.check(store.read(paths.RUN_FILE), store.url_of(paths.RUN_FILE))
            except FileNotFoundError:
                continue
            except SMHookError as error:
                raise ConfigError(f"{argument}: {error}") from None

    def begin(self) -> None:
        try:
            if self._dry_run is None and self._scope is not Scope.NOTHING:
                self._join_run()
        except Exception as error:
            self._scope = Scope.NOTHING
            self._recorder.failed(f"opening {self._store.url}", error)
        finally:
            self._recorder.start(self, self._worker, self._scope, self._number, self._start)
        threading.Thread(target=self._commit_on_time, name="smhook-timer", daemon=True).start()

    def flush(self, timeout: float | None) -> bool:
        return self._writer is None or self._writer.flush(timeout)

    def end(self, outcome: str, detail: str | None) -> None:
        self._ended.set()
        if self._dry_run is not None and self._scope is Scope.ALL:
            log.warning("smhook dry run: %s", self._dry_run.summary())
        writer = self._writer
        if writer is not None and not writer.close({"outcome": outcome, "detail": detail}):
            lost = str(writer.gaps) or "the last steps could not be written"
            log.warning("smhook: %s is incomplete: %s.", self._store.url, lost)
        if self._joining is not None:
            self._joining.leave(self._recorder.position)
        if self._claim is not None:
            self._claim.release()

    # Sink

    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        if sink := self._sink():
            sink.submit(step, commit, written)

    def note(self, note: Note) -> None:
        if sink := self._sink():
            sink.note(note)

    def attach(self, name: str, data: bytes) -> None:
        if sink := self._sink():
            sink.attach(name, data)

    def advance(self, position: Position) -> None:
        if self._writer is not None:
            self._writer.advance(position)

    def _sink(self) -> BackgroundWriter | DryRun | None:
        if self._writer is None and self._dry_run is None and self._scope is not Scope.NOTHING:
            with self._opening:
                self._writer = self._writer or self._open_writer()
        return self._writer or self._dry_run

    def _join_run(self) -> None:
        store, worker = self._store, self._worker
        # SageMaker names hosts, and a host may run several processes.
        if self._is_chief and worker.source in (None, SAGEMAKER) and isinstance(store, LocalStore):
            self._claim = Claim(store.url)
            if not self._claim.is_first:
                log.warning(
                    "smhook: another process is writing to %s, so this one records nothing. "
                    "Give each its own out_dir, or pass rank= and world_size=.",
                    store.url,
                )
                self._scope = Scope.NOTHING
                return
        joining = Joining(store, self._settings, worker, self._resume_at, self._overwrite)
        joining.look()
        if self._scope is Scope.ALL:
            joining.sit(is_committed=False)
        self._joining = joining
        self._number, self._start = joining.ticket.attempt.number, joining.start
        if self._is_chief and self._number:
            log.warning(
                "smhook: continuing the run in %s from step %d, as attempt %d.",
                *(store.url, self._start.global_step, self._number),
            )
        if self._scope is Scope.ALL:
            self._sink()

    def _open_writer(self) -> BackgroundWriter:
        settings, worker = self._settings, self._worker
        assert isinstance(self._store, LocalStore) and self._joining
        if self._scope is not Scope.ALL:
            self._joining.sit(is_committed=True)
        destination = Destination(self._store)
        header: dict[str, Any] = {
            "world_size": worker.world_size,
            "chief": settings.chief_worker,
            "all_workers": settings.save_all_workers,
            "start": self._start.to_json(),
            "framework": self._framework,
            "process": this_process(),
            "wall_time": time.time(),
        }
        name = paths.writer_name(self._joining.ticket.attempt, worker.name, secrets.token_hex(6))
        exports: list[Export] = []
        if settings.export_tensorboard and self._scope is Scope.ALL:
            elsewhere = settings.tensorboard_dir
            exports.append(
                TensorBoardExport(
                    Destination(LocalStore(elsewhere)) if elsewhere else destination,
                    "" if elsewhere else paths.TENSORBOARD,
                    self._wants_histogram,
                    name_workers=settings.save_all_workers and worker.world_size > 1,
                )
            )
        encoder = Encoder(destination, name, header)
        report = self._recorder.failed_in_background
        return BackgroundWriter(settings, destination, encoder, exports, report)

    def _wants_histogram(self, info: TensorInfo) -> bool:
        collections = self._recorder.catalog.collections
        return all(collections[name].save_histogram for name in info.collections)

    def _commit_on_time(self) -> None:
        """A finished step stays open for late values, but not for longer than `flush_secs`."""
        period = self._settings.flush_secs / 4
        while not self._ended.wait(period):
            try:
                self._recorder.commit_finished(older_than=period)
            except Exception as error:
                self._recorder.failed_in_background("committing a step", error)
