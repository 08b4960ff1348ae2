"""What each rank runs for test_trainings.py: `torchrun -m <this> FOLDER`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.smhook_torch.transformers.models import CASES, train


def replicated(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def sharded(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for wrap in (replicated, sharded):
        for name, (make, settings, _) in CASES.items():
            torch.manual_seed(0)
            model = wrap(make())
            torch.manual_seed(dist.get_rank())
            train(Path(sys.argv[1], f"{wrap.__name__} {name}"), model, **settings)
    dist.destroy_process_group()
