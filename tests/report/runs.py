"""Small runs for the report's tests, made without a framework."""

import os
from pathlib import Path

import numpy as np

import smhook
from smhook.adapter import Kind, Spec
from smhook.probes import SpikeProbe, carrying_rows
from smhook.values.statistics import HEALTH
from tests.helpers import record

HOSTILE = '</script><img src=x onerror="window.hacked=1"><a href="#x">{{7*7}}</a>'
_SCALES = {Kind.WEIGHT: 1, Kind.GRADIENT: 0.1, Kind.UPDATE: 0.001, Kind.OUTPUT: 1}
_OF_A_NORMAL = np.array([-4, 4, 0.01, 1, 10, 0.8, 0, 0, 0])


def train(out_dir, nan_from=None, layers=("first", "second"), **arguments):
    random = np.random.default_rng(0)
    with smhook.BaseHook(out_dir, rules=False, **arguments) as hook:
        for number in range(60):
            is_nan = nan_from is not None and number >= nan_from
            record(hook, {"loss": np.nan if is_nan else 1 / (number + 1)})
            for entry in declare(hook, layers):
                kind = entry.info.kind
                scale = np.nan if is_nan and kind is Kind.GRADIENT else _SCALES[kind]
                hook.recorder.step.capture([entry], [scale * random.normal(size=100)])
    return out_dir


def declare(hook, layers):
    return [
        hook.recorder.declare(
            layer if kind is Kind.WEIGHT else f"{kind}/{layer}",
            kind,
            layer=layer,
            order=order,
            source=layer if kind in (Kind.GRADIENT, Kind.UPDATE) else None,
        )
        for order, layer in enumerate(layers)
        for kind in _SCALES
    ]


def step(hook, loss, entries=(), scale=1.0, mode=smhook.modes.TRAIN):
    """One step with a loss, and the statistics of these entries."""
    opened = hook.recorder.begin_step(mode)
    opened.scalar(hook.recorder.declare("loss", Kind.LOSS), loss)
    if entries and opened.plan.health_due:
        scales = scale * np.array([_SCALES[entry.info.kind] for entry in entries])
        specs = [Spec("float32", (100,))] * len(entries)
        opened.statistics(entries, specs, HEALTH, np.outer(scales, _OF_A_NORMAL))
    return opened


def commit(hook):
    hook.recorder.finish_step()
    hook.flush()


def with_losses(out_dir, losses, layers=(), scale=1.0, **arguments):
    with smhook.BaseHook(out_dir, rules=False, **arguments) as hook:
        entries = declare(hook, layers)
        for loss in losses:
            step(hook, loss, entries, scale)
    return out_dir


def falling(count):
    return (1 / np.arange(1, count + 1)).tolist()


def blocks(count):
    parts = ("norm", "attention.query", "attention.out", "mlp.0", "mlp.1")
    return ["embed", *(f"blocks.{n}.{part}" for n in range(count) for part in parts), "head"]


def zero_some_bytes(run, stream, share=0.5):
    with next(Path(run, stream).glob("*/*.tfrecord")).open("r+b") as file:
        file.seek(int(share * os.fstat(file.fileno()).st_size))
        file.write(bytes(2000))


def spiking(hook, layers=("first", "second"), at=60):
    """Steps on which rows 1 and 5 go bad, and the last layer's gradient rises two steps before."""
    probe, random = SpikeProbe(hook.recorder, lambda name: (name, name)), np.random.default_rng(0)
    for number in range(at + 3):
        rows = random.normal(2 + 3 * 0.8**number, 0.1, 8)
        rows[[1, 5]] += (number == at) * np.array([6, 7])
        norms = random.uniform(0.9, 1.1, len(layers)) * (3 if number == at else 1)
        norms[-1] *= 5 if at - 2 <= number <= at else 1
        opened = step(hook, rows.mean())
        probe.norms(opened, layers, norms)
        if jump := probe.loss(opened, rows.mean()):
            found = carrying_rows(rows, np.ones(8), jump)
            found["worst"] = [row | {"index": 480 + row["row"]} for row in found["worst"]]
            probe.batch(opened, micro_batches=1, rows=found)
