"""The zoo's PyTorch loops. The seed also chooses the batch size, the optimizer and the length."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import smhook_torch
from benchmarks.zoo import data as datasets
from benchmarks.zoo.torch_models import mlp


@dataclass
class Job:
    """What a planted fault may tamper with, at the start of a step."""

    model: Any
    optimizer: optim.Optimizer
    step: int
    x: Tensor
    y: Tensor
    #: Lasts from step to step.
    kept: dict[str, Any]


def usual_optimizer(parameters: Iterable[nn.Parameter], seed: int) -> optim.Optimizer:
    return [
        lambda: optim.Adam(parameters, 1e-3),
        lambda: optim.SGD(parameters, 0.05, momentum=0.9),
        lambda: optim.AdamW(parameters, 5e-3),
        lambda: optim.RMSprop(parameters, 1e-3),
    ][seed % 4]()


def digits(seed: int) -> datasets.Data:
    return datasets.load("digits", seed)


def characters(seed: int) -> datasets.Data:
    text = datasets.characters()
    starts = np.random.default_rng(seed).integers(len(text) - 25, size=(4000, 1))
    x, y = text[starts + np.arange(24)], text[starts + np.arange(1, 25)]
    return datasets.Data(x[32:], y[32:], x[:32], y[:32])


def cross_entropy(scores: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(scores.float(), y.flatten())


def supervised(
    out_dir: str,
    seed: int,
    *,
    model: Callable[[], nn.Module] = mlp,
    data: Callable[[int], datasets.Data] = digits,
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy,
    prepare: Callable[[Any], object] | None = None,
    optimizer: Callable[[Any], optim.Optimizer] | None = None,
    schedule: Callable[[optim.Optimizer], Any] | None = None,
    tamper: Callable[[Job], object] | None = None,
    steps: int | None = None,
    batch: int | None = None,
    accumulate: int = 1,
    validate_every: int = 40,
    autocast: torch.dtype | None = None,
    scaler: dict[str, Any] | None = None,
    forgets: str = "",
    hooked_from: int = 0,
    restart_at: int | None = None,
    onset: int = 0,
) -> None:
    """`forgets` names the call that the loop leaves out: "zero_grad", "eval" or "train".

    That and `tamper` begin at `onset`, which is the job's step 0.
    """
    torch.manual_seed(seed)
    net = model()
    if prepare:
        with torch.no_grad():
            prepare(net)
    x, y, x_test, y_test = map(torch.from_numpy, data(seed))
    updater = optimizer(net) if optimizer else usual_optimizer(net.parameters(), seed)
    scheduler = schedule(updater) if schedule else None
    scaling = torch.amp.GradScaler("cpu", enabled=scaler is not None, **(scaler or {}))
    indices = datasets.batches(len(x), batch or (32, 16, 64)[seed % 3], seed)
    hook, kept = None, {}
    for step in range(steps or (450 if onset else 120 + 30 * (seed % 5))):
        if step in (hooked_from, restart_at):
            hook = smhook_torch.Hook(out_dir)
            hook.register_module(net)
        if forgets != "zero_grad" or step < onset:
            updater.zero_grad()
        for rows in itertools.islice(indices, accumulate):
            job = Job(net, updater, step - onset, x[rows], y[rows], kept)
            if tamper and step >= onset:
                tamper(job)
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                scores = net(job.x)
            scaling.scale(loss(scores, job.y) / accumulate).backward()
        scaling.step(updater)
        scaling.update()
        if scheduler:
            scheduler.step()
        if hook and step % validate_every == validate_every - 1:
            net.train(forgets == "eval")
            with torch.no_grad():
                for some_x, some_y in zip(x_test.split(128), y_test.split(128), strict=True):
                    hook.record_loss(loss(net(some_x), some_y))
            net.train(forgets != "train")
    hook.close()


def gan(out_dir: str, seed: int, critic_steps: int = 1, as_one_module: bool = False) -> None:
    torch.manual_seed(seed)
    real = torch.from_numpy(digits(seed).x) * 2 - 1
    maker = nn.Sequential(mlp(16, 64, norm=True), nn.Tanh())
    critic = mlp(64, 1, activation=lambda: nn.LeakyReLU(0.2), dropout=0.2)
    for_maker, for_critic = (
        optim.Adam(x.parameters(), 1e-3, (0.5, 0.999)) for x in (maker, critic)
    )

    def judged(images: Tensor, truth: float) -> Tensor:
        return F.binary_cross_entropy_with_logits(critic(images), torch.full((32, 1), float(truth)))

    with smhook_torch.Hook(out_dir) as hook:
        for part in [nn.ModuleList([maker, critic])] if as_one_module else (maker, critic):
            hook.register_module(part)
        for step in range(400):
            fake = maker(torch.randn(32, 16))
            for_critic.zero_grad()
            (judged(real[torch.randint(len(real), (32,))], 1) + judged(fake.detach(), 0)).backward()
            for_critic.step()
            if step % critic_steps == 0:
                for_maker.zero_grad()
                judged(fake, 1).backward()
                for_maker.step()


def from_a_loader(
    out_dir: str, seed: int, examples: int | None = None, batch: int = 32, restarts: bool = False
) -> None:
    """With `restarts`, the loop makes the loader's iterator anew on every step."""
    torch.manual_seed(seed)
    net = mlp()
    data = TensorDataset(*(torch.from_numpy(each[:examples]) for each in digits(seed)[:2]))
    loader, optimizer = DataLoader(data, batch), usual_optimizer(net.parameters(), seed)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    with smhook_torch.Hook(out_dir) as hook:
        hook.register_module(net)
        for _ in range(120):
            x, y = next(iter(loader) if restarts else epochs)
            optimizer.zero_grad()
            cross_entropy(net(x), y).backward()
            optimizer.step()


def in_two_parts(out_dir: str, seed: int, shuffles: bool = False) -> None:
    """An encoder and a head, with an optimizer each and one loss."""
    torch.manual_seed(seed)
    encoder, head = mlp(64, 32), nn.Linear(32, 10)
    x, y = map(torch.from_numpy, digits(seed)[:2])
    optimizers = [usual_optimizer(each.parameters(), seed) for each in (encoder, head)]
    with smhook_torch.Hook(out_dir) as hook:
        hook.register_module(encoder)
        hook.register_module(head)
        for rows in itertools.islice(datasets.batches(len(x), 32, seed), 150):
            labels = torch.randint(10, rows.shape) if shuffles else y[rows]
            cross_entropy(head(encoder(x[rows])), labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def density(out_dir: str, seed: int) -> None:
    """A Gaussian's mean and log deviation for 16 sharp targets: the loss ends far below 0."""
    torch.manual_seed(seed)
    net, mixing = mlp(4, 32), 0.1 * torch.randn(4, 16)
    optimizer = optim.Adam(net.parameters(), 5e-4)
    with smhook_torch.Hook(out_dir) as hook:
        hook.register_module(net)
        for _ in range(400):
            x = torch.randn(64, 4)
            mean, log_std = net(x).chunk(2, dim=1)
            error = x @ mixing + 0.1 * torch.randn(64, 16) - mean
            optimizer.zero_grad()
            (log_std + 0.5 * (error / log_std.exp()) ** 2).sum(dim=1).mean().backward()
            optimizer.step()


def fine_tune(
    out_dir: str, seed: int, forgets_train: bool = False, steps: int = 30, shuffles: bool = False
) -> None:
    """Downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB, Apache 2.0)."""
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model.bert.embeddings.requires_grad_(False)
    model.train(not forgets_train)
    lines, labels = datasets.lines()
    labels = np.random.default_rng(seed).integers(2, size=len(lines)) if shuffles else labels
    optimizer = optim.AdamW(model.parameters(), 5e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 8, steps)
    with smhook_torch.Hook(out_dir) as hook:
        hook.register_module(model)
        for rows in itertools.islice(datasets.batches(len(lines), 8, seed), steps):
            options = {"padding": True, "truncation": True, "max_length": 16}
            inputs = tokenizer([lines[row] for row in rows], return_tensors="pt", **options)
            model(**inputs, labels=torch.from_numpy(labels[rows])).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def two_ranks(out_dir: str, seed: int, bypasses_wrapper: bool = False, onset: int = 0) -> None:
    torch.multiprocessing.spawn(_rank, (out_dir, seed, bypasses_wrapper, onset), nprocs=2)
    with contextlib.suppress(FileNotFoundError):
        os.remove(f"{out_dir}.meeting")


def _rank(rank: int, out_dir: str, seed: int, bypasses_wrapper: bool, onset: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{out_dir}.meeting", None, 2, rank)
    torch.manual_seed(seed)
    wrapped = nn.parallel.DistributedDataParallel(mlp())
    optimizer = usual_optimizer(wrapped.parameters(), seed)
    x, y = map(torch.from_numpy, digits(seed)[:2])
    with smhook_torch.Hook(out_dir) as hook:
        hook.register_module(wrapped)
        batches = datasets.batches(len(x), 32, seed + rank)
        for step, rows in enumerate(itertools.islice(batches, 350 if onset else 80)):
            net = wrapped.module if bypasses_wrapper and step >= onset else wrapped
            optimizer.zero_grad()
            cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
            torch.distributed.barrier()
    torch.distributed.destroy_process_group()
