"""The pieces that the PyTorch trainings share."""

from itertools import pairwise

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def tensors(arrays):
    return map(torch.tensor, arrays)


def batches(*columns, size=64, shuffle=True, **options):
    return DataLoader(TensorDataset(*columns), size, shuffle, **options)


def mlp(*widths, act=nn.ReLU):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def conv(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def predict(model, *inputs):
    was_training = model.training
    outputs = model.eval()(*inputs)
    model.train(was_training)
    return outputs


def error_rate(logits, labels):
    return (logits.argmax(-1) != labels).float().mean().item()


class Transformer(nn.Module):
    def __init__(self, embed, length, outputs, dropout=0.0):
        super().__init__()
        self.embed, self.position = embed, nn.Parameter(torch.randn(length, 32) * 0.02)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = [nn.TransformerEncoderLayer(32, 2, 64, dropout, **options) for _ in range(2)]
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, outputs))

    def forward(self, x, mask=None):
        x = self.embed(x) + self.position
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, embed, core, outputs):
        super().__init__()
        self.embed, self.core = embed, core
        self.head = nn.Linear(core.hidden_size * (1 + core.bidirectional), outputs)

    def forward(self, x, state=None):
        x, state = self.core(self.embed(x), state)
        return self.head(x), state
