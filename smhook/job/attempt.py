"""One start's recording: who writes, from which step, and through which writer."""

import contextlib
import math
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from smhook._messages import log
from smhook.alerts.notifier import Notifier
from smhook.alerts.outbox import wait_for_all
from smhook.capture.plan import Scope
from smhook.capture.recorder import Recorder
from smhook.cluster.claim import Claim
from smhook.cluster.launchers import SAGEMAKER
from smhook.cluster.process import command_digest, this_launch, this_process
from smhook.cluster.worker import Worker
from smhook.config.settings import Settings
from smhook.exceptions import ConfigError, SMHookError, StorageError, StoreBusy
from smhook.format import paths, run_file
from smhook.job import joining, sigterm
from smhook.job.alerting import Alerting
from smhook.job.announcement import announce
from smhook.job.history import Evidence, Resume
from smhook.job.memory_watch import MemoryWatch
from smhook.job.stall_watch import StallWatch
from smhook.job.training import Training
from smhook.job.vitals import Vitals
from smhook.reader.journal import Ending
from smhook.rules.failure import after_a_stall, failure_of
from smhook.rules.finding import Finding
from smhook.rules.live import LiveRules
from smhook.storage import LocalStore, Store, open_store
from smhook.values.info import TensorInfo
from smhook.values.names import FINDING
from smhook.values.position import Position
from smhook.values.step import Note, Step
from smhook.writer.background import BackgroundWriter
from smhook.writer.cap import SizeCap
from smhook.writer.destination import Destination
from smhook.writer.dry_run import DryRun
from smhook.writer.encoder import Encoder
from smhook.writer.leftovers import send_leftovers
from smhook.writer.tensorboard import TensorBoardExport
from smhook.writer.upload import SpooledDestination, spool_bound

TICK_SECS = 0.5
_MOST_EXPLAINING = 8


class Attempt:
    """The recorder's Sink. The writer is made when there is first something to write."""

    def __init__(
        self,
        recorder: Recorder,
        worker: Worker,
        framework: Mapping[str, str],
        training: Training,
        has_replicas: bool,
        vitals: Vitals,
    ) -> None:
        """`has_replicas` if processes that know of no group may all be training this one model."""
        self._recorder = recorder
        self._settings = settings = recorder.settings
        self._worker = worker
        self._framework = framework
        self._store = open_store(settings.out_dir)
        self.url = self._store.url
        self._training = training
        self._has_replicas = has_replicas
        self._vitals = vitals
        self._stalls: StallWatch | None = None
        self._joining: joining.Joining | None = None
        self._claim: Claim | None = None
        self._cap: SizeCap | None = None
        self._alerting: Alerting | None = None
        self._dry_run = DryRun() if settings.dry_run else None
        self._writer: BackgroundWriter | None = None
        self._opening = threading.RLock()
        self._ended = threading.Event()
        self._could_not_open = False
        #: How many training steps had finished when the script's handler got SIGTERM.
        self._signalled_at: int | None = None
        self._is_chief = worker.name == settings.chief_worker
        self._scope = Scope.ALL if self._is_chief or settings.save_all_workers else Scope.SHARDS
        if worker.rank is None:
            self._scope = Scope.NOTHING
        elif int(settings.chief_worker.removeprefix("worker_")) >= worker.world_size:
            raise ConfigError(
                f"chief_worker: there is no {settings.chief_worker} among {worker.world_size}. "
                f"The last is 'worker_{worker.world_size - 1}'."
            )

    @staticmethod
    def check_destination(settings: Settings) -> None:
        """Raise now what would otherwise go wrong at the first step."""
        Notifier(settings.notify, settings.out_dir)
        for argument in ("out_dir", "tensorboard_dir"):
            if (location := getattr(settings, argument)) is None:
                continue
            try:
                store = open_store(location)
                if not settings.dry_run:
                    _check_store(store, settings, is_run=argument == "out_dir")
            except ConfigError:
                raise
            except StoreBusy as error:
                log.warning("smhook: %s Training goes on, and its steps are sent later.", error)
            except SMHookError as error:
                raise ConfigError(f"{argument}: {error}") from None

    def begin(self, evidence: Evidence, is_repeat: bool) -> None:
        """`is_repeat` if the hook has had an attempt before."""
        try:
            if self._dry_run is None and self._scope is not Scope.NOTHING:
                self._join_run(evidence, is_repeat)
        except Exception as error:
            self._scope, self._could_not_open = Scope.NOTHING, True
            self._recorder.failed(f"opening {self._store.url}", error)
        finally:
            number = self._joining.ticket.attempt.number if self._joining else 0
            start = (self._joining or evidence.resume or Resume()).start
            self._recorder.begin_attempt(self, self._worker, self._scope, number, start)
        if self._settings.notify or self._settings.log_to:
            attempt = self._joining.ticket.attempt if self._joining else None
            is_chief = self._is_chief and (self._claim is None or self._claim.is_first)
            self._alerting = Alerting(self._recorder, self._store, attempt, is_chief)
        ticks = self._recorder.guard("watching the job", self._begin_watching)() or {}
        threading.Thread(
            target=self._keep_time, args=[ticks], name="smhook-timer", daemon=True
        ).start()
        if self._joining is not None:
            with contextlib.suppress(OSError, ValueError):  # not every interpreter has signals
                sigterm.watch(self)

    def flush(self, timeout: float | None) -> bool:
        if self._writer is None:
            return not self._could_not_open
        return self._writer.flush(timeout)

    def end(self, ending: Ending) -> None:
        """If this is interrupted, another call finishes it."""
        if self._dry_run is not None and self._scope is Scope.ALL:
            log.warning("smhook dry run: %s", self._dry_run.summary())
        # A job that is preempted may finish its step, and then leaves in any way it likes.
        position = self._recorder.position
        is_preempted = self._signalled_at is not None and position.trained - self._signalled_at <= 1
        try:
            self._close_writer(self._termination if is_preempted else ending, None)
        finally:
            sigterm.unwatch(self)
            if self._joining is not None:
                self._joining.leave(self._recorder.position)
            claim, self._claim = self._claim, None
            if claim is not None:
                claim.release()

    # sigterm.Recording

    def flush_for_signal(self, is_fatal: bool, timeout: float) -> None:
        recorder, deadline = self._recorder, time.monotonic() + timeout
        # If the process is to die, the lock is kept, so that no step begins after the ending.
        if recorder.commits.lock.acquire(timeout=timeout / 4):
            try:
                self._commit_finished(older_than=0.0)
            finally:
                if not is_fatal:
                    recorder.commits.lock.release()
        if is_fatal:
            self._close_writer(self._termination, max(0.0, deadline - time.monotonic()))
        elif self._writer is not None:
            self._writer.note(recorder.make_note("signal", {"name": "SIGTERM"}, None))
            self._writer.flush(max(0.0, deadline - time.monotonic()))

    def signal_is_handled(self) -> None:
        self._signalled_at = self._recorder.position.trained

    @property
    def _termination(self) -> Ending:
        """When a rule stops a job, its launcher terminates the ranks that are slow to exit."""
        if (reason := self._recorder.stop_reason) is not None:
            return Ending("stopped", reason)
        return Ending("signal", "SIGTERM", place=self._recorder.place)

    # Sink

    def submit(self, step: Step, commit: bool, written: Callable[[], None] | None) -> None:
        if sink := self._sink_for(step.infos):
            sink.submit(step, commit, written)

    def submit_plain(self, steps: list[Step]) -> None:
        if sink := self._sink_for(steps[0].infos):
            sink.submit_plain(steps)

    def note(self, note: Note) -> None:
        if self._alerting is not None and note.kind == FINDING:
            self._alerting.tell(Finding.from_json(note.data))
        if writer := self._opened_writer():
            writer.note(note)

    def attach(self, name: str, data: bytes) -> None:
        if writer := self._opened_writer():
            writer.attach(name, data)

    def advance(self, position: Position) -> None:
        if self._writer is not None:
            self._writer.advance(position)

    def _sink_for(self, infos: Mapping[str, TensorInfo]) -> BackgroundWriter | DryRun | None:
        """Where a step goes. The first shows which workers share `max_bytes`."""
        writer = self._writer or self._opened_writer()
        if writer and (cap := self._cap) is not None:
            is_shared = self._settings.save_all_workers or not self._is_chief
            is_shared = is_shared or any(info.shard for info in list(infos.values()))
            cap.begin(self._worker.rank or 0, self._worker.world_size if is_shared else 1)
            self._cap = None
        return writer or self._dry_run

    def _opened_writer(self) -> BackgroundWriter | None:
        if self._writer is None and self._joining is not None and not self._ended.is_set():
            with self._opening:
                if self._writer is None and not self._could_not_open:
                    self._could_not_open = True  # so that a failure is not repeated at each step
                    self._writer = self._open_writer(self._joining, is_committed=True)
                    self._could_not_open = False
        return self._writer

    def _join_run(self, evidence: Evidence, is_repeat: bool) -> None:
        store, worker = self._store, self._worker
        # SageMaker names hosts, and a host may run several processes.
        is_unranked = self._has_replicas and self._is_chief and worker.source in (None, SAGEMAKER)
        if is_unranked and isinstance(store, LocalStore):
            self._claim = Claim(store.url, command_digest())
            if not self._claim.is_first:
                log.warning(
                    "smhook: another process of this job is writing to %s, so this one records "
                    "nothing, and only logs its findings.%s",
                    store.url,
                    " Give each its own out_dir, or pass rank= and world_size=."
                    * self._recorder.script_has_hook,
                )
                self._could_not_open = True
                return
        way_in = joining.Joining(store, self._settings, worker, evidence, is_repeat)
        way_in.find_attempt()
        if self._scope is Scope.ALL:
            self._writer = self._open_writer(way_in, is_committed=False)
        self._joining, ticket = way_in, way_in.ticket
        self._recorder.earlier_optimizers = way_in.optimizers
        if ticket.training != self._training.name:
            self._training.name, self._training.trail = ticket.training, way_in.trail
        if self._is_chief:
            announce(store.url, way_in, is_repeat and not (evidence.resume and ticket.is_resumed))

    def _open_writer(self, way_in: joining.Joining, is_committed: bool) -> BackgroundWriter:
        settings, worker = self._settings, self._worker
        undelivered = way_in.take_seat(is_committed)
        if settings.max_bytes is not None:
            self._cap = SizeCap(self._store, settings.max_bytes, self._recorder.notice)
        destinations = [self._destination(self._store, self._cap)]
        for path, data in undelivered.items():
            destinations[0].put(path, data)
        export = None
        if settings.export_tensorboard and self._scope is Scope.ALL:
            if elsewhere := settings.tensorboard_dir:
                destinations.append(self._destination(open_store(elsewhere), None))
            export = TensorBoardExport(
                destinations[-1],
                "" if elsewhere else paths.TENSORBOARD,
                self._wants_histogram,
                name_workers=settings.save_all_workers and worker.world_size > 1,
            )
        header: dict[str, Any] = {
            "world_size": worker.world_size,
            "chief": settings.chief_worker,
            "all_workers": settings.save_all_workers,
            "start": way_in.start.to_json(),
            "max_bytes": settings.max_bytes,
            "framework": self._framework,
            "process": this_process(),
            "wall_time": time.time(),
            "training": way_in.ticket.training,
            "carries_on": way_in.ticket.carries_on,
            "launch": this_launch(),
            "job": worker.launch.job,
        }
        name = paths.writer_name(way_in.ticket.attempt, worker.name, secrets.token_hex(6))
        encoder = Encoder(destinations[0], name, header)
        report = self._recorder.failed_in_background
        return BackgroundWriter(settings, destinations, encoder, export, report)

    def _destination(self, store: Store, cap: SizeCap | None) -> Destination:
        if isinstance(store, LocalStore):
            return Destination(store, self._settings.flush_secs, cap)
        return SpooledDestination(store, self._settings, self._recorder.notice, cap)

    def _close_writer(self, ending: Ending, timeout: float | None) -> None:
        has_failed = ending.outcome in ("exception", "signal")
        if self._stalls is not None:
            self._stalls.stop(has_failed)
        if has_failed:
            if self._alerting is not None:
                self._alerting.tell(self._failure(ending))
            try:
                self._opened_writer()  # a rank that has stored nothing still tells its fate
            except Exception as error:
                self._recorder.failed_in_background(f"opening {self._store.url}", error)
        self._ended.set()
        if self._writer is not None:
            self._writer.close(vars(ending), timeout)
            if lost := self._writer.losses:
                log.warning("smhook: %s is incomplete: %s.", self._store.url, lost)
        if self._alerting is not None:
            wait_for_all()

    def _failure(self, ending: Ending) -> Finding:
        failure = failure_of(ending, self._worker.name)
        # Each rank that explains a hang reads all the others' stacks.
        may_read = (self._worker.rank or 0) < _MOST_EXPLAINING
        hang = self._stalls.hang() if self._stalls and may_read else None
        return after_a_stall(failure, hang, time.time()) if hang else failure

    def _wants_histogram(self, info: TensorInfo) -> bool:
        collections = self._recorder.catalog.collections
        return all(collections[name].save_histogram for name in info.collections)

    def _begin_watching(self) -> dict[str, Callable[[], None]]:
        """What the timer calls at each tick, by what it does."""
        recorder, rules = self._recorder, self._recorder.listeners.find(LiveRules)
        if self._joining is None or rules is None:
            return {}
        attempt = self._joining.ticket.attempt
        self._stalls = StallWatch(recorder, self._vitals, self._store, attempt, self._alerting)
        memory = MemoryWatch(recorder, self._vitals, rules.hand_over)
        return {"watching for a hang": self._stalls.tick, "reading the memory": memory.tick}

    def _keep_time(self, ticks: dict[str, Callable[[], None]]) -> None:
        """A finished step stays open for late values, but not for longer than `flush_secs`."""
        period, lock = self._settings.flush_secs / 4, self._recorder.commits.lock
        rest = period / math.ceil(period / TICK_SECS) if period < 1e6 else TICK_SECS
        due = time.monotonic() + period
        while not self._ended.wait(rest):
            # Training may hang while it holds the lock.
            if time.monotonic() >= due and lock.acquire(timeout=rest):
                try:
                    due = time.monotonic() + period - rest / 2
                    self._commit_finished(older_than=period)
                finally:
                    lock.release()
            for what, tick in list(ticks.items()):
                try:
                    tick()
                except Exception as error:
                    del ticks[what]
                    self._recorder.failed_in_background(what, error)

    def _commit_finished(self, older_than: float) -> None:
        try:
            self._recorder.commit_finished(older_than)
        except Exception as error:
            self._recorder.failed_in_background("committing a step", error)


def _check_store(store: Store, settings: Settings, is_run: bool) -> None:
    is_remote = not isinstance(store, LocalStore)
    if is_remote:
        _check_spool(settings.spool_dir or tempfile.gettempdir())
    store.check_writable(must_delete=is_run and (settings.overwrite or bool(settings.max_bytes)))
    if is_run:
        with contextlib.suppress(FileNotFoundError):
            run_file.check(store.read(paths.RUN_FILE, 0, 1 << 20), store.url_of(paths.RUN_FILE))
        send_leftovers(store, settings)
        if is_remote:
            joining.forecast(store, settings)


def _check_spool(spool_dir: str) -> None:
    spool_bound()
    try:
        if not os.path.isabs(spool_dir):
            raise StorageError(f"{spool_dir} is not a local folder.")
        LocalStore(spool_dir).check_writable()
    except StorageError as error:
        raise ConfigError(f"spool_dir: {error}") from None
