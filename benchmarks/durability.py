"""Kills at random moments, a flaky S3, an outage of S3, and a run of many workers.

    python benchmarks/durability.py            200 kills, 40 flaky launches, 30 s out, 512 workers
    python benchmarks/durability.py --short    8 kills, 2 flaky launches, 3 s out, 32 workers

`--short` checks no timing.
It starts SeaweedFS on loopback as the tests do. The exit status is 1 if a claim fails.
"""

import argparse
import gc
import itertools
import logging
import multiprocessing
import os
import pathlib
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent))

import numpy as np

import smhook
from smhook.exceptions import RunNotFound
from smhook.reader.verification import verify
from smhook.storage import open_store
from tests.helpers import saving_all
from tests.jobs import expected, train
from tests.s3 import server
from tests.s3.proxy import PASSING, Proxy

SIZE = 4000  # 32 kB a step
KILLS_PER_RUN = 10
TIMING_SLACK = 1.2
FLAKY_SHARE = 0.1
FLAKY_STEPS = 20


def job(run, rank, world_size, launch, flushed):
    """Trains until it is killed. `flushed` is how many steps it has been told are stored."""
    logging.getLogger("smhook").setLevel(logging.ERROR)
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(world_size), TORCHELASTIC_RESTART_COUNT=str(launch)
    )
    hook = saving_all(
        run, save_all_workers=True, flush_secs=0.1, queue_bytes=100_000, rules=[], resume=True
    )
    while True:
        train(hook, random.randint(1, 4), launch, SIZE)
        if random.random() < 0.7 and hook.flush():
            flushed.value = hook.recorder.position.global_step
        time.sleep(0.003)


def launch_and_kill(context, chance, run, world_size, launch):
    """The count of steps that every rank had flushed. Each rank dies at its own moment."""
    counts = [context.RawValue("q", 0) for _ in range(world_size)]
    ranks = [
        context.Process(target=job, args=(run, rank, world_size, launch, count))
        for rank, count in enumerate(counts)
    ]
    for process in ranks:
        process.start()
    # One launch in five is killed while it starts.
    while launch % 5 != 2 and not all(count.value for count in counts):
        if not all(process.is_alive() for process in ranks):
            break
        time.sleep(0.005)
    for process in chance.sample(ranks, world_size):
        time.sleep(chance.uniform(0, 0.25 / world_size))
        process.kill()
        process.join()
        assert process.exitcode == -9, "a job ended by itself"
    return min(count.value for count in counts)


def count_faults(run, world_size, launches):
    """Flushed steps that are missing or replaced, and wrong values. `launches` is by step."""
    try:
        trial = smhook.create_trial(run)
    except RunNotFound:
        return len(launches), 0
    lost = wrong = 0
    for rank in range(world_size if trial.steps() else 0):
        found = {}
        for step in trial.iter_steps(worker=f"worker_{rank}"):
            found[step.global_step] = launch = int(step.scalars["loss"])
            right = expected(step.global_step, launch, rank, SIZE)
            wrong += not np.array_equal(step.tensors["w"], right)
        lost += sum(found.get(step) != launch for step, launch in launches.items())
        lost += max(found, default=-1) + 1 - len(found)
    lost += 0 if trial.steps() else len(launches)
    return lost, wrong + len(verify(open_store(run)).damage)


def kills(count, s3, folder, seed):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "s3fs", "smhook.storage.s3"])
    chance = random.Random(seed)
    per_run = min(KILLS_PER_RUN, max(1, count // 4))
    flushed = lost = wrong = 0
    kinds = itertools.cycle(itertools.product((1, 2), ("disk", "s3")))
    for first in range(0, count, per_run):
        world_size, kind = next(kinds)
        run = s3.new_run() if kind == "s3" else f"{folder}/killed-{first}"
        launches = {}
        for launch in range(min(per_run, count - first)):
            if stored := launch_and_kill(context, chance, run, world_size, launch):
                start = smhook.create_trial(run).attempts()[-1].first_step
                lost += sum(step >= start for step in launches)
                launches |= dict.fromkeys(range(start, stored), launch)
        faults = count_faults(run, world_size, launches)
        flushed, lost, wrong = flushed + len(launches), lost + faults[0], wrong + faults[1]
    print(
        f"{count} launches killed (disk and S3, 1 and 2 ranks, seed {seed}): "
        f"{flushed} steps flushed, {lost} lost, {wrong} wrong values or damaged records"
    )
    return flushed > 0 and not (lost or wrong)


def flaky(launches, s3, seed):
    """Two ranks restart again and again. Set-up, joining, merging and reading all meet faults."""
    run, chance, faults = s3.new_run(), random.Random(seed), []
    large = np.random.default_rng(seed).integers(0, 255, 20 << 20, np.uint8)  # sent in parts

    def fault(method, path):
        faults.append(chance.choice(PASSING) if chance.random() < FLAKY_SHARE else None)
        return faults[-1]

    refused = 0
    with Proxy(s3.port) as proxy:
        os.environ.update(s3.environment(proxy.endpoint))
        proxy.fault = fault
        for launch, rank in itertools.product(range(launches), range(2)):
            place = {"rank": rank, "world_size": 2, "save_all_workers": True}
            with saving_all(run, rules=[], resume=True, **place) as hook:
                for _ in range(FLAKY_STEPS):
                    train(hook, 1, launch, SIZE)
                    refused += not hook.flush()
                if rank == 0 and launch % 10 == 0:
                    hook.recorder.attach("large", large.tobytes())
        steps = {step: step // FLAKY_STEPS for step in range(launches * FLAKY_STEPS)}
        lost, wrong = count_faults(run, 2, steps)
        trial = smhook.create_trial(run)
        for launch in range(0, launches, 10):
            wrong += trial.read_attachment("large", "worker_0", launch) != large.tobytes()
    os.environ.update(s3.environment())
    failed = len(faults) - faults.count(None)
    print(
        f"{launches} launches of 2 ranks with {failed} of {len(faults)} requests throttled or "
        f"failed (seed {seed}): {len(steps)} steps, {lost} lost, {wrong} wrong, "
        f"{refused} flushes said False"
    )
    return failed > 0 and not (lost or wrong or refused)


def outage(seconds, s3):
    run, longest = s3.new_run(), 0.0
    with Proxy(s3.port) as proxy:
        os.environ.update(s3.environment(proxy.endpoint))
        with saving_all(run, rules=[]) as hook:
            train(hook, 10, size=SIZE)
            hook.flush()
            for proxy.fault in Proxy.FAULTS[:3]:
                until = time.monotonic() + seconds / 3
                while (began := time.monotonic()) < until:
                    train(hook, 1, size=SIZE)
                    longest = max(longest, time.monotonic() - began)
                    time.sleep(0.02)
            was_out = not hook.flush(0.2)
            proxy.fault, began = None, time.monotonic()
            is_flushed = hook.flush()
            recovery, steps = time.monotonic() - began, hook.recorder.position.global_step
    os.environ.update(s3.environment())
    lost, wrong = count_faults(run, 1, dict.fromkeys(range(steps), 0))
    print(
        f"{seconds:g} s outage (errors, resets, silence): {steps} steps, {lost} lost, "
        f"{wrong} wrong; longest step {1000 * longest:.0f} ms; caught up in {recovery:.1f} s"
    )
    return was_out and is_flushed and not (lost or wrong)


def many_workers(most, s3, folder, is_timed):
    urls = {}
    for size in (most // 8, most):
        local, remote = open_store(f"{folder}/workers-{size}"), open_store(s3.new_run())
        for rank in range(size):
            place = {"rank": rank, "world_size": size, "save_all_workers": True}
            with saving_all(local.url, rules=[], **place) as hook:
                train(hook, 100)
        copy(local, remote)
        urls["disk", size], urls["S3", size] = local.url, remote.url
    # In turn, since a shared machine's speed drifts.
    rounds = [{key: time_to_open(url, key[1]) for key, url in urls.items()} for _ in range(5)]
    seconds = {key: min(each[key] for each in rounds) for key in urls}
    holds = True
    for kind in ("disk", "S3"):
        few, many = seconds[kind, most // 8], seconds[kind, most]
        holds &= many / few <= 8 * TIMING_SLACK
        print(
            f"open {most} workers on {kind}: {many:.3f} s, "
            f"{many / few:.1f} times the {few:.3f} s of {most // 8} workers"
        )
    few, many = (restart_requests(urls["S3", size], size, s3) for size in (most // 8, most))
    print(f"restart {most} workers on S3: {many:.1f} requests each, and {few:.1f} of {most // 8}")
    return many <= few * TIMING_SLACK and (holds or not is_timed)


def restart_requests(run, size, s3):
    """For each rank, from making its hook to closing it after one step."""
    with Proxy(s3.port) as proxy:
        os.environ.update(s3.environment(proxy.endpoint))
        for rank in range(size):
            place = {"rank": rank, "world_size": size, "save_all_workers": True}
            with saving_all(run, rules=[], resume=True, **place) as hook:
                train(hook, 1)
    os.environ.update(s3.environment())
    assert smhook.create_trial(run).steps()[-1] == 100
    return len(proxy.requests) / size


def copy(source, target):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda path: target.put(path, source.read(path)), source.sizes("")))


def time_to_open(run, workers):
    gc.collect()  # or an opening pays for the garbage of those before it
    began = time.perf_counter()
    trial = smhook.create_trial(run)
    steps = trial.tensor("loss").series().steps
    seconds = time.perf_counter() - began
    assert (len(steps), len(trial.workers())) == (100, workers)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", choices=("kills", "flaky", "outage", "workers"))
    options = parser.parse_args()
    count, launches, seconds, workers = (8, 2, 3, 32) if options.short else (200, 40, 30, 512)
    logging.getLogger("smhook").setLevel(logging.ERROR)
    with server.running() as s3, tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(s3.environment(), TMPDIR=folder)  # killed jobs leave their spools
        parts = {
            "kills": lambda: kills(count, s3, folder, options.seed),
            "flaky": lambda: flaky(launches, s3, options.seed),
            "outage": lambda: outage(seconds, s3),
            "workers": lambda: many_workers(workers, s3, folder, not options.short),
        }
        failed = [
            name for name, part in parts.items() if options.only in (None, name) and not part()
        ]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
