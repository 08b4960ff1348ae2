"""Jobs with planted delays. Each delay is a sleep, and measures what it really took."""

import json
import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import Dataset, default_collate


def sleep(seconds):
    began = time.perf_counter()
    time.sleep(seconds)
    return time.perf_counter() - began


class Samples(Dataset):
    """A sample is an input, its loader's process id, and the seconds slept for it."""

    def __init__(self, count, delay=0.0):
        self.count, self.delay = count, delay

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.full((4,), index / self.count), os.getpid(), sleep(self.delay)


def slow_collate(samples):
    inputs, pids, slept = default_collate(samples)
    return inputs, pids, slept + sleep(0.05) / len(slept)


def slow_start(worker):
    time.sleep(0.2)


class Sleepy(nn.Module):
    def __init__(self, forward=0.0, backward=0.0, norm=False):
        super().__init__()
        self.norm = nn.BatchNorm1d(4) if norm else nn.Identity()
        self.fc = nn.Linear(4, 1)
        self.delays = {"forward": forward, "backward": backward}
        self.slept = {"forward": [], "backward": []}

    def forward(self, x):
        self._sleep("forward")
        loss = self.fc(self.norm(x)).square().mean()
        if loss.requires_grad:
            loss.register_hook(lambda gradient: self._sleep("backward"))
        return loss

    def _sleep(self, phase):
        self.slept[phase].append(sleep(self.delays[phase]))


def profiled(out_dir, model, **arguments):
    import smhook_torch  # not above, where each spawned loader worker would wait for it

    hook = smhook_torch.Hook(out_dir, **{"profile": True, "strict": True, "rules": [], **arguments})
    hook.register_module(model)
    return hook


def train(model, loader, each_step=lambda: None):
    """Returns each batch's process id, and the seconds slept for it."""
    optimizer, loaded = torch.optim.SGD(model.parameters(), lr=0.01), []
    for inputs, pids, slept in loader:
        each_step()
        optimizer.zero_grad()
        model(inputs).backward()
        optimizer.step()
        loaded.append((int(pids[0]), float(slept.sum())))
    return loaded


def _rank(folder, rank):
    """One of two DDP ranks, through a job for each place where rank 1 can be slow."""
    store = torch.distributed.FileStore(f"{folder}/store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    slept = {}
    for case in ("none", "data_wait", "forward", "other", "other with buffers"):
        delay = {case.split()[0]: 0.2 * rank}
        model = Sleepy(0.1 + delay.get("forward", 0), norm="buffers" in case)
        samples, in_loop = Samples(16, delay.get("data_wait", 0) / 2), []
        wrapped = nn.parallel.DistributedDataParallel(model)
        with profiled(f"{folder}/{case}", wrapped):
            loaded = train(
                wrapped,
                torch.utils.data.DataLoader(samples, 2),
                lambda: in_loop.append(sleep(delay.get("other", 0))),  # noqa: B023
            )
        by_phase = {"data_wait": [x for _, x in loaded], "forward": model.slept["forward"]}
        slept[case] = by_phase.get(case, in_loop)
    torch.distributed.destroy_process_group()
    print(json.dumps(slept))


if __name__ == "__main__":
    _rank(sys.argv[1], int(sys.argv[2]))
