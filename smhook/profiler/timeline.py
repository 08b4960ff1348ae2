"""A run's events on one clock, microseconds since the epoch, as Chrome trace events."""

import contextlib
import gzip
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

from smhook.profiler import stored
from smhook.profiler.phases import PHASE_NAMES
from smhook.profiler.reading import Place, read_columns
from smhook.reader.trial import Trial
from smhook.values.step import Step

#: A trace event. It carries the name of its machine as "host", which a writer takes out.
Event = dict[str, Any]

#: Above any real process id on Linux. Slices on one track must nest, so some get their own.
_SPARE_IDS = 1 << 22


class Timeline:
    def __init__(self, trial: Trial, first_step: int = 0, end_step: float = math.inf) -> None:
        self._trial = trial
        self._first_step, self._end_step = first_step, end_step
        self._pids: dict[tuple[str, int], int] = {}
        self._tracks: set[tuple[int, int]] = set()

    def events(self, merged: Iterable[Event] = ()) -> Iterator[Event]:
        """Every worker's events, then those of other traces."""
        for worker in self._trial.workers():
            yield from self._of_worker(worker)
        for event in merged:
            if event["host"]:
                event["pid"] = self._pid(event["host"], event["pid"])
            if (event["pid"], event["tid"]) in self._tracks:
                event["tid"] += 2 * _SPARE_IDS
            yield event

    def _pid(self, host: str, real: int) -> int:
        """The process's own id, unless a process on another machine has it too."""
        if (host, real) not in self._pids:
            is_taken = real in self._pids.values()
            self._pids[host, real] = 4 * _SPARE_IDS + len(self._pids) if is_taken else real
        return self._pids[host, real]

    def _of_worker(self, worker: str) -> Iterator[Event]:
        processes = {
            note.attempt: note.data
            for note in self._trial.notes(stored.PROCESS_NOTE)
            if note.worker == worker
        }
        places: dict[int, Place] = {}
        self._last_end = 0
        for step in self._trial.iter_steps(worker=worker, start=self._first_step):
            if step.global_step < self._end_step and stored.STEP in step.scalars:
                places[step.global_step] = Place.of(step)
            elif not places and step.global_step >= self._end_step:
                return
            if step.tensors and (process := processes.get(step.attempt)):
                yield from self._of_batch(step, process["host"], process["pid"], places)
            if stored.EVENTS in step.tensors:
                places = {}

    def _of_batch(
        self, step: Step, host: str, real_pid: int, places: dict[int, Place]
    ) -> Iterator[Event]:
        pid, worker = self._pid(host, real_pid), step.worker
        yield from self._name(host, pid, pid, f"{worker} on {host}", "steps")
        columns = read_columns([step], stored.EVENTS).values()
        rows = list(zip(*(column.tolist() for column in columns), strict=True))
        spans = (row for row in rows if row[0] < len(PHASE_NAMES) and row[4] in places)
        for global_step, group in itertools.groupby(spans, key=lambda row: row[4]):
            yield from self._of_step(places[global_step], group, host, pid)
        for kind, start, seconds, loader_pid, number, collating in rows:
            if kind == stored.LOAD_BATCH:
                process = self._pid(host, int(loader_pid))
                thread = process + _SPARE_IDS * (process == pid)
                name = None if process == pid else f"{worker} loader {number:.0f}"
                yield from self._name(host, process, thread, name, "loader")
                args = {"worker": worker, "collate_us": _micros(collating)}
                track = (host, process, thread)
                yield _slice("load_batch", "loader", track, _micros(start), _micros(seconds), args)
        yield from _counters(step, host, pid)

    def _of_step(
        self, place: Place, spans: Iterable[tuple[float, ...]], host: str, pid: int
    ) -> Iterator[Event]:
        where = {"worker": place.worker, "global_step": place.global_step}
        track, phases = (host, pid, pid), []
        for kind, start, seconds, _, _, own in spans:
            began = _micros(start)
            if began == self._last_end - 1:  # rounding must not make neighbours overlap
                began += 1
            self._last_end = max(_micros(start + seconds), began)
            name, args = PHASE_NAMES[int(kind)], where | {"smhook_us": _micros(own)}
            phases.append(_slice(name, "phase", track, began, self._last_end - began, args))
        args = where | {"mode": place.mode.name, "step": place.mode_step}
        began = phases[0]["ts"]
        yield _slice("step", "step", track, began, self._last_end - began, args)
        yield from (phase for phase in phases if phase["dur"])

    def _name(
        self, host: str, pid: int, tid: int, process: str | None, thread: str
    ) -> Iterator[Event]:
        if (pid, tid) not in self._tracks:
            self._tracks.add((pid, tid))
            track = {"ph": "M", "host": host, "pid": pid, "tid": tid}
            if process is not None:
                yield {"name": "process_name", **track, "args": {"name": process}}
            yield {"name": "thread_name", **track, "args": {"name": thread}}


def write_trace(events: Iterable[Event], path: str) -> None:
    """Chrome's trace JSON, which Perfetto and chrome://tracing open."""
    with replacing(path) as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[')
        separator = "\n"
        for event in events:
            del event["host"]
            file.write(separator + compact(event))
            separator = ",\n"
        file.write("\n]}\n")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[str]]:
    """A text file, compressed if its name ends in .gz, that appears only once it is whole."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder: name a file.")
    is_stream = os.path.exists(path) and not os.path.isfile(path)
    path = path if is_stream else os.path.realpath(path)
    partial = path if is_stream else f"{path}.{os.getpid()}.part"
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    opener: Any = gzip.open if path.endswith(".gz") else open
    try:
        with opener(partial, "wt", encoding="utf-8") as file:
            yield file
        if not is_stream:
            os.replace(partial, path)
    finally:
        if not is_stream:
            with contextlib.suppress(FileNotFoundError):
                os.remove(partial)


def compact(event: Event) -> str:
    return json.dumps(event, separators=(",", ":"))


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _slice(
    name: str, category: str, track: tuple[str, int, int], start: int, length: int, args: Event
) -> Event:
    place = dict(zip(("host", "pid", "tid"), track, strict=True))
    return {
        "name": name,
        "cat": category,
        **place,
        "ts": start,
        "dur": length,
        "ph": "X",
        "args": args,
    }


def _counters(step: Step, host: str, pid: int) -> Iterator[Event]:
    for matrix in (stored.SYSTEM, stored.GPUS):
        columns = read_columns([step], matrix)
        times, gpus = columns.pop("time").tolist(), columns.pop("index", None)
        del columns["memory_total_bytes"]
        for column, values in columns.items():
            for row, value in enumerate(values.tolist()):
                if math.isfinite(value):
                    name = column if gpus is None else f"gpu{gpus[row]:.0f}_{column}"
                    track = {"host": host, "pid": pid, "tid": pid, "ts": _micros(times[row])}
                    yield {
                        "name": name,
                        "cat": "system",
                        **track,
                        "ph": "C",
                        "args": {"value": value},
                    }
