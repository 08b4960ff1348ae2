"""What phase timing costs a step, and how well it measures planted delays.

Run it from the repository's root: python benchmarks/profiler.py
It exits with 1 if the cost is over 100 microseconds, or a delay is missed by over 10%.
"""

import contextlib
import functools
import itertools
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate
from turns import Turns, compare, two_processes

import smhook_torch
from smhook import SaveConfig
from smhook.profiler import breakdown
from smhook.rules import check

MOST_MICROSECONDS, MOST_ERROR = 100, 0.10
REPEATS, STEPS, STEPS_IN_A_TURN = 10, 1000, 50
DELAY_SECS, LEAK_BYTES = 0.05, 2_000_000
HOOKS = {
    "default": {},
    "losses": {"health": False},
    "every loss": {"health": False, "save_config": SaveConfig(save_interval=1)},
    "second rank": {"rank": 1, "world_size": 2},
}


class Samples(Dataset):
    def __init__(self, count: int, delay: float = 0.0) -> None:
        self.count, self.delay, self.sample = count, delay, torch.ones(4)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.delay:
            time.sleep(self.delay)
        return self.sample


def slow_collate(samples: list[torch.Tensor]) -> torch.Tensor:
    time.sleep(DELAY_SECS)
    return default_collate(samples)


def train(
    out_dir: str,
    loader: DataLoader,
    each_step: Callable[[], object] = lambda: None,
    wrap: Callable[[nn.Module], nn.Module] = lambda model: model,
    **arguments: Any,
) -> None:
    model = wrap(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with smhook_torch.Hook(out_dir, **{"profile": True, **arguments}) as hook:
        hook.register_module(model)
        for batch in loader:
            each_step()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()


@contextlib.contextmanager
def prepared(arguments: dict[str, Any]) -> Iterator[Callable[[Turns, bool], None]]:
    def job(turns: Turns, profile: bool) -> None:
        out_dir, loader = tempfile.mkdtemp(dir=folder), DataLoader(Samples(STEPS))
        steps = itertools.count()

        def each_step() -> None:
            if next(steps) == 1:  # the first step opens the run
                turns.start()
            turns.each_step()

        train(out_dir, loader, each_step, profile=profile, **arguments)

    quieten()
    with tempfile.TemporaryDirectory() as folder:
        yield job


def run_rank(folder: str, rank: int) -> None:
    store = torch.distributed.FileStore(f"{folder}/store", 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    loader, wrap = DataLoader(Samples(60)), nn.parallel.DistributedDataParallel
    train(f"{folder}/rank", loader, lambda: time.sleep(DELAY_SECS * rank), wrap)
    torch.distributed.destroy_process_group()


def planted(folder: str) -> Iterator[tuple[str, str, float, float]]:
    """Each job's name, the rule that should name it, and the planted and the measured amount."""
    milliseconds = 1000 * DELAY_SECS
    for name, loader in {
        "dataset": DataLoader(Samples(120, DELAY_SECS / 2), 2),
        "collate": DataLoader(Samples(60), collate_fn=slow_collate),
    }.items():
        train(f"{folder}/{name}", loader)
        measured = breakdown(f"{folder}/{name}").phases["data_wait"].median_ms
        yield name, "dataloader", milliseconds, measured

    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=run_rank, args=(folder, rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    fast, slow = breakdown(f"{folder}/rank").workers.values()
    measured = slow.phases["other"].median_ms - fast.phases["other"].median_ms
    yield "rank", "straggler", milliseconds, measured

    kept = []

    def leak() -> None:
        kept.append(torch.ones(LEAK_BYTES // 4))
        time.sleep(0.01)

    train(f"{folder}/leak", DataLoader(Samples(200)), leak)
    messages = " ".join(each.message for each in check(f"{folder}/leak").findings)
    rate = re.search(r"([\d.]+) MB a step", messages)
    yield "leak", "memory_growth", LEAK_BYTES / 1e6, float(rate[1]) if rate else 0.0


def quieten() -> None:
    torch.set_num_threads(1)
    logging.getLogger("smhook").setLevel(logging.ERROR)


def main() -> int:
    quieten()
    misses = 0
    print(f"{'hook':<14}{'step, us':>10}{'added wall, us':>16}{'added CPU, us':>15}")
    with two_processes() as pool:
        for name, arguments in HOOKS.items():
            cost = compare(pool, functools.partial(prepared, arguments), REPEATS, STEPS_IN_A_TURN)
            off, wall, cpu = (1e6 * seconds for seconds in (cost.plain, *cost.added))
            misses += max(wall, cpu) > MOST_MICROSECONDS
            print(f"{name:<14}{off:>10.0f}{wall:>16.0f}{cpu:>15.0f}")

    print(f"\n{'delay':<10}{'planted':>10}{'measured':>10}{'error':>8}  named by")
    with tempfile.TemporaryDirectory() as folder:
        for name, rule, truth, measured in planted(folder):
            named = [each.rule for each in check(f"{folder}/{name}", [rule]).findings]
            error = measured / truth - 1
            misses += abs(error) > MOST_ERROR or not named
            print(f"{name:<10}{truth:>10.1f}{measured:>10.1f}{error:>8.1%}  {', '.join(named)}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
