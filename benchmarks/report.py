"""Time and size of the report of a long run: python benchmarks/report.py

The run is synthetic: the loss on every step, and statistics of every tensor on every 25th, which
is four times as often as by default. The exit status is 1 above 15 s or 15 MB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import smhook
from smhook.adapter import Kind, Spec
from smhook.values.statistics import HEALTH

MOST_SECS, MOST_MB = 15, 15
SCALES = {Kind.WEIGHT: 0.05, Kind.GRADIENT: 0.01, Kind.UPDATE: 1e-4, Kind.OUTPUT: 1.0}


def write_run(folder: str, steps: int, tensors: int) -> None:
    random = np.random.default_rng(0)
    with smhook.BaseHook(folder, rules=False) as hook:
        every_25 = smhook.SaveConfig(save_interval=25, save_steps=range(10))
        hook.get_collection("health").save_config = every_25
        recorder = hook.recorder
        loss, entries = recorder.declare("loss", Kind.LOSS), []
        for order in range(tensors // len(SCALES)):
            for kind in SCALES:
                source = f"weight/{order}" if kind in (Kind.GRADIENT, Kind.UPDATE) else None
                details = {"layer": f"layer{order}", "order": order, "source": source}
                entries.append(recorder.declare(f"{kind}/{order}", kind, **details))
        specs = [Spec("float32", (100, 100))] * len(entries)
        scales = np.array([SCALES[entry.info.kind] for entry in entries])
        of_a_normal = np.array([-4, 4, 0.01, 1, 100, 0.8, 0, 0, 0])
        for number in range(steps):
            step = recorder.begin_step(smhook.modes.TRAIN)
            step.scalar(loss, 0.1 + 3 / (1 + number / 1000) + 0.01 * random.normal())
            if step.plan.health_due:
                spread = scales * random.lognormal(0, 0.05, len(entries))
                step.statistics(entries, specs, HEALTH, np.outer(spread, of_a_normal))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--tensors", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, output = os.path.join(folder, "run"), os.path.join(folder, "report.html")
        write_run(run, options.steps, options.tensors)
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "smhook", "report", run, "-o", output], check=True)
        seconds, megabytes = time.perf_counter() - began, os.path.getsize(output) / 1e6
    print(f"{options.steps} steps, {options.tensors} tensors: {seconds:.1f} s, {megabytes:.1f} MB")
    return int(seconds > MOST_SECS or megabytes > MOST_MB)


if __name__ == "__main__":
    sys.exit(main())
