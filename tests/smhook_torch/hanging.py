"""One rank of a job that stands still at some step: `python -m ... OUT_DIR FAULT KEY=VALUE...`."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import smhook_torch


def read_shard(seconds):
    time.sleep(seconds)


def save_checkpoint(seconds):
    time.sleep(seconds)


def score(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(100, 100).sum()


def main(out_dir, fault, wrap="ddp", culprit=1, step=12, seconds=600, timeout=12, compiled=0):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1))
    if wrap == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    model = torch.compile(model, backend="aot_eager") if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    smhook_torch.Hook(out_dir).register_module(model)
    torch.manual_seed(dist.get_rank())
    dist.barrier()
    kept = []
    for number in range(step + 5):
        if fault == "leak":
            kept.append(torch.ones(1_000_000))
            time.sleep(0.1)
        if (number, dist.get_rank()) == (step, culprit):
            print("stands still", flush=True)
            if fault == "leak":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "uneven":
                break
            if fault == "frozen":
                os.kill(os.getpid(), signal.SIGSTOP)
            globals()[fault](seconds)
        x = torch.randn(16, 8)
        nn.functional.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    time.sleep(seconds * (fault == "uneven"))
    dist.destroy_process_group()


if __name__ == "__main__":
    pairs = (each.split("=") for each in sys.argv[3:])
    main(*sys.argv[1:3], **{key: int(x) if x.isdigit() else x for key, x in pairs})
