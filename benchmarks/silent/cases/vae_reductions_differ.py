"""Fault: the reconstruction loss is a mean and the KL term a sum, so the KL term wins.

Should say: the outputs of `mean` and `log_variance` collapse to 0 in about the first 50 steps, and
the decoder ignores its input.
Report: https://github.com/zdebruine/MMVAE/pull/19
"""

import torch
from _data import FIXED
from _torch import digit_loaders
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ELU())
        self.mean, self.log_variance = nn.Linear(64, 4), nn.Linear(64, 4)
        self.decoder = nn.Sequential(nn.Linear(4, 64), nn.ELU(), nn.Linear(64, 64))

    def forward(self, x):
        hidden = self.encoder(x)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        noise = torch.randn_like(mean) * (log_variance / 2).exp() if self.training else 0
        return self.decoder(mean + noise), mean, log_variance


train, held_out = digit_loaders()
model = VAE()
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _epoch in range(8):
    for images, _ in train:
        logits, mean, log_variance = model(images)
        error = F.binary_cross_entropy_with_logits(
            logits, images, reduction="sum" if FIXED else "mean"
        )
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        optimizer.zero_grad()
        ((error + divergence) / len(images)).backward()
        optimizer.step()
with torch.no_grad():
    images = held_out.dataset.tensors[0]
    missed = (model.eval()(images)[0].sigmoid() - images).square().mean() / images.var(0).mean()
print(f"RESULT share of held-out variance reconstructed {1 - missed:.3f}")
