"""Runs one tool's measurements in this process, and writes them to a JSON file."""

import contextlib
import functools
import importlib
import json
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from torch_overhead.models import MODELS
from torch_overhead.tools import TOOLS, make_hook

Clock = Callable[[], float]
Result = dict[str, float]

_WARM_UP_STEPS = 3
#: Over its first steps smhook checks its cost and the selection, which a long job does not notice.
_SETTLING_STEPS = 105
_LONG_RUN = 10_000
_FIRST_STEPS = 25


def _timed(clock: Clock, *actions: Callable[[], object]) -> float:
    began = clock()
    for action in actions:
        action()
    return clock() - began


def added(tool: str, clock: Clock, model: str, saves: str, steps: int, blocks: int) -> Result:
    """Each hooked block lies between two plain ones, in which no tool is attached to anything."""
    plain, shares = [], []
    for _ in range(blocks):
        job = MODELS[model]()
        job.train(_WARM_UP_STEPS)
        before = _timed(clock, functools.partial(job.train, steps // 2))
        with tempfile.TemporaryDirectory() as folder, TOOLS[tool](job, saves, folder) as written:
            job.train(_SETTLING_STEPS if steps >= 100 else _WARM_UP_STEPS)
            written()
            hooked = _timed(clock, functools.partial(job.train, steps), written)
        job = MODELS[model]()  # smdebug and wandb leave their hooks on a model
        job.train(_WARM_UP_STEPS)
        after = _timed(clock, functools.partial(job.train, steps // 2))
        plain.append((before + after) / steps)
        shares.append(hooked / steps / plain[-1] - 1)
    return {"plain": median(plain), "added": median(shares) * median(plain)}


def reading(tool: str, clock: Clock) -> Result:
    package = importlib.import_module({"smhook": "smhook_torch"}.get(tool, "smdebug.pytorch"))
    trials = importlib.import_module(f"{tool}.trials")
    job = MODELS["tiny"]()
    name = "loss" if tool == "smhook" else "CrossEntropyLoss_output_0"
    with tempfile.TemporaryDirectory() as folder:
        hook = make_hook(package, job, "loss", folder)
        job.train(_LONG_RUN)
        hook.close()
        began = clock()
        curve = trials.create_trial(folder).tensor(name).values()
        seconds = clock() - began
        if len(curve) != _LONG_RUN:
            raise RuntimeError(f"{tool} gave back {len(curve)} of {_LONG_RUN} steps")
        files = sum(path.is_file() for path in pathlib.Path(folder).rglob("*"))
    return {"added": seconds, "files": files}


def limits(tool: str, clock: Clock) -> Result:
    """One read and one copy of the wide model's tensors, and the pause of one whole save."""
    import smhook_torch

    job = MODELS["wide"]()
    job.train(1)
    copies = [torch.zeros_like(each) for each in job.model.parameters() for _ in range(2)]

    def tensors() -> list[torch.Tensor]:
        return [each for x in job.model.parameters() for each in (x.detach(), x.grad)]

    def after_a_step(action: Callable[[], object]) -> float:
        job.train(1)
        return _timed(clock, action)

    read = median(after_a_step(lambda: [each.sum() for each in tensors()]) for _ in range(15))
    copy = median(after_a_step(lambda: torch._foreach_copy_(copies, tensors())) for _ in range(15))

    def pause(**options: object) -> float:
        pauses = []
        with (
            tempfile.TemporaryDirectory() as folder,
            make_hook(smhook_torch, job, "tensors", folder, every=2, **options) as hook,
        ):
            for _ in range(10):
                before = hook.recorder.own_seconds
                job.train(2)
                pauses.append(hook.recorder.own_seconds - before)
                hook.flush()  # so that the writer keeps up
        return median(pauses[1:])

    return {"read": read, "copy": copy, "pause": pause(), "pause alone": pause(rules=False)}


def floors(tool: str, clock: Clock, *models: str) -> Result:
    """The gradients' norms alone, by the faster of two kernels, as a share of a plain step."""

    def share(job: Any, take: Callable[[list[torch.Tensor]], object]) -> float:
        step = _timed(clock, functools.partial(job.train, 1))
        gradients = [each.grad for each in job.model.parameters()]
        return _timed(clock, functools.partial(take, gradients)) / step

    def by_blas(gradients: list[torch.Tensor]) -> object:
        return [x @ x for x in (each.numpy().ravel() for each in gradients)]

    jobs, kernels = ((x, MODELS[x]()) for x in models), (torch._foreach_norm, by_blas)
    return {x: min(median(share(job, k) for _ in range(15)) for k in kernels) for x, job in jobs}


def by_default(tool: str, clock: Clock, model: str, steps: int, turn: int, route: str) -> Result:
    """Two copies of a model take turns. One is recorded by the tool with no settings.

    On the CPU, the tool is charged with all the time of other threads, such as its writer's.
    """
    if route == "accelerator":
        importlib.import_module("smhook_torch.tensors.devices").is_on_host = lambda tensor: False
    is_cuda, jobs = route == "cuda", []
    for _ in range(2):
        torch.manual_seed(0)
        with torch.device("cuda" if is_cuda else "cpu"):
            jobs.append(MODELS[model]())
    clock, settle = (clock, [torch.cuda.synchronize]) if is_cuda else (time.thread_time, [])
    plain, hooked = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        TOOLS[tool](jobs[1], "default", folder) as written,
    ):
        for number in range((_FIRST_STEPS + steps) // turn):
            if number == _FIRST_STEPS // turn:
                written()
                plain, hooked, elsewhere = [], [], time.process_time() - time.thread_time()
            with _unpatched():
                plain.append(_timed(clock, functools.partial(jobs[0].train, turn), *settle))
            hooked.append(_timed(clock, functools.partial(jobs[1].train, turn), *settle))
        written()
        elsewhere = 0 if is_cuda else time.process_time() - time.thread_time() - elsewhere
    return {"plain": sum(plain) / steps, "added": (sum(hooked) + elsewhere - sum(plain)) / steps}


@contextlib.contextmanager
def _unpatched() -> Iterator[None]:
    """smhook wraps some of PyTorch for the whole process, which would slow the plain copy too."""
    patches = sys.modules.get("smhook_torch.steps.patches")
    followers = list(patches._followers) if patches else []
    for each in followers:
        patches.detach(each)
    yield
    for each in followers:
        patches.attach(each)


def main(tool: str, clock_name: str, requests: str, result_file: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    clock = {"wall": time.perf_counter, "cpu": time.process_time}[clock_name]
    measures = {each.__name__: each for each in (added, reading, limits, floors, by_default)}
    results = {
        case: measures[measure](tool, clock, *arguments)
        for case, (measure, *arguments) in json.loads(requests).items()
    }
    pathlib.Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
