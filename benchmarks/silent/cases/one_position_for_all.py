"""Fault: a colon is missing from a slice, so every token gets the same position's encoding.

Should say: `positions` adds one vector at every place, so the model cannot see order, from step 0.
Report: https://github.com/DiffPoseTalk/DiffPoseTalk/issues/20
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Positions(nn.Module):
    def __init__(self, width, longest=64):
        super().__init__()
        angles = torch.arange(longest)[:, None] * 100 ** -torch.linspace(0, 1, width // 2)
        self.register_buffer("table", torch.cat([angles.sin(), angles.cos()], 1)[None])

    def forward(self, x):
        return x + (self.table[:, : x.shape[1]] if FIXED else self.table[:, x.shape[1]])


class RowReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Linear(8, 32), Positions(32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.out = nn.Linear(32, 10)

    def forward(self, images):
        rows = self.positions(self.embed(images.view(-1, 8, 8)))
        return self.out(self.block(rows).mean(1))


train, held_out = digit_loaders()
model = RowReader()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _epoch in range(8):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
