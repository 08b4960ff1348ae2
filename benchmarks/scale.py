"""How writing and reading grow with the steps and with the tensors.

    python benchmarks/scale.py [--steps 1000000]

The hook records a loss on every step, and statistics on every 25th. Each measurement
has a process of its own. The exit status is 1 if a claim fails.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import smhook
from smhook.values.info import Kind

MOST_GROWTH = 12  # for ten times the size
MOST_OPEN_SECS, MOST_OPEN_MB, MOST_WRITER_GROWTH_MB = 2.0, 500, 20


def write(run, steps, tensors):
    """CPU seconds, and resident megabytes after each tenth of the steps."""
    logging.getLogger("smhook").setLevel(logging.ERROR)
    chance = np.random.default_rng(0)
    weights, losses = list(chance.normal(size=(tensors, 16))), chance.uniform(1, 1.1, 1000)
    began, resident = time.process_time(), []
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
                step.capture(entries, weights)
            if (number + 1) % (steps // 10) == 0:
                resident.append(psutil.Process().memory_info().rss / 1e6)
    return time.process_time() - began, resident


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


def measure(steps, tensors):
    with tempfile.TemporaryDirectory() as run:
        writing, resident = alone(write, run, steps, tensors)
        curves = [("loss", "mean", steps), ("w0", "std", steps // 25)]
        loss, statistic = (min(alone(read, run, *curve) for _ in range(3)) for curve in curves)
    print(
        f"{steps:>9,} steps, {tensors:>4} tensors: write {writing:6.2f} s of CPU, "
        f"{resident[0]:.0f} to {resident[-1]:.0f} MB; open and read the loss {loss[0]:.3f} s, "
        f"{loss[1]:.0f} MB; a statistic {statistic[0]:.3f} s, {statistic[1]:.0f} MB",
        flush=True,
    )
    return np.array([writing, loss[0], statistic[0]]), resident, max(loss[1], statistic[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    short, (long, resident, peak) = measure(steps // 10, 20)[0], measure(steps, 20)
    narrow, wide = (measure(max(steps // 200, 250), tensors)[0] for tensors in (200, 2000))
    claims = [
        ("the writer's growth in MB", max(resident) - resident[0], MOST_WRITER_GROWTH_MB),
        ("seconds to open and read a curve", max(long[1:]), MOST_OPEN_SECS),
        ("MB to open and read a curve", peak, MOST_OPEN_MB),
        ("cost of ten times the steps", max(long / short), MOST_GROWTH),
        ("cost of ten times the tensors", max(wide / narrow), MOST_GROWTH),
    ]
    for claim, value, limit in claims:
        print(f"{claim}: {value:.2f} (at most {limit}: {'holds' if value <= limit else 'FAILS'})")
    sys.exit(any(value > limit for _, value, limit in claims))


if __name__ == "__main__":
    main()
