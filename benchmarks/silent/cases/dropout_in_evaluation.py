"""Fault: F.dropout is not told the model's mode, so it drops in evaluation too.

Should say: in eval mode the input of `out` is still dropped at random, from the first validation,
after step 43.
Report: https://github.com/rixwew/pytorch-fm/issues/21
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 48), nn.Linear(48, 10)

    def forward(self, x):
        x = self.hidden(x).relu()
        return self.out(F.dropout(x, 0.5, self.training) if FIXED else F.dropout(x, 0.5))


train, held_out = digit_loaders()
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _epoch in range(7):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
