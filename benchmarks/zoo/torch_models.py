"""The zoo's PyTorch models."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def mlp(
    inputs: int = 64,
    outputs: int = 10,
    width: int = 64,
    depth: int = 2,
    activation: Callable[[], nn.Module] = nn.ReLU,
    dropout: float = 0.0,
    norm: bool = False,
) -> nn.Sequential:
    layers: dict[str, nn.Module] = OrderedDict()
    for n in range(1, depth + 1):
        layers[f"fc{n}"] = nn.Linear(inputs if n == 1 else width, width)
        if norm:
            layers[f"bn{n}"] = nn.BatchNorm1d(width)
        layers[f"act{n}"] = activation()
        if dropout:
            layers[f"drop{n}"] = nn.Dropout(dropout)
    return nn.Sequential(OrderedDict(layers, head=nn.Linear(width, outputs)))


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class SideBranch(nn.Module):
    """The model does nearly as well without its branch, so that the loss hides a fault there."""

    def __init__(self) -> None:
        super().__init__()
        self.main, self.side = mlp(), mlp(depth=1)
        self.share = 0.05

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.share * self.side(x)


class ConvNet(nn.Module):
    """With functional activations."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 12, 3, padding=1), nn.Conv2d(12, 16, 3)
        self.head = nn.Linear(16 * 9, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.conv2(F.relu(self.conv1(x))))
        return self.head(F.max_pool2d(x, 2).flatten(1))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        nn.init.zeros_(self.bn2.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(x + self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


def resnet() -> nn.Sequential:
    stem = OrderedDict(stem=nn.Conv2d(1, 8, 3, stride=2, padding=1), one=Block(8), two=Block(8))
    return nn.Sequential(OrderedDict(stem, flat=nn.Flatten(), head=nn.Linear(128, 10)))


class LowRank(nn.Module):
    """A frozen layer with a trainable correction that starts at 0."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class Transformer(nn.Module):
    """A causal language model over bytes."""

    def __init__(self, width: int = 32, length: int = 24) -> None:
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.position = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return self.head(self.encoder(self.embed(tokens) + self.position, mask)).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(128, 16), nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(tokens))[0]).flatten(0, 1)


class Bag(nn.Module):
    """Sparse embeddings of pairs of characters, for the next character."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(128 * 128, 8, sparse=True), nn.Linear(8, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.embed(tokens * 128 + tokens.roll(1, 1))).flatten(0, 1)
