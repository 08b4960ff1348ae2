"""The models that are timed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional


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


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        wide = 4 * width
        self.mlp = nn.Sequential(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.before_attention(x)).view(*x.shape[:2], 6, -1).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.before_mlp(x))


def _learner(model: nn.Module, draw: Callable[[], tuple[Tensor, Tensor]]) -> Job:
    """On changing batches, since the default hook looks more often at a run that is amiss."""
    batches, criterion = itertools.cycle([draw() for _ in range(1000)]), nn.CrossEntropyLoss()

    def forward() -> Tensor:
        inputs, labels = next(batches)
        return criterion(model(inputs), labels)

    return Job(model, forward, criterion, torch.optim.AdamW(model.parameters(), foreach=True))


def _narrow_mlp() -> Job:
    body = [each for _ in range(16) for each in (nn.Linear(64, 64), nn.ReLU())]
    for linear in body[::2]:
        nn.init.kaiming_normal_(linear.weight)
    model = nn.Sequential(*body, nn.Linear(64, 10))
    return _learner(model, lambda: (x := torch.randn(64, 64), x[:, :10].argmax(1)))


def _narrow_gpt() -> Job:
    ends = nn.LayerNorm(32), nn.Linear(32, 64), nn.Flatten(0, 1)
    model = nn.Sequential(nn.Embedding(64, 32), *[_Block(32) for _ in range(12)], *ends)
    return _learner(model, lambda: (x := torch.randint(64, (4, 16)), (x.flatten() + 1) % 64))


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


def _resnet18(batch: int) -> Job:
    """The form for 32x32 images: a 3x3 stem, and no pooling before the blocks."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [_convolution(3, 64, 3, 1), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    model = nn.Sequential(*stem, *map(_Residual, widths, widths[1:]), *head)
    return _classifier(model, torch.randn(batch, 3, 32, 32), 10)


def _gpt2(layers: int, shape: tuple[int, int]) -> Job:
    """GPT-2's architecture, untrained: its weights' values cost nothing."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=layers, use_cache=False))
    tokens = torch.randint(model.config.vocab_size, shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    return Job(model, lambda: model(input_ids=tokens, labels=tokens).loss, None, optimizer)


MODELS: dict[str, Callable[[], Job]] = {
    "tiny": lambda: _mlp(1, 4, 4),
    "small": lambda: _mlp(16, 64, 64),
    "wide": lambda: _mlp(10, 1024, 16),
    "mlp": _narrow_mlp,
    "gpt": _narrow_gpt,
    "resnet18": lambda: _resnet18(8),
    "distilgpt2": lambda: _gpt2(6, (2, 128)),
    "resnet18-cuda": lambda: _resnet18(256),
    "gpt2-cuda": lambda: _gpt2(12, (8, 1024)),
}
