"""A Ray Train program. Each argument is one `fit`, as JSON for `train`."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import ray
import ray.train.torch
import torch
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from torch import nn


def train(job):
    torch.manual_seed(job.get("seed", 0))
    rank = ray.train.get_context().get_world_rank()
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    optimizer, first = torch.optim.Adam(model.parameters(), 0.01), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, moments, first = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    wrapped = ray.train.torch.prepare_model(model)
    if "hook" in job:
        import smhook_torch

        smhook_torch.Hook("runs/a", **job["hook"]).register_module(wrapped)
    has_failed = Path(job["marker"]).exists()
    for step in range(first, 40):
        if (step, rank) == (job.get("fails_at"), job.get("rank", 1)) and not has_failed:
            Path(job["marker"]).touch()
            if job.get("is_killed"):
                signal.raise_signal(signal.SIGKILL)
            raise RuntimeError("a bad shard")
        x = torch.randn(32, 8, generator=torch.Generator().manual_seed(2 * step + rank))
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(x), (x[:, 0] > 0).long()).backward()
        optimizer.step()
        if step + 1 == job.get("saves_at"):
            with tempfile.TemporaryDirectory() as folder:
                state = model.state_dict(), optimizer.state_dict(), step + 1
                torch.save(state, Path(folder, "state.pt"))
                ray.train.report({}, Checkpoint.from_directory(folder))
            ray.train.get_all_reported_checkpoints()  # waits, or a kill could overtake it


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=100_000_000,
    )
    for number, job in enumerate(map(json.loads, sys.argv[1:])):
        retries = FailureConfig(max_failures=job.get("retries", 1))
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config=job | {"marker": os.path.abspath(f"failed-{number}")},
            scaling_config=ScalingConfig(num_workers=2),
            run_config=RunConfig(f"fit-{number}", os.path.abspath("ray"), failure_config=retries),
        ).fit()
