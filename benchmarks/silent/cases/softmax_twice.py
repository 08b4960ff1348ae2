"""Fault: the model ends in a softmax, and CrossEntropyLoss applies another.

Should say: the loss wants logits and gets probabilities from layer `softmax`, from step 0.
Report: https://github.com/shaoxiongji/federated-learning/issues/9
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 64), nn.Linear(64, 10)
        self.softmax = nn.Identity() if FIXED else nn.Softmax(dim=1)

    def forward(self, x):
        return self.softmax(self.out(self.hidden(x).relu()))


train, held_out = digit_loaders()
model, criterion = Net(), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
for _epoch in range(6):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = criterion(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out, criterion)
print("RESULT", score)
