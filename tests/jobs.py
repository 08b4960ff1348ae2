"""A training job without a framework, as a real process whose every value can be checked."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import smhook
from smhook.cluster.worker import Worker
from tests.helpers import record

ROOT = Path(__file__).parent.parent


def expected(step, tag=0, rank=0, size=8):
    return np.arange(size, dtype=np.float64) + step + 1e6 * rank + 1e9 * tag


def train(hook, steps, tag=0, size=8):
    """Each step has a tensor `w`, and a loss that is the job's `tag`."""
    recorder = hook.recorder
    recorder.ensure_started()
    for _ in range(steps):
        w = expected(recorder.position.global_step, tag, recorder.worker.rank or 0, size)
        record(hook, {"w": w, "loss": np.float64(tag)})


def assert_holds(out_dir, steps, size=8):
    """The run has exactly the steps that `train` made, with the right values."""
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.damage) == (list(range(steps)), [])
    values = trial.tensor("w").values()
    np.testing.assert_array_equal(
        list(values.values()), [expected(n, size=size) for n in range(steps)]
    )
    return trial


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def tags(trial, worker=None):
    return trial.tensor("loss").series(worker=worker).values.tolist()


def starts(trial):
    return [attempt.first_step for attempt in trial.attempts()]


def start_job(out_dir, env=None, **job):
    """Run `_main(out_dir, **job)` in a new process."""
    command = [sys.executable, "-m", "tests.jobs", json.dumps({"out_dir": out_dir, **job})]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | (env or {}), text=True, **pipes)


def finish(*jobs, status=0):
    """For each job, the attempt and first step of each of its fits."""
    said = []
    for job in jobs:
        output, errors = job.communicate(timeout=300)
        assert job.returncode == status and (status == 1 or "Traceback" not in errors), errors
        said.append([tuple(json.loads(line)) for line in output.splitlines()])
    return said


def run_job(out_dir, status=0, **job):
    return finish(start_job(out_dir, **job), status=status)[0]


def _main(steps, tag=0, fits=1, resume_at=None, in_group=None, linger=0, end="close", **arguments):
    class Hook(smhook.BaseHook):
        def _framework_worker(self):
            return in_group and Worker(*in_group, "a framework")

    arguments.setdefault("resume", True)
    if arguments.pop("is_held", False):
        print("held", flush=True)
        sys.stdin.readline()
    for _ in range(fits):
        hook = Hook(save_all=True, save_config=smhook.SaveConfig(save_interval=1), **arguments)
        if resume_at is not None:
            hook.load_state_dict({"steps": {"global_step": resume_at, "TRAIN": resume_at}})
        train(hook, steps, tag)
        recorder = hook.recorder
        print(json.dumps([recorder.attempt, recorder.position.global_step - steps]), flush=True)
    time.sleep(linger)
    if end == "wait":
        sys.stdin.readline()
    elif end in ("more", "more, flushed"):
        for _ in range(int(sys.stdin.readline())):
            train(hook, 1)
            assert end == "more" or hook.flush()
    elif end == "more, then wait":
        train(hook, int(sys.stdin.readline()))
        print(hook.flush(3), flush=True)
        sys.stdin.readline()
    elif end == "SIGKILL":
        assert hook.flush()
        signal.raise_signal(signal.SIGKILL)
    elif end == "raise":
        raise RuntimeError("out of memory")
    elif end == "close":
        hook.close()


if __name__ == "__main__":
    _main(**json.loads(sys.argv[1]))
