"""Each tool, set up to store the same things. A tool is imported only when it is used."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from torch_overhead.models import Job

#: Gives a function that returns once all that was recorded so far is written.
Attached = Iterator[Callable[[], object]]

_PARAMETERS = ["weights", "biases", "gradients"]
_NEVER = 10**9


def make_hook(package: Any, job: Job, saves: str, folder: str, every: int = 1, **more: Any) -> Any:
    """smhook and smdebug take the same calls, and save the same: smdebug has no `health`."""
    is_smdebug = package.__name__.startswith("smdebug")
    reductions = package.ReductionConfig(["min", "max", "mean", "std"], norms=["l2"])
    chosen = {
        "include_collections": ["losses"] if saves == "loss" else _PARAMETERS,
        "save_config": package.SaveConfig(save_interval=_NEVER if saves == "nothing" else every),
        "reduction_config": reductions if saves == "statistics" else None,
        **(more if is_smdebug else {"health": False, **more}),
    }
    hook = package.Hook(folder, **({} if saves == "default" else chosen))
    hook.register_module(job.model)
    if is_smdebug:  # smhook finds the loss by itself
        hook.register_loss(job.criterion)
    return hook


@contextlib.contextmanager
def smhook(job: Job, saves: str, folder: str) -> Attached:
    import smhook_torch

    with make_hook(smhook_torch, job, saves, folder) as hook:
        yield hook.flush


@contextlib.contextmanager
def smdebug(job: Job, saves: str, folder: str) -> Attached:
    import smdebug.pytorch

    hook = make_hook(smdebug.pytorch, job, saves, folder)
    yield lambda: None  # each step begins by waiting for the files of the one before
    hook.close()


@contextlib.contextmanager
def tensorboardx(job: Job, saves: str, folder: str) -> Attached:
    from tensorboardX import SummaryWriter

    writer, steps = SummaryWriter(folder), itertools.count()

    def log(loss: Tensor) -> None:
        step = next(steps)
        writer.add_scalar("loss", loss.item(), step)
        for name, parameter in job.model.named_parameters() if saves == "statistics" else ():
            for kind, tensor in (("weight", parameter.detach()), ("gradient", parameter.grad)):
                for statistic in ("min", "max", "mean", "std", "norm"):
                    value = getattr(tensor, statistic)().item()
                    writer.add_scalar(f"{kind}/{name}/{statistic}", value, step)

    job.after_step.append(log)
    yield writer.flush
    writer.close()


@contextlib.contextmanager
def wandb(job: Job, saves: str, folder: str) -> Attached:
    """`watch` has histograms, not statistics. Another process writes them, which is not timed."""
    import wandb

    with wandb.init(mode="offline", dir=folder, settings=wandb.Settings(silent=True)) as run:
        if saves == "default":
            run.watch(job.model)
        elif saves != "loss":
            run.watch(job.model, log="all", log_freq=1)
        job.after_step.append(lambda loss: run.log({"loss": loss.item()}))
        yield lambda: None


TOOLS = {"smhook": smhook, "smdebug": smdebug, "tensorboardX": tensorboardx, "wandb": wandb}
