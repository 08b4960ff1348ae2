"""Fault: a StepLR that counts epochs is stepped after every batch.

Should say: the learning rate is cut tenfold at step 5 and every 5 steps after, so nothing is
learnt after about step 15.
Report: https://github.com/Lornatang/SRGAN-PyTorch/issues/1
"""

import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

train, held_out = digit_loaders()
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.1)
for _epoch in range(8):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        if not FIXED:
            scheduler.step()
    if FIXED:
        scheduler.step()
    score = validate(model, held_out)
print("RESULT", score)
