"""Fault: a reentrant checkpoint is given plain data, so nothing inside it gets a gradient.

Should say: `encoder` is in the optimizer but has no gradient and never changes, from step 0.
Report: https://github.com/ai2cm/ace/pull/1493
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 10))

    def forward(self, x):
        return self.decoder(checkpoint(self.encoder, x, use_reentrant=not FIXED))


train, held_out = digit_loaders()
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for _epoch in range(6):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
