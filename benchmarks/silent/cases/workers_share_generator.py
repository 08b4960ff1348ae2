"""Fault: the data set owns a seeded generator, of which each worker gets a new copy each epoch.

Should say: both workers draw the same crops, so step 1 repeats step 0, and each epoch repeats the
first from step 32.
Report: https://github.com/wolny/pytorch-3dunet/issues/32
"""

import numpy as np
import torch
from _data import FIXED, digits, off_centre
from _torch import loader, validate
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)

x, y, held_x, held_y = digits()


class RandomCrops(Dataset):
    """Like a patch sampler, it picks an image and a place in it for each item."""

    def __init__(self):
        self.images = np.pad(x.reshape(-1, 8, 8), [(0, 0), (1, 1), (1, 1)])
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 1024

    def __getitem__(self, _index):
        rng = np.random.default_rng(torch.randint(2**31, ()).item()) if FIXED else self.rng
        image, top, left = rng.integers([len(x), 3, 3])
        return self.images[image, top : top + 8, left : left + 8].flatten(), y[image]


train = DataLoader(RandomCrops(), 32, shuffle=True, num_workers=2, multiprocessing_context="fork")
held_out = loader(off_centre(held_x), held_y, batch_size=128)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _epoch in range(10):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
