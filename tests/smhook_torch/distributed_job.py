"""Run by torchrun on two ranks: several small trainings, each recorded in a folder of its own."""

import contextlib
import datetime
import pathlib
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import smhook
from smhook.writer.encoder import Encoder
from tests.smhook_torch.helpers import Net, batches, hook_on, seeded

STEPS = 3
SELECTED = ["weights", "biases", "gradients", "optimizer_variables", "health"]


class Narrow(Net):
    """Its last parameter has one row, so the second rank's shard of it is empty."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, 3))

    def forward(self, x):
        return super().forward(x) * self.gain


def train(model, call=None, share=slice(None), parts=1, evaluates=False):
    optimizer = torch.optim.SGD([{"params": model.parameters()}], lr=0.1, momentum=0.9)
    for x, y in batches(STEPS, size=8):
        optimizer.zero_grad()
        for part, (xs, ys) in enumerate(
            zip(x[share].chunk(parts), y[share].chunk(parts), strict=True)
        ):
            is_last = part == parts - 1
            if hasattr(model, "set_requires_gradient_sync"):
                model.set_requires_gradient_sync(is_last)
            holds_back = hasattr(model, "no_sync") and not is_last
            with model.no_sync() if holds_back else contextlib.nullcontext():
                (F.cross_entropy((call or model)(xs), ys) / parts).backward()
        optimizer.step()
        if evaluates:
            with torch.no_grad():
                model(x)


def sharded(model, **options):
    fully_shard(model.fc1, **options)
    return fully_shard(model, **options)


def main(root):
    early = hook_on(root / "ddp", include_collections=SELECTED)  # before the group exists
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    rank = dist.get_rank()
    share = slice(4 * rank, 4 * rank + 4)
    mesh = init_device_mesh("cpu", (2,))

    with early:
        model = DistributedDataParallel(seeded(Narrow))
        early.register_module(model)
        train(model, share=share, parts=2)

    model = seeded(Narrow)
    with hook_on(root / "ddp_all", model, include_collections=SELECTED, save_all_workers=True):
        train(DistributedDataParallel(model), share=share)

    model = seeded(Narrow)
    with hook_on(root / "fsdp", model, include_collections=SELECTED):
        train(sharded(model, mesh=mesh), share=share, parts=2, evaluates=True)

    model = sharded(seeded(Narrow), mesh=mesh)
    reductions = smhook.ReductionConfig(["min", "max", "mean", "std"], norms=["l2"])
    with hook_on(
        root / "statistics", model, include_collections=SELECTED, reduction_config=reductions
    ):
        train(model, share=share)

    grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    model = sharded(seeded(Narrow), mesh=grid)
    with hook_on(root / "replicated", model, include_collections=SELECTED):
        train(model, share=share)

    plan = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
    model = parallelize_module(seeded(Narrow), mesh, plan)
    model.relu.inplace = False
    with hook_on(root / "tensor_parallel", model, include_collections=SELECTED):
        train(model)

    first, second = sharded(seeded(Narrow), mesh=mesh), DistributedDataParallel(seeded(Net))
    with hook_on(root / "both", first, second, include_collections=SELECTED):
        train(nn.ModuleList([first, second]), lambda x: first(x) + second(x), share)

    def failing(*_, **__):
        time.sleep(0.2)
        raise OSError("the store is down")

    for name, wrap in [
        ("lone", lambda x: sharded(x, mesh=mesh)),
        ("failing", DistributedDataParallel),
    ]:
        model = wrap(seeded(Narrow))
        if name == "failing":
            Encoder.add = failing
        arguments = {"include_collections": SELECTED, "strict": False, "flush_secs": 0.5}
        with hook_on(root / name, model, **arguments) if rank == 0 else contextlib.nullcontext():
            train(model, share=share)

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
