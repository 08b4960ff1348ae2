"""CPU time of the default rules: on a step inside the job, and for `check` on a long run.

python benchmarks/rules_cost.py [STEPS] [TENSORS]

The run has statistics on every 25th step. The exit status is 1 if `check` takes over 15 s, which
is all that a report, with its findings, may take.
"""

import sys
import tempfile
import time

import numpy as np

import smhook
from smhook.rules.engine import Engine
from smhook.rules.registry import choose
from smhook.values.info import Kind, Spec
from smhook.values.statistics import HEALTH, measure

MOST_SECS = 15


def write_run(out_dir: str, steps: int, tensors: int) -> None:
    """A healthy run as `health` stores it: weights, gradients, updates and outputs."""
    random = np.random.default_rng(0)
    roles = (
        *((Kind.WEIGHT, "", 0.1), (Kind.GRADIENT, "gradient/", 1e-2)),
        *((Kind.UPDATE, "update/", 1e-4), (Kind.OUTPUT, "output/", 1.0)),
    )
    with smhook.BaseHook(out_dir, rules=False) as hook:
        every_25 = smhook.SaveConfig(save_interval=25, save_steps=range(10))
        hook.get_collection("health").save_config = every_25
        recorder, entries, rows = hook.recorder, [], []
        for layer in range(tensors // len(roles)):
            for kind, prefix, scale in roles:
                place = {"layer": f"fc{layer}", "layer_type": "Linear", "order": layer}
                entries.append(recorder.declare(f"{prefix}fc{layer}.weight", kind, **place))
                rows.append(measure(random.normal(0, scale, (32, 32)), HEALTH))
        specs, values = [Spec("float32", (32, 32))] * len(entries), np.array(rows)
        loss = recorder.declare("loss", Kind.LOSS)
        for number, noise in enumerate(random.lognormal(0, 0.1, steps).tolist()):
            step = recorder.begin_step(smhook.modes.TRAIN)
            step.scalar(loss, noise * (0.5 + 200 / (100 + number)))
            if step.plan.health_due:
                step.statistics(entries, specs, HEALTH, values)


def main(steps: int = 100_000, tensors: int = 1000) -> int:
    with tempfile.TemporaryDirectory() as out_dir:
        write_run(out_dir, steps, tensors)
        began = time.process_time()
        result = smhook.check(out_dir)
        seconds = time.process_time() - began
        print(f"check, {steps} steps by {tensors} tensors: {seconds:.1f} s")
        print(f"    {len(result.findings)} findings, {len(result.passed)} rules passed")

        engine, spent = Engine(choose()), {False: [], True: []}
        engine.begin(0)
        for step in smhook.create_trial(out_dir, range_steps=(0, 5000)).iter_steps():
            began = time.thread_time()
            engine.observe(step)
            spent[bool(step.blocks)].append(time.thread_time() - began)
        print(f"a step with only its loss: {1e6 * np.mean(spent[False]):.1f} us")
        print(f"a step with statistics: {1e6 * np.median(spent[True]):.0f} us")
    return int(seconds > MOST_SECS)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
