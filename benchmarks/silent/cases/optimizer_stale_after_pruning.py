"""Fault: pruning swaps in smaller layers, and fine-tuning goes on with the old optimizer.

Should say: from step 132 layers 0 and 2 are new, and the optimizer holds the ones they replaced.
Report: https://github.com/microsoft/nni/issues/4521
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


@torch.no_grad()
def prune(model, width):
    first, second = model[0], model[2]
    kept = first.weight.norm(dim=1).topk(width).indices
    model[0], model[2] = nn.Linear(64, width), nn.Linear(width, 32)
    model[0].load_state_dict({"weight": first.weight[kept], "bias": first.bias[kept]})
    model[2].load_state_dict({"weight": second.weight[:, kept], "bias": second.bias})


train, held_out = digit_loaders()
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for epoch in range(8):
    if epoch == 3:
        prune(model, 24)
        if FIXED:
            optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    model.train()
    for inputs, targets in train:
        model.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
