"""TensorBoard's view of a run, a folder for each mode. It takes the steps as they come."""

import html
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smhook.format import frames
from smhook.model.mode import Mode
from smhook.values.info import TensorInfo
from smhook.values.step import Step
from smhook.writer import board_values
from smhook.writer.board_values import Value
from smhook.writer.destination import Destination
from smhook.writer.segments import SegmentWriter

_SEGMENT_BYTES = 256 << 20
_TRAINING = (Mode.TRAIN, Mode.GLOBAL)
#: After so many steps with no training, a job is taken to be one that only evaluates.
_MOST_STEPS_BEFORE_TRAINING = 1000

#: A folder's mode and worker.
_Folder = tuple[Mode, str]


@dataclass
class _Evaluation:
    """The steps of another mode since the last training step."""

    at: int
    wall_time: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    #: Until there has been any training: each step's number, time and values.
    steps: list[tuple[int, float, list[tuple[str, float]]]] = field(default_factory=list)


@dataclass
class _Worker:
    done: dict[Mode, int] = field(default_factory=dict)
    weight_norms: dict[str, float] = field(default_factory=dict)
    evaluations: dict[Mode, _Evaluation] = field(default_factory=dict)
    only_evaluates: bool = False


class TensorBoardExport:
    def __init__(
        self,
        destination: Destination,
        folder: str,
        wants_histogram: Callable[[TensorInfo], bool],
        name_workers: bool,
        more: Sequence[str] = (),
    ) -> None:
        """Tensors that match a pattern in `more` get a curve for each of their statistics."""
        # Imported late: any part of tensorboardX imports torch, where that is installed.
        from tensorboardX.proto import event_pb2

        self._event = event_pb2.Event
        self._destination = destination
        self._folder = f"{folder}/" if folder else ""
        self._wants_histogram = wants_histogram
        self._name_workers = name_workers
        self._more = more
        self._file = f"events.out.tfevents.{int(time.time())}.smhook-{secrets.token_hex(4)}"
        self._streams: dict[str, SegmentWriter] = {}
        self._workers: dict[str, _Worker] = {}

    def add(self, step: Step) -> None:
        worker, own = self._workers.setdefault(step.worker, _Worker()), (step.mode, step.worker)
        curves = list(board_values.curves(step, self._more))
        if step.mode in _TRAINING:
            self._end_evaluations(step.worker)
            training, at = own, step.mode_step
            for tag, value in (x for x in curves if x[0] in step.timestamps):
                self._write(own, at, step.timestamps[tag], [(tag, value)])
            self._write(own, at, step.wall_time, (x for x in curves if x[0] not in step.timestamps))
        else:
            # The last training step may not have been saved, so the other modes' are counted off.
            worker.done[step.mode] = step.mode_step + 1
            trained = step.global_step + 1 - sum(worker.done.values())
            training, at = (Mode.TRAIN, step.worker), max(trained - 1, 0)
            self._evaluated(worker, step, trained, curves)
        # The last look at the weights may be filed under an evaluation's step.
        of_layers = board_values.of_layers(step, worker.weight_norms)
        sampled = board_values.sampled(step, self._wants_histogram)
        self._write(training, at, step.wall_time, [*of_layers, *sampled])
        whole = board_values.whole(step, self._wants_histogram)
        self._write(own, step.mode_step, step.wall_time, whole)

    def add_finding(self, finding: Mapping[str, Any]) -> None:
        """One in the form of `Finding.to_json`. TensorBoard reads its text as Markdown."""
        layer = f" in {finding['layer']}" if finding["layer"] else ""
        heading = f"{finding['severity']}: {finding['rule']}{layer}"
        lines = (heading, finding["message"], f"Try: {finding['advice']}")
        text = "\n\n".join(html.escape(re.sub(r"([\\`*_\[\]])", r"\\\1", x), False) for x in lines)
        value = {
            "tag": f"findings/{finding['rule']}",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")]},
        }
        folder = Mode[finding["mode"]], finding["worker"]
        self._append(folder, finding["step"], time.time(), [value])

    def finish(self) -> None:
        for name, worker in self._workers.items():
            worker.only_evaluates |= any(each.steps for each in worker.evaluations.values())
            self._end_evaluations(name)

    def _evaluated(
        self, worker: _Worker, step: Step, trained: int, curves: list[tuple[str, float]]
    ) -> None:
        at = max(trained - 1, 0)
        worker.only_evaluates &= not trained
        if any(each.at != at for each in worker.evaluations.values()):
            self._end_evaluations(step.worker)
        evaluation = worker.evaluations.setdefault(step.mode, _Evaluation(at))
        evaluation.wall_time = step.wall_time
        for tag, value in curves:
            evaluation.sums[tag] = evaluation.sums.get(tag, 0.0) + value
            evaluation.counts[tag] += 1
        if not trained:
            evaluation.steps.append((step.mode_step, step.wall_time, curves))
            worker.only_evaluates |= len(evaluation.steps) > _MOST_STEPS_BEFORE_TRAINING
        if worker.only_evaluates:
            self._end_evaluations(step.worker)

    def _end_evaluations(self, name: str) -> None:
        worker = self._workers[name]
        while worker.evaluations:
            mode, each = worker.evaluations.popitem()
            means = [(tag, total / each.counts[tag]) for tag, total in each.sums.items()]
            for point in (
                each.steps if worker.only_evaluates else [(each.at, each.wall_time, means)]
            ):
                self._write((mode, name), *point)

    def _write(self, folder: _Folder, step: int, wall_time: float, values: Iterable[Value]) -> None:
        with np.errstate(over="ignore"):
            fields = [
                {"tag": tag, "histo": x}
                if isinstance(x, dict)
                else {"tag": tag, "simple_value": float(np.float32(x))}
                for tag, x in values
            ]
        if fields:
            self._append(folder, step, wall_time, fields)

    def _append(self, folder: _Folder, step: int, wall_time: float, values: list[Any]) -> None:
        run = folder[0].name
        if self._name_workers:  # smdebug's can be devices, such as "/replica:0/task:0"
            run += "/" + re.sub(r"[^\w-]", "_", folder[1])
        if run not in self._streams:
            prefix = f"{self._folder}{run}/{self._file}"
            self._streams[run] = self._destination.stream(
                lambda start: f"{prefix}.{start:016}", _SEGMENT_BYTES
            )
        event = self._event(wall_time=wall_time, step=step, summary={"value": values})
        self._destination.append(self._streams[run], [frames.frame(event.SerializeToString())])
