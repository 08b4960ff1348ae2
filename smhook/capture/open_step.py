"""The step in progress: it takes a framework's tensors and yields plain data."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from smhook.capture.backend import Backend, fresh_memory
from smhook.capture.buffers import BufferPool
from smhook.capture.catalog import Entry
from smhook.capture.histograms import Histograms, samples_of
from smhook.capture.plan import Plan, Scope
from smhook.capture.reporter import Reporter
from smhook.format import dtypes
from smhook.model.mode import Mode
from smhook.values import histograms, statistics
from smhook.values.info import FLOAT, NUMBER_KINDS, Kind, Spec
from smhook.values.names import LOSS
from smhook.values.statistics import Array, Floats
from smhook.values.step import Block, Step

_Item = tuple[Entry, Any, Spec]
_Deliver = Callable[[Array], None]

_size_in_bytes = functools.lru_cache(maxsize=4096)(dtypes.size_in_bytes)
_to_measure = functools.lru_cache(maxsize=256)(statistics.to_measure)


class Viewer(Protocol):
    def saw(self, step: "OpenStep", entry: Entry, tensor: Any, backend: Backend) -> None: ...

    def all_arrived(self, step: "OpenStep") -> None: ...


class Workspace(NamedTuple):
    """What the steps of one recorder have in common."""

    reporter: Reporter
    backend: Backend
    buffers: BufferPool
    lock: threading.RLock
    #: Sends a step's data so far to the writer, to make room for more.
    stream: Callable[["OpenStep"], None]
    histograms: Histograms


class OpenStep:
    """Each method keeps only what the plan asks for, so callers need not check first."""

    #: When the step's update, or its batch outside training, was done; and when it was ended.
    finished_at: float | None = None
    ended_at: float | None = None
    #: The profiler's numbers, kept apart because many steps hold nothing else.
    times: dict[str, float] | None = None
    #: The sum of what `record_loss` was given, which beats a loss that the adapter sees.
    recorded_loss: float | None = None
    #: Is shown each tensor that is captured, and is told when all have reached the host.
    viewer: Viewer | None = None
    #: Whether the writer has a part that is not committed, and the bytes copied since that part.
    is_streaming = False
    held_bytes = 0
    #: What was added since it was last drained, if anything.
    data: Step | None = None

    def __init__(
        self, workspace: Workspace, global_step: int, mode: Mode, mode_step: int, plan: Plan
    ) -> None:
        self.global_step = global_step
        self.mode = mode
        self.mode_step = mode_step
        self.plan = plan
        #: The parts that went to the writer ahead of the step's end.
        self.sent: list[Step] = []
        self._workspace = workspace
        #: Results that are yet to be fetched, and who gets each.
        self._pending: dict[Backend, tuple[list[Any], list[_Deliver]]] = {}

    def capture(
        self, entries: Iterable[Entry], tensors: Iterable[Any], backend: Backend | None = None
    ) -> None:
        """Copy or reduce the tensors now, in batches. One that is None is passed over."""
        backend = backend or self._workspace.backend
        request_for, describe = self.plan.request, backend.describe
        whole: list[_Item] = []
        reduced: dict[tuple[str, ...], list[_Item]] = {}
        for entry, tensor in zip(entries, tensors, strict=True):
            request = request_for(entry)
            if request is None or tensor is None:
                continue
            try:
                item = (entry, tensor, describe(tensor))
            except Exception as error:
                self._workspace.reporter.skipped(entry, error)
                continue
            if self.viewer is not None:
                self.viewer.saw(self, entry, tensor, backend)
            if request.columns is not None and statistics.has_statistics(item[2].dtype):
                reduced.setdefault(request.columns, []).append(item)
                if not request.whole:
                    continue
            whole.append(item)
        with self._workspace.lock:
            for columns, items in reduced.items():
                self._attempt(self._reduce, items, backend, columns)
                if self.plan.health_due:
                    self._keep_histograms(items, backend)
            if whole:
                self._snapshot_within_bound(whole, backend)
            if self.finished_at is not None:
                self.send()

    def scalar(self, entry: Entry, value: float, spec: Spec = FLOAT) -> None:
        """Add a number that is already on the host; `spec` is how it reads back."""
        if self.plan.request(entry):
            name, asked = entry.name, self.plan.asked
            with self._workspace.lock:
                data = self.data or self._open_data()
                data.specs[name], data.scalars[name] = spec, value
                if asked and name in asked:
                    self._asked[name] = asked[name]

    def scalars(self, specs: dict[str, Spec], values: Iterable[float]) -> None:
        """As `scalar`, for several that the plan is known to ask for."""
        with self._workspace.lock:
            data = self.data or self._open_data()
            data.specs.update(specs)
            data.scalars.update(zip(specs, values, strict=True))
            if asked := self.plan.asked:
                self._asked.update({name: asked[name] for name in specs if name in asked})

    def probe(self, name: str, value: Any, **details: Any) -> None:
        """Add a probe's number. `details` are as for `Recorder.declare`."""
        entry = self._workspace.reporter.catalog.declare(name, Kind.PROBE, **details)
        self.scalar(entry, float(value))

    def stamp(self, entry: Entry, timestamp: float | None) -> None:
        """Give a value that was just added a time of its own, or with None the step's."""
        with self._workspace.lock:
            data = self.data
            if data is not None and entry.name in data.specs:
                data.timestamps.pop(entry.name, None)
                if timestamp is not None:
                    data.timestamps[entry.name] = timestamp

    def timings(self, values: dict[str, float]) -> None:
        """Take over the profiler's numbers, by their declared names. Every worker stores those."""
        if self._workspace.reporter.scope is not Scope.NOTHING:
            with self._workspace.lock:
                self.times = values if self.times is None else self.times | values

    def statistics(
        self,
        entries: Sequence[Entry],
        specs: Sequence[Spec],
        measured: Sequence[str],
        values: Floats,
    ) -> None:
        """Add statistics that the adapter measured itself, such as inside a graph.

        `measured` must cover `statistics.to_measure` of each entry's requested columns.
        """
        groups: dict[tuple[str, ...], list[int]] = {}
        for row, entry in enumerate(entries):
            request = self.plan.request(entry)
            if request is not None and request.columns is not None:
                groups.setdefault(request.columns, []).append(row)
        with self._workspace.lock:
            for columns, rows in groups.items():
                items = [(entries[row], None, specs[row]) for row in rows]
                self._block_maker(items, tuple(measured), columns)(np.asarray(values)[rows])

    def on_host(
        self, tensors: Sequence[Any], use: Callable[..., None], backend: Backend | None = None
    ) -> None:
        """Copy the tensors now, and call `use(*arrays)` once the step's values have arrived.

        They travel with the step's one transfer. `use` may add to the step.
        """
        backend = backend or self._workspace.backend
        arrays: list[Array] = []

        def deliver(array: Array) -> None:
            arrays.append(array)
            if len(arrays) == len(copies):
                use(*arrays)

        with self._workspace.lock:
            for copy in (copies := backend.snapshot(tensors, fresh_memory)):
                self.expect(copy, deliver, backend)
            if self.finished_at is not None:
                self.send()

    def expect(self, pending: Any, use: _Deliver, backend: Backend | None = None) -> None:
        """Have `use` called with what the backend fetches for this, before the step's commit."""
        with self._workspace.lock:
            self._open_data()
            results, uses = self._pending.setdefault(backend or self._workspace.backend, ([], []))
            results.append(pending)
            uses.append(use)

    def note(self, kind: str, /, **data: Any) -> None:
        """Add a note that is committed with this step, and that rules see with it."""
        with self._workspace.lock:
            self._open_data().notes.append(
                self._workspace.reporter.make_note(kind, data, self.global_step)
            )

    def send(self) -> None:
        """Start its values on their way to the host, so that any thread can commit the step."""
        if self._pending:
            with self._workspace.lock:
                for backend, (results, _) in self._pending.items():
                    try:
                        backend.send(results)
                    except Exception as error:
                        self._workspace.reporter.failed_in_background("sending values", error)

    @property
    def has_arrived(self) -> bool:
        """Whether `drain` would not have to wait for a device."""
        return all(backend.is_ready(x) for backend, (x, _) in self._pending.items())

    def has(self, entry: Entry) -> bool:
        parts = self.sent if self.data is None else [*self.sent, self.data]
        return any(entry.name in part.specs for part in parts)

    def take_if_plain(self) -> Step | None:
        """As `drain`, if all of the step is numbers that are at hand."""
        data = self._open_data() if self.times else self.data
        if data is None or self._pending or self.sent or self.viewer:
            return None
        return self._hand_over(data) if (data.specs or self.times) and data.is_plain else None

    def drain(self, is_whole: bool) -> tuple[Step, list[Array]] | None:
        """Wait for and hand over what was added since the last call, with its buffers."""
        if self.data is None and self.times is None:
            return None
        data = self._open_data()
        try:
            while self._pending:  # a delivery may capture more
                backend = next(iter(self._pending))
                results, uses = self._pending.pop(backend)
                for use, array in zip(uses, backend.fetch(results), strict=True):
                    try:
                        use(array)
                    except Exception as error:
                        self._workspace.reporter.failed_in_background("deriving a value", error)
            if is_whole and self.viewer is not None:
                self.viewer.all_arrived(self)
        finally:
            self.data = None
            self._pending, self.held_bytes = {}, 0
        if len(data.blocks) > 1:
            data.blocks = _last_of_each_name(data.blocks)
        self._hand_over(data)
        return (data, self._buffers) if data.specs or data.notes else None

    def _hand_over(self, data: Step) -> Step:
        times, self.times, self.data = self.times, None, None
        if times is not None:
            data.scalars.update(times)
            data.specs.update(dict.fromkeys(times, FLOAT))
            self._asked.update(dict.fromkeys(times))
        if self.plan.asked is not None:
            data.asked = self._asked
        data.mode, data.mode_step = self.mode, self.mode_step
        data.wall_time = self.ended_at or time.time()
        return data

    def _open_data(self) -> Step:
        if self.data is None:
            reporter = self._workspace.reporter
            self._tensors: dict[str, Array] = {}
            self._buffers: list[Array] = []
            self._asked: dict[str, tuple[str, ...] | None] = {}
            place = self.global_step, self.mode, self.mode_step, 0.0
            origin = reporter.worker_name, reporter.attempt, reporter.catalog.infos
            self.data = Step(*place, *origin, {}, {}, [], self._tensors, [], None, {})
        return self.data

    def _hold(self, specs: dict[str, Spec]) -> Step:
        """Enter tensors in the step, by the plan of this moment: it can change within a step."""
        data = self._open_data()
        data.specs.update(specs)
        if asked := self.plan.asked:
            self._asked.update({name: asked[name] for name in specs if name in asked})
        return data

    def _attempt(self, work: Callable[..., None], items: list[_Item], *arguments: Any) -> None:
        """Run `work` on the batch; if it fails, on each item, so that one costs only itself."""
        try:
            work(items, *arguments)
        except Exception as error:
            if len(items) == 1:
                self._workspace.reporter.skipped(items[0][0], error)
                return
            for item in items:
                self._attempt(work, [item], *arguments)

    def _reduce(self, items: list[_Item], backend: Backend, columns: tuple[str, ...]) -> None:
        if not columns:
            self._block_maker(items, (), ())(np.empty((len(items), 0)))
            return
        measured = _to_measure(columns)
        pending = backend.reduce([tensor for _, tensor, _ in items], measured)
        self.expect(pending, self._block_maker(items, measured, columns), backend)

    def _keep_histograms(self, items: list[_Item], backend: Backend) -> None:
        workspace = self._workspace
        is_last_look = self.ended_at is not None
        place = workspace.reporter.attempt, self.mode, self.mode_step
        if not (is_last_look or workspace.histograms.is_due(*place)):
            return
        try:
            samples = samples_of(items, self.plan, backend)
            if names := list(samples):

                def note(*arrays: Array) -> None:
                    self.note(histograms.NOTE, **histograms.to_note(names, arrays))

                self.on_host(list(samples.values()), note, backend)
        except Exception as error:
            workspace.reporter.failed_in_background("taking histograms", error)

    def _block_maker(
        self, items: list[_Item], measured: tuple[str, ...], columns: tuple[str, ...]
    ) -> _Deliver:
        specs = {entry.name: spec for entry, _, spec in items}
        names = tuple(entry.name for entry, _, _ in items)
        data = self._hold(specs)

        def deliver(values: Array) -> None:
            if set(measured).issuperset(columns):
                matrix = values.take([measured.index(column) for column in columns], axis=1)
                data.blocks.append(Block(names, columns, matrix.astype(np.float64, copy=False)))
                return
            known = dict(zip(measured, values.T, strict=True))
            known["size"] = np.array([math.prod(specs[name].shape) for name in names])
            matrix = np.empty((len(names), len(columns)))
            for index, column in enumerate(columns):
                derived = statistics.derive(column, known)
                if derived is None:
                    raise ValueError(f"{column} does not follow from {measured}")
                matrix[:, index] = derived
            data.blocks.append(Block(names, columns, matrix))

        return deliver

    def _snapshot_within_bound(self, items: list[_Item], backend: Backend) -> None:
        """A step larger than the queue goes to the writer in parts, as it is copied."""
        bound = self._workspace.reporter.settings.queue_bytes // 2
        start, held = 0, self.held_bytes
        for index, (_, _, spec) in enumerate(items):
            size = _size_in_bytes(spec)
            if held and held + size > bound:
                if index > start:
                    self._attempt(self._snapshot, items[start:index], backend)
                self._workspace.stream(self)
                start, held = index, 0
            held += size
        self._attempt(self._snapshot, items[start:], backend)
        self.held_bytes = held

    def _snapshot(self, items: list[_Item], backend: Backend) -> None:
        self._open_data()
        copies = backend.snapshot([tensor for _, tensor, _ in items], self._allocate)
        self._hold({entry.name: spec for entry, _, spec in items})
        results, uses = self._pending.setdefault(backend, ([], []))
        results += copies
        keep = self._tensors.__setitem__
        for entry, _, _ in items:
            is_number = entry.info.kind in NUMBER_KINDS
            uses.append(functools.partial(self._keep_number if is_number else keep, entry.name))

    def _keep_number(self, name: str, array: Array) -> None:
        if self.recorded_loss is not None and name == LOSS:
            return  # it was on its way when `record_loss` was called
        if array.size == 1 and _fits_a_float(array):
            self._open_data().scalars[name] = float(array.reshape(()))
        else:
            self._tensors[name] = array

    def _allocate(self, size: int) -> Array:
        buffer = self._workspace.buffers.take(size)
        self._buffers.append(buffer)
        return buffer


def _last_of_each_name(blocks: list[Block]) -> list[Block]:
    kept: list[Block] = []
    later: set[str] = set()
    for block in reversed(blocks):
        kept.append(block if later.isdisjoint(block.names) else block.without(later))
        later.update(block.names)
    return [block for block in reversed(kept) if block.names]


def _fits_a_float(array: Array) -> bool:
    if array.dtype.kind in "iu":
        return abs(int(array.reshape(()))) <= 2**53
    return array.dtype.kind not in "cUS"
