"""Fault: each split numbers the classes that it holds, and validation lacks one.

Should say: validation's labels from 2 up mean other classes than training's, from the first
validation, after step 43.
Report: https://github.com/huggingface/pytorch-image-models/issues/957
"""

import torch
from _data import FIXED, digits
from _torch import loader, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


def numbered(names, known):
    number = {name: index for index, name in enumerate(sorted(set(known)))}
    return [number[name] for name in names]


x, names, held_x, held_names = digits()
held_x, held_names = held_x[held_names != 2], held_names[held_names != 2]
train = loader(x, numbered(names, names), shuffle=True)
held_out = loader(held_x, numbered(held_names, names if FIXED else held_names), batch_size=128)
model = nn.Sequential(
    nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
)
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _epoch in range(6):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
