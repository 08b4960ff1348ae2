"""Fault: gradients are cleared once an epoch, so each update adds all the earlier batches' too.

Should say: gradients are not cleared between updates, in every layer, from step 1.
Report: https://github.com/pytorch/pytorch/issues/47175
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

train, held_out = digit_loaders()
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _epoch in range(6):
    model.train()
    optimizer.zero_grad()
    for inputs, targets in train:
        if FIXED:
            optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
