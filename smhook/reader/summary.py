"""What a run holds, in brief."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from smhook._messages import log
from smhook.exceptions import DamagedData
from smhook.format import dtypes
from smhook.model.mode import Mode
from smhook.reader import query
from smhook.reader.setup import setup_of
from smhook.reader.timeline import Timeline
from smhook.reader.trial import Trial
from smhook.values.info import UNKNOWN_SHAPE, Spec, TensorInfo
from smhook.values.step import Note

_MOST_INPUTS = 4
_STATUS = {
    "running": "still running",
    "finished": "finished",
    "exception": "ended by an exception",
    "signal": "ended by a signal",
    "stopped": "stopped by a rule",
    "unknown": "not running; it left no record of its end",
}


def status_text(status: str) -> str:
    return _STATUS.get(status, status)


def summarize(trial: Trial) -> dict[str, Any]:
    """JSON data: status, attempts, steps, tensors, sizes, notices, gaps, damage, last steps."""
    files = trial._run.store.sizes("")
    # A running job adds steps and tensors meanwhile, so all counts come from one look.
    infos, timeline, status = trial.infos(), trial._timeline, trial.status
    modes = dict.fromkeys([Mode.GLOBAL, *Mode])
    by_mode = {mode.name: timeline.numbers(mode)[timeline.in_mode(mode)].tolist() for mode in modes}
    return {
        "path": trial.path,
        "status": status,
        "status_text": status_text(status),
        "running": status == "running",
        "training": trial.training,
        "training_count": len(trial._run.trainings),
        "attempts": [asdict(attempt) for attempt in trial.attempts()],
        "workers": trial.workers(),
        "setup": setup_of(timeline),
        "steps": {
            mode: {"count": len(steps), "first": steps[0], "last": steps[-1]}
            for mode, steps in by_mode.items()
            if steps
        },
        "incomplete_steps": int(timeline.in_mode(Mode.GLOBAL, True).sum()) - len(by_mode["GLOBAL"]),
        "files": len(files),
        "bytes": sum(files.values()),
        "tensors": _tensors(timeline, infos),
        "notices": list(dict.fromkeys(str(x.data.get("message")) for x in trial.notes("notice"))),
        "gaps": [_gap_text(note.data) for note in trial.notes("gap")],
        "damage": trial.damage,
        "last_steps": [line for note in trial.notes("last_step") for line in _last_step_text(note)],
    }


def _gap_text(gap: Mapping[str, Any]) -> str:
    lost = "lost their whole tensors" if gap.get("lost") == "tensors" else "were lost"
    span = f"from {gap.get('first')} to {gap.get('last')}"
    return f"{gap.get('count')} steps {span} {lost}: {gap.get('cause')}"


def _last_step_text(note: Note) -> Iterator[str]:
    """What an adapter saw of the step in which an exception ended the job."""
    data = note.data
    where = f"{data.get('mode')} step {data.get('step')}, {data.get('phase')}"
    layer = f" of {data['layer']} ({data.get('layer_type')})" if data.get("layer") else ""
    yield f"Attempt {note.attempt}, {note.worker}, {where}{layer}: {data.get('exception')}"
    for each in data.get("inputs", ())[:_MOST_INPUTS]:
        yield f"  input {each['name']}: {each['dtype']} {each['shape']} on {each['device']}"
    for frame in data.get("traceback", ())[-1:]:
        yield f"  raised at {frame}"


def _tensors(timeline: Timeline, infos: Sequence[TensorInfo]) -> list[dict[str, Any]]:
    uses = _uses(timeline)
    last_steps = np.unique([use["last"] for use in uses.values()]).astype(np.int64)
    specs: dict[str, Spec] = {}
    try:
        for step in query.steps(timeline, last_steps, None):
            specs |= step.specs
    except DamagedData as error:
        log.warning("smhook: %s", error)
    tensors = []
    for info in infos:
        use, spec = uses[info.name], specs.get(info.name)
        whole_bytes = use["whole"] * dtypes.size_in_bytes(spec) if spec else 0
        tensors.append(
            {
                "name": info.name,
                "kind": info.kind.value,
                "layer": info.layer,
                "dtype": spec and spec.dtype,
                "shape": list(spec.shape) if spec and spec.shape != UNKNOWN_SHAPE else None,
                "stored": [form for form in _FORMS if use[form]],
                "steps": use["steps"],
                "bytes": whole_bytes + 8 * use["numbers"],
            }
        )
    return tensors


_FORMS = ("scalar", "whole", "statistics", "shape")


def _uses(timeline: Timeline) -> dict[str, Counter[str]]:
    """For each tensor, at how many steps it has each form, by the worker with most of them."""
    by_worker: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for view in timeline.views:
        uses, newest_first = by_worker[view.journal.worker], view.rows["layout"][::-1]
        found = np.unique(newest_first, return_index=True, return_counts=True)
        for number, from_end, count in zip(*(part.tolist() for part in found), strict=True):
            layout = view.journal.layouts[number]
            for name in layout.scalars:
                uses[name].update(scalar=count, numbers=count)
            for name in layout.whole:
                uses[name].update(whole=count)
            for names, columns in layout.blocks:
                form = "statistics" if columns else "shape"
                for name in names:
                    uses[name].update({form: count, "numbers": count * len(columns)})
            for name in set(layout.names):
                uses[name]["steps"] += count
                uses[name]["last"] = max(uses[name]["last"], int(view.global_steps[-1 - from_end]))
    every = itertools.chain.from_iterable(uses.items() for uses in by_worker.values())
    return dict(sorted(every, key=lambda pair: pair[1]["steps"]))
