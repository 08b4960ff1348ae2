"""Fault: the data is stored class by class, and the loader does not shuffle.

Should say: nearly every batch holds one class only, from step 0.
Report: https://github.com/Deci-AI/super-gradients/issues/416
"""

import torch
from _data import FIXED, digits
from _torch import loader, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

x, y, held_x, held_y = digits()
by_class = y.argsort(kind="stable")
train = loader(x[by_class], y[by_class], shuffle=FIXED)
held_out = loader(held_x, held_y, batch_size=128)
model = nn.Sequential(
    nn.Unflatten(1, (1, 8, 8)),
    nn.Conv2d(1, 8, 3, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(288, 10),
)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
for _epoch in range(5):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
