"""The tutorial's script: a classifier with two bugs. docs/tutorial.md finds and mends them."""

import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = points[:, :4].argmax(1)

model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4), nn.Softmax(1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

for x, y in zip(points.split(32), labels.split(32), strict=True):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()

print(f"last loss: {loss.item():.2f}")
