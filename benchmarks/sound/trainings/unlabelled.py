"""Generative and self-supervised models in PyTorch."""

import torch
import torch.nn.functional as F
from sklearn.datasets import make_moons
from torch import nn, optim
from torch.optim import swa_utils

from benchmarks.sound.data import digits, learnt
from benchmarks.sound.nets import batches, conv, error_rate, mlp, predict, tensors, update


def variational_autoencoder():
    """A VAE whose reconstruction and divergence are both summed over the batch."""

    def negative_elbo(x):
        mean, log_var = model[0](x).chunk(2, 1)
        logits = model[1](mean + torch.randn_like(mean) * (log_var / 2).exp())
        divergence = (mean**2 + log_var.exp() - log_var - 1).sum() / 2
        return F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + divergence

    x, _, x_val, _ = ((a > 0.5).float() for a in tensors(digits(64)))
    model = nn.ModuleList([mlp(64, 128, 12), mlp(6, 128, 64)])
    optimizer = optim.Adam(model.parameters(), 2e-3)
    for _ in range(40):
        model.train()
        for (images,) in batches(x):
            update(optimizer, negative_elbo(images))
        model.eval()
        with torch.no_grad():
            error = negative_elbo(x_val).item() / len(x_val)
    assert learnt(error, 64 * F.binary_cross_entropy(x.mean(0).expand_as(x_val), x_val))


def adversarial_digits():
    """A non-saturating GAN with two optimizers, judged by nearest neighbours both ways."""

    def loss_on(images, label):
        return F.binary_cross_entropy(critic(images), torch.full((len(images), 1), label))

    def gap(images):
        distances = torch.cdist(images, x_val)
        return distances.amin(0).mean() + distances.amin(1).mean()

    x, _, x_val, _ = (2 * a - 1 for a in tensors(digits(64)))
    hidden = [nn.Linear(16, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()]
    generator = nn.Sequential(*hidden, nn.Linear(128, 64), nn.Tanh())
    critic = nn.Sequential(mlp(64, 128, 64, 1, act=lambda: nn.LeakyReLU(0.2)), nn.Sigmoid())
    for_generator, for_critic = (
        optim.Adam(m.parameters(), 1e-3, (0.5, 0.999)) for m in (generator, critic)
    )
    for _ in range(32):
        for (real,) in batches(x):
            fake = generator(torch.randn(len(real), 16))
            update(for_critic, loss_on(real, 1.0) + loss_on(fake.detach(), 0.0))
            update(for_generator, loss_on(fake, 1.0))
    assert learnt(gap(predict(generator, torch.randn(500, 16))), gap(x.mean(0, keepdim=True)))


def diffusion_with_average():
    """A denoising diffusion model of two moons, validated on a moving average of its weights."""

    def loss_on(net, x):
        t, noise = torch.randint(100, (len(x), 1)), torch.randn_like(x)
        noisy = signal[t].sqrt() * x + (1 - signal[t]).sqrt() * noise
        phases = t * torch.logspace(-2, 0, 4)
        return F.mse_loss(net(torch.cat([noisy, phases.sin(), phases.cos()], 1)), noise)

    val, train = torch.tensor(make_moons(6000, noise=0.05)[0]).float().tensor_split([1000])
    signal, model = (1 - torch.linspace(1e-3, 0.1, 100)).cumprod(0), mlp(10, 64, 64, 2, act=nn.SiLU)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.99))
    optimizer = optim.AdamW(model.parameters(), 2e-3)
    for _ in range(30):
        for (points,) in batches(train, size=128):
            update(optimizer, loss_on(model, points))
            average.update_parameters(model)
    with torch.no_grad():
        assert learnt(loss_on(average.eval(), val), 0.5)


def contrastive_then_probe():
    """SimCLR on two noisy views of each image, and then a linear probe on frozen features."""
    x, y, x_val, y_val = tensors(digits(1, 8, 8))
    encoder = nn.Sequential(conv(1, 16, 2), conv(16, 32, 2), nn.Flatten())
    model, probe = nn.Sequential(encoder, mlp(128, 64, 32)), nn.Linear(128, 10)
    optimizer = optim.Adam(model.parameters(), 2e-3, weight_decay=1e-6)
    for _ in range(15):
        for (images,) in batches(x, drop_last=True):
            views = images.repeat(2, 1, 1, 1)
            z = F.normalize(model(F.dropout(views, 0.1) + 0.2 * torch.randn_like(views)))
            logits = (z @ z.T / 0.5).masked_fill(torch.eye(128, dtype=torch.bool), -torch.inf)
            update(optimizer, F.cross_entropy(logits, torch.arange(128).roll(64)))
    optimizer, features = optim.SGD(probe.parameters(), 0.05, 0.9), predict(encoder, x)
    for _ in range(10):
        for rows, labels in batches(features, y):
            update(optimizer, F.cross_entropy(probe(rows), labels))
    assert learnt(error_rate(predict(probe, predict(encoder, x_val)), y_val), 0.15)
