"""Fault: __getitem__ normalizes a view of the stored data, so each epoch normalizes it again.

Should say: the training inputs' mean and spread jump at step 44 and with every epoch after.
Report: https://github.com/pytorch/vision/issues/680
"""

import torch
from _data import FIXED, digits
from _torch import loader, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)

x, y, held_x, held_y = digits()
MEAN, STD = float(x.mean()), float(x.std())


class Digits(Dataset):
    def __len__(self):
        return len(y)

    def __getitem__(self, index):
        image = torch.from_numpy(x[index].copy() if FIXED else x[index])
        return image.sub_(MEAN).div_(STD), y[index]


train = DataLoader(Digits(), 32, shuffle=True)
held_out = loader((held_x - MEAN) / STD, held_y, batch_size=128)
model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
for _epoch in range(6):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
