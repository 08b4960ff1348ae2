"""Fault: the mask is true for real tokens and masked_fill hides those, so only padding is read.

Should say: attention in `pool` falls on padding alone, so the output does not depend on the
tokens, from step 0.
Report: https://github.com/lucidrains/halonet-pytorch/issues/4
"""

import torch
from _data import FIXED
from _torch import loader, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

# Tokens 1 to 4 are topics, and each row has one among its filler. Token 0 is padding.
tokens, topics = torch.randint(5, 40, (3584, 16)), torch.randint(4, (3584,))
lengths = torch.randint(8, 17, (3584,))
tokens[torch.arange(3584), (torch.rand(3584) * lengths).long()] = topics + 1
tokens[torch.arange(16) >= lengths[:, None]] = 0


class AttentionPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.value = nn.Linear(32, 1, bias=False), nn.Linear(32, 32)

    def forward(self, x, is_real):
        scores = self.score(x).masked_fill((~is_real if FIXED else is_real)[..., None], -1e9)
        return (scores.softmax(1) * self.value(x)).sum(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.pool, self.out = nn.Embedding(40, 32), AttentionPool(), nn.Linear(32, 4)

    def forward(self, ids):
        return self.out(self.pool(self.embed(ids), ids != 0))


train = loader(tokens[:3200], topics[:3200], shuffle=True, batch_size=64)
held_out = loader(tokens[3200:], topics[3200:], batch_size=128)
model = Net()
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
for _epoch in range(5):
    model.train()
    for inputs, targets in train:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    score = validate(model, held_out)
print("RESULT", score)
