"""Fault: a checkpoint's keys begin with "module.", and strict=False lets none of them load.

Should say: load_state_dict matched no key of `backbone`, which is still random at step 0.
Report: https://github.com/megvii-model/ShuffleNet-Series/issues/37
"""

import torch
from _data import FIXED, digits
from _torch import digit_loaders, validate
from sklearn.neural_network import MLPClassifier
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

# This stands for weights that were trained elsewhere, and saved from DataParallel.
source = MLPClassifier((64, 32), learning_rate_init=0.01, tol=0.02, random_state=0).fit(
    *digits()[:2]
)
checkpoint = {}
for index in range(2):
    checkpoint[f"module.{2 * index}.weight"] = torch.tensor(source.coefs_[index].T)
    checkpoint[f"module.{2 * index}.bias"] = torch.tensor(source.intercepts_[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.backbone(x))


train, held_out = digit_loaders()
model = Net()
if FIXED:
    checkpoint = {key.removeprefix("module."): value for key, value in checkpoint.items()}
model.backbone.load_state_dict(checkpoint, strict=False)
optimizer = torch.optim.AdamW(
    [{"params": model.backbone.parameters(), "lr": 1e-4}, {"params": model.head.parameters()}], 3e-3
)
for _epoch in range(6):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
