"""Fault: validation calls model.eval(), and nothing calls model.train() again.

Should say: training goes on in eval mode from step 1, so batch norms 1 and 5 neither normalize
their batches nor update their statistics, and dropout 3 is off.
Report: https://github.com/wkentaro/pytorch-fcn/pull/56
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

train, held_out = digit_loaders()
model = nn.Sequential(
    nn.Linear(64, 64),
    nn.BatchNorm1d(64),
    nn.ReLU(),
    nn.Dropout(0.1),
    nn.Linear(64, 64),
    nn.BatchNorm1d(64),
    nn.ReLU(),
    nn.Linear(64, 10),
)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
model.train()
for epoch in range(5):
    for index, (inputs, targets) in enumerate(train):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        if (epoch * len(train) + index) % 40 == 0:
            print(validate(model, held_out))
            if FIXED:
                model.train()
print("RESULT", validate(model, held_out))
