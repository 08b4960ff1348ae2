"""What ci/fuzz drives: any bytes, read as a part of a run, give values or smhook's own errors.

Checksums would stop nearly every mutation at the door, so most targets frame their input first.
"""

import contextlib
import functools
import re
import tempfile
from pathlib import Path

import numpy as np

import smhook
from smhook.exceptions import SMHookError
from smhook.format import events, frames, paths
from smhook.reader.run import Run
from smhook.reader.smdebug.records import CONSTANT_CHECKSUM
from smhook.reader.trial import Trial
from smhook.reader.verification import verify
from smhook.storage import Store, open_store
from smhook.values.info import Kind, Shard
from tests.helpers import record, saving_all

RAW, RECORD, INDEX, TENSOR, SMDEBUG_FILE, SMDEBUG_RECORD = range(6)
PARSERS = {
    "record": (RAW, RECORD, TENSOR),
    "index": (INDEX,),
    "smdebug": (SMDEBUG_FILE, SMDEBUG_RECORD),
}


class MemoryStore(Store):
    url = location = "fuzzed"

    def __init__(self, files):
        self.files = files

    def sizes(self, folder, prefix=""):
        start = f"{folder}/{prefix}"
        return {path: len(x) for path, x in self.files.items() if path.startswith(start)}

    def read(self, path, start=0, end=None):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path][start:end]

    def put(self, path, data):
        self.files[path] = data

    def delete(self, paths):
        for path in paths:
            self.files.pop(path, None)

    def check_writable(self, must_delete=False):
        pass


@functools.cache
def sample():
    """A small run's files, and the paths of its steps, its index and its tensors."""
    both = smhook.ReductionConfig(reductions=["max", "std"], save_raw_tensor=True)
    with tempfile.TemporaryDirectory() as folder:
        with saving_all(folder, reduction_config=both, rules=[]) as hook:
            hook.recorder.declare("part", Kind.WEIGHT, shard=Shard((0,), (2,)))
            for mode in (smhook.modes.TRAIN, smhook.modes.EVAL):
                values = {"w": np.eye(2), "part": np.ones(2), "text": np.array(["a", "bc"])}
                record(hook, values | {"loss": np.float32(1)}, mode)
        store = open_store(folder)
        files = {path: store.read(path) for path in store.sizes("")}
    steps, index, tensors = sorted(
        filter(paths.parse_segment, files), key=lambda x: (x[0], -len(x))
    )
    return files, steps, index, tensors


@functools.cache
def _parts():
    """The sample's distinct step-stream records, as step, tag and content; its index's payloads."""
    files, steps, index, _ = sample()
    parsed = [events.parse(payload) for payload in frames.payloads(files[steps])]
    found = [(event.step, value.tag, value.tensor.tensor_content) for event, value in parsed]
    return list(dict.fromkeys(found)), [bytes(part) for part in frames.payloads(files[index])]


@functools.cache
def _smdebug_runs():
    """The first step of a run of whole tensors and of one of reductions, in order of path."""
    runs = []
    for name in ("mxnet", "torch_reductions"):
        store = open_store(Path(__file__).parent.parent / "smdebug_runs" / name / "run")
        first = sorted(x for x in store.sizes("") if not re.search("[1-9][0-9]*_worker", x))
        runs.append({path: store.read(path) for path in first})
    return runs


@functools.cache
def _smdebug_parts(target):
    """What a target can replace: a run, one of its files, and a stretch of that."""
    parts = []
    for run in _smdebug_runs():
        for path, data in run.items():
            if target == SMDEBUG_FILE:
                parts.append((run, path, 0, len(data)))
            elif path.endswith(".tfevents"):
                found = list(frames.scan(data, CONSTANT_CHECKSUM))
                parts += [(run, path, a + frames.HEAD, b - 4) for a, b, _ in found[:3] + found[-3:]]
    return parts


def seeds():
    (files, steps, _, tensors), (stream, index) = sample(), _parts()
    return [
        *[
            bytes([target, place | unindexed]) + run[path][start:end]
            for target in PARSERS["smdebug"]
            for place, (run, path, start, end) in enumerate(_smdebug_parts(target))
            for unindexed in (0, 128)
        ],
        bytes([RAW, 0]) + files[steps][-700:],
        *[bytes([RECORD, place]) + content for place, (_, _, content) in enumerate(stream)],
        *[bytes([INDEX, place]) + part for place, part in enumerate(index)],
        *[bytes([TENSOR, 0]) + bytes(part) for part in frames.payloads(files[tensors])[:3]],
    ]


def check(data):
    """The first byte chooses a target, and the second a part of it. The rest replaces that part."""
    (files, steps, index_path, _), (stream, index) = sample(), map(list, _parts())
    files, (target, place), body = dict(files), data[:2].ljust(2, b"\0"), data[2:]
    target %= 6
    if target in PARSERS["smdebug"]:
        _read_everything(MemoryStore(_changed_smdebug_run(target, place, body)))
        return
    if target == TENSOR:
        with contextlib.suppress(ValueError):
            events.decode_tensor([events.parse(body)[1].tensor])
        return
    del files[index_path]
    if target == RAW:
        files[steps] = files[steps][:-700] + body
    elif target == RECORD:
        place %= len(stream)
        stream[place] = (*stream[place][:2], body)
        files[steps] = b"".join(events.encode_bytes(events.stamp(1.0, n), *x) for n, *x in stream)
    else:
        index[place % len(index)] = body
        files[index_path] = b"".join(map(frames.frame, index))
    _read_everything(MemoryStore(files))


def _changed_smdebug_run(target, place, body):
    """The top bit of `place` takes the index away, so that the event file is scanned."""
    parts = _smdebug_parts(target)
    run, path, start, end = parts[place % 128 % len(parts)]
    files = {x: data for x, data in run.items() if place < 128 or not x.startswith("index/")}
    if target == SMDEBUG_RECORD:
        start, body = start - frames.HEAD, frames.frame(body)[:-4]
    return files | {path: run[path][:start] + body + run[path][end:]}


def _read_everything(store):
    trial = Trial(Run(store), "fuzzed")
    questions = [trial.attempts, trial.notes, trial.collections, trial.modes, trial.infos]
    questions.append(lambda: [step.global_step for step in trial.iter_steps()])
    for tensor in map(trial.tensor, trial.tensor_names()):
        questions += [tensor.values, functools.partial(tensor.series, "max")]
        for step in trial.steps(show_incomplete_steps=True)[:1]:
            questions += [functools.partial(x, step) for x in (tensor.value, tensor.shape)]
    for question in questions:
        with contextlib.suppress(SMHookError):
            question()
    verify(store, repair=True)
