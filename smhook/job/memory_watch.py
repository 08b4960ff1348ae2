"""Reading the job's memory now and then, off the training thread."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from smhook.capture.recorder import Recorder
from smhook.job.vitals import Vitals
from smhook.profiler.memory import HostMemory
from smhook.rules.finding import Finding
from smhook.rules.profiled.memory import MemoryGrowth
from smhook.rules.registry import chosen
from smhook.rules.trends import Readings, add_note
from smhook.values.names import MEMORY
from smhook.values.step import Note

#: A note follows the last after this share of the time so far, and at the latest after so long.
_SPACING, _MOST_SECS_APART = 0.02, 60.0
#: It comes sooner if memory has taken this share of the room that was left.
_SHARE_OF_ROOM = 0.02
_MOST_NOTES_HELD = 256


class MemoryWatch:
    """Every rank judges its own readings. One that is not the chief stores them only as a leak."""

    def __init__(
        self, recorder: Recorder, vitals: Vitals, act: Callable[[Sequence[Finding]], None]
    ) -> None:
        self._recorder, self._vitals, self._act = recorder, vitals, act
        self._host: HostMemory | None = None
        self._began = self._due = time.monotonic()
        self._step: int | None = None
        #: By kind: the lowest since the last note, and the value that makes the next one due.
        self._floors: dict[str, float] = {}
        self._marks: dict[str, float] = {}
        self._readings: dict[tuple[str, str], Readings] = {}
        self._held: deque[Note] = deque(maxlen=_MOST_NOTES_HELD)
        self._settings: object = None
        self._rule: MemoryGrowth | None = None
        self._has_fired = False

    def tick(self) -> None:
        recorder, now, place = self._recorder, time.monotonic(), self._recorder.place
        if not recorder.settings.health or place.get("global_step", self._step) == self._step:
            return
        self._step = place["global_step"]
        host = self._host = self._host or HostMemory()
        gauges = {"process": (host.used(), math.inf), "container": host.container()}
        gauges["device"] = self._vitals.device_memory()
        read = {kind: each for kind, each in gauges.items() if each is not None}
        has_leapt = any(used > self._marks.get(kind, 0) for kind, (used, _) in read.items())
        for kind, (used, _) in read.items():
            self._floors[kind] = min(used, self._floors.get(kind, used))
        if now < self._due and not has_leapt:
            return
        self._due = now + min(_SPACING * (now - self._began), _MOST_SECS_APART)
        rooms = {kind: room for kind, (_, room) in read.items()}
        rooms["process"] = min(host.room(), rooms.get("container", math.inf))
        data = {key: place[key] for key in ("mode", "step", "global_step")}
        for kind, (used, _) in read.items():
            data[kind] = [int(self._floors.pop(kind)), int(rooms[kind])]
            mark = used + _SHARE_OF_ROOM * max(rooms[kind], 0)
            self._marks[kind] = max(mark, self._marks.get(kind, 0))
        self._take(recorder.make_note(MEMORY, data, self._step))

    def _take(self, note: Note) -> None:
        recorder = self._recorder
        self._held.append(note)
        if not self._has_fired:
            add_note(self._readings, note)
            if recorder.settings is not self._settings:
                self._settings = recorder.settings
                self._rule = chosen(recorder.settings.rules, MemoryGrowth)
            rule = self._rule
            if found := rule and next(rule.near_the_limit(self._readings), None):
                self._has_fired = True
                self._act([found])
        if self._has_fired or recorder.worker.name == recorder.settings.chief_worker:
            while self._held and (sink := recorder.sink) is not None:
                sink.note(self._held.popleft())
