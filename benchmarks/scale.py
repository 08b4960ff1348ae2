"""How writing and reading grow with the steps and with the tensors.

    python benchmarks/scale.py [--steps 1000000]

The hook, with its rules, records a loss on every step and statistics on every 25th. A run and one
of ten times its size are written in turns, and read in turns, each by a process of its own. The
exit status is 1 if a claim fails.
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from turns import compare, two_processes

import smhook
from smhook.values import statistics
from smhook.values.info import Kind, Spec
from smhook.values.statistics import HEALTH

TURNS, READINGS = 100, 2
MOST_GROWTH = 12  # for ten times the size
MOST_OPEN_SECS, MOST_OPEN_MB, MOST_WRITER_GROWTH_MB = 2.0, 500, 20


def write(run, steps, tensors, each_turn):
    """Resident megabytes after each tenth of the steps."""
    logging.getLogger("smhook").setLevel(logging.ERROR)
    chance = np.random.default_rng(0)
    values = np.array([statistics.measure(x, HEALTH) for x in chance.normal(size=(tensors, 16))])
    specs, losses = [Spec("float64", (16,))] * tensors, chance.uniform(1, 1.1, 1000).tolist()
    resident = []
    with smhook.BaseHook(run) as hook:
        every_25 = smhook.SaveConfig(save_interval=25, save_steps=range(10))
        hook.get_collection("health").save_config = every_25
        recorder = hook.recorder
        entries = [recorder.declare(f"w{n}", Kind.WEIGHT) for n in range(tensors)]
        loss = recorder.declare("loss", Kind.LOSS)
        for number in range(steps):
            step = recorder.begin_step(smhook.modes.TRAIN)
            step.scalar(loss, losses[number % 1000] / (1 + number / 1000))
            if step.plan.request(entries[0]):
                step.statistics(entries, specs, HEALTH, values)
            if (number + 1) * TURNS // steps > number * TURNS // steps:
                each_turn()
            if (number + 1) % (steps // 10) == 0:
                resident.append(psutil.Process().memory_info().rss / 1e6)
    return resident


@contextlib.contextmanager
def prepared(folder, sizes):
    def job(turns, is_large):
        resident = write(folder / str(is_large), *sizes[is_large], turns.each_step)
        np.save(folder / f"{is_large}.npy", resident)

    yield job


def read(run, name, statistic, at_least):
    """Seconds to open the run and get one curve, and the process's peak megabytes."""
    began = time.perf_counter()
    curve = smhook.create_trial(run).tensor(name).series(statistic)
    seconds = time.perf_counter() - began
    assert len(curve.values) >= at_least and np.isfinite(curve.values).all()
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(*sizes):
    """Of two runs, each as steps and tensors: how many times the cost the second has at worst.

    Also the second's resident megabytes as it is written, and its readings' seconds and megabytes.
    """
    with tempfile.TemporaryDirectory() as name, two_processes() as pool:
        folder = Path(name)
        cost = compare(pool, functools.partial(prepared, folder, sizes), 1, steps_in_a_turn=1)
        resident = np.load(folder / "True.npy")
        readings = [
            alone(read, folder / str(is_large), name, statistic, sizes[is_large][0] // interval)
            for _ in range(READINGS)
            for name, statistic, interval in (("loss", "mean", 1), ("w0", "std", 25))
            for is_large in (False, True)
        ]
    # Each by curve, and then by run.
    seconds, megabytes = np.reshape(readings, (READINGS, 2, 2, 2)).min(axis=0).transpose(2, 0, 1)
    print(
        f"{sizes[1][0]:>9,} steps, {sizes[1][1]:>4} tensors: written in {1 + cost.share.cpu:.1f} "
        f"times the CPU time of a tenth, {resident[0]:.0f} to {resident[-1]:.0f} MB; open and read "
        f"the loss {seconds[0, 1]:.3f} s, {megabytes[0, 1]:.0f} MB; "
        f"a statistic {seconds[1, 1]:.3f} s, {megabytes[1, 1]:.0f} MB",
        flush=True,
    )
    growth = max(1 + cost.share.cpu, *(seconds[:, 1] / seconds[:, 0]))
    return growth, resident, seconds[:, 1].max(), megabytes[:, 1].max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    longer, resident, seconds, peak = measure((steps // 10, 20), (steps, 20))
    wider = measure(*((max(steps // 200, 250), tensors) for tensors in (200, 2000)))[0]
    claims = [
        ("the writer's growth in MB", max(resident) - resident[0], MOST_WRITER_GROWTH_MB),
        ("seconds to open and read a curve", seconds, MOST_OPEN_SECS),
        ("MB to open and read a curve", peak, MOST_OPEN_MB),
        ("cost of ten times the steps", longer, MOST_GROWTH),
        ("cost of ten times the tensors", wider, MOST_GROWTH),
    ]
    for claim, value, limit in claims:
        print(f"{claim}: {value:.2f} (at most {limit}: {'holds' if value <= limit else 'FAILS'})")
    sys.exit(any(value > limit for _, value, limit in claims))


if __name__ == "__main__":
    main()
