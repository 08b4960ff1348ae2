"""Fault: attention's softmax runs over the batch's axis, not over time.

Should say: samples of a batch leak into each other in `attention.softmax`, from step 0.
Report: https://github.com/PetrochukM/PyTorch-NLP/issues/2
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.softmax = nn.Linear(32, 32), nn.Softmax(dim=-1 if FIXED else 0)

    def forward(self, states):
        scores = torch.einsum("bw,btw->bt", self.query(states[:, -1]), states)
        return torch.einsum("bt,btw->bw", self.softmax(scores), states)


class RowReader(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.attention = nn.GRU(8, 32, batch_first=True), Attention()
        self.out = nn.Linear(32, 10)

    def forward(self, images):
        return self.out(self.attention(self.gru(images.view(-1, 8, 8))[0]))


train, held_out = digit_loaders()
model = RowReader()
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _epoch in range(7):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
