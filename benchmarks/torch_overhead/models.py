"""The models that are timed, each with one fixed batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class Job:
    model: nn.Module
    #: Runs the forward pass and returns the loss.
    forward: Callable[[], Tensor]
    criterion: nn.Module | None
    optimizer: torch.optim.Optimizer
    after_step: list[Callable[[Tensor], None]] = field(default_factory=list)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.forward()
            loss.backward()
            self.optimizer.step()
            for callback in self.after_step:
                callback(loss)


def _classifier(model: nn.Module, inputs: Tensor, classes: int) -> Job:
    criterion, labels = nn.CrossEntropyLoss(), torch.randint(classes, (len(inputs),))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    return Job(model, lambda: criterion(model(inputs), labels), criterion, optimizer)


def _mlp(depth: int, width: int, batch: int) -> Job:
    layers = [each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())]
    for linear in layers[::2]:
        nn.init.kaiming_normal_(linear.weight)
    return _classifier(nn.Sequential(*layers), torch.randn(batch, width), width)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(self.second(self.relu(self.first(x))) + self.shortcut(x))


def _resnet18() -> Job:
    """The form for 32x32 images: a 3x3 stem, and no pooling before the blocks."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [_convolution(3, 64, 3, 1), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    model = nn.Sequential(*stem, *map(_Residual, widths, widths[1:]), *head)
    return _classifier(model, torch.randn(8, 3, 32, 32), 10)


def _distilgpt2() -> Job:
    """distilgpt2's architecture, on 2 sequences of 128 tokens. Its weights' values cost nothing."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    return Job(model, lambda: model(input_ids=tokens, labels=tokens).loss, None, optimizer)


MODELS: dict[str, Callable[[], Job]] = {
    "tiny": lambda: _mlp(1, 4, 4),
    "small": lambda: _mlp(16, 64, 64),
    "wide": lambda: _mlp(10, 1024, 16),
    "resnet18": _resnet18,
    "distilgpt2": _distilgpt2,
}
