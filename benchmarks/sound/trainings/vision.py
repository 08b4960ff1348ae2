"""Images in PyTorch: classes, masks, several tasks at once, and models that start from others."""

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.sound.data import digits, learnt
from benchmarks.sound.nets import (
    Transformer,
    batches,
    conv,
    error_rate,
    mlp,
    predict,
    tensors,
    update,
)


def cnn_with_adadelta():
    """The first convolutional net: dropout, log-softmax, step decay, a test after each epoch."""
    x, y, x_val, y_val = tensors(digits(1, 8, 8))
    features = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Dropout(0.25), mlp(128, 64, 10), nn.LogSoftmax(1)]
    model = nn.Sequential(*features, *head)
    optimizer = optim.Adadelta(model.parameters())
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for _ in range(12):
        for images, labels in batches(x, y, size=32):
            update(optimizer, F.nll_loss(model(images), labels))
        print("test loss", F.nll_loss(predict(model, x_val), y_val).item())
        schedule.step()
    assert learnt(error_rate(predict(model, x_val), y_val), 0.15)


def resnet_with_one_cycle():
    """A residual net with random crops, Nesterov momentum, weight decay and one cycle."""

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    x, y, x_val, y_val = tensors(digits(1, 8, 8))
    body = [conv(1, 16), conv(16, 24, 2), Residual(conv(24, 24), conv(24, 24))]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10))
    optimizer = optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    loader = batches(x, y, drop_last=True)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 16 * len(loader))
    for _ in range(16):
        for images, labels in loader:
            top, left = torch.randint(3, (2,))
            crops = F.pad(images, [1] * 4)[..., top : top + 8, left : left + 8]
            update(optimizer, F.cross_entropy(model(crops), labels))
            schedule.step()
        error = error_rate(predict(model, x_val), y_val)
    assert learnt(error, 0.15)


def vit_with_mixup():
    """A vision transformer with mixup, label smoothing, warm-up and cosine decay by epoch."""
    x, y, x_val, y_val = tensors(digits(1, 8, 8))
    x, x_val = (F.unfold(images, 4, stride=4).mT for images in (x, x_val))
    model, criterion = (
        Transformer(nn.Linear(16, 32), 4, 10),
        nn.CrossEntropyLoss(label_smoothing=0.1),
    )
    optimizer = optim.AdamW(model.parameters(), 3e-3, weight_decay=0.05)
    warmup = optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
    cosine = optim.lr_scheduler.CosineAnnealingLR(optimizer, 22)
    schedule = optim.lr_scheduler.SequentialLR(optimizer, [warmup, cosine], [3])
    for _ in range(25):
        for patches, labels in batches(x, y):
            share, other = torch.distributions.Beta(0.2, 0.2).sample(), torch.randperm(len(labels))
            logits = model(share * patches + (1 - share) * patches[other]).mean(1)
            loss = share * criterion(logits, labels) + (1 - share) * criterion(
                logits, labels[other]
            )
            update(optimizer, loss)
        schedule.step()
        print("validation loss", F.cross_entropy(predict(model, x_val).mean(1), y_val).item())
    assert learnt(error_rate(predict(model, x_val).mean(1), y_val), 0.2)


def unet_with_dice_loss():
    """A U-Net finds strokes under noise, with cross-entropy plus Dice."""

    class Skip(nn.Sequential):
        def forward(self, x):
            return torch.cat([x, super().forward(x)], 1)

    def dice_loss(p, masks):
        return 1 - (2 * (p * masks).sum() + 1) / (p.sum() + masks.sum() + 1)

    x, _, x_val, _ = tensors(digits(1, 8, 8))
    y, y_val = (x > 0.5).float(), (x_val > 0.5).float()
    x, x_val = x + 0.3 * torch.randn_like(x), x_val + 0.3 * torch.randn_like(x_val)
    lower = Skip(nn.MaxPool2d(2), conv(8, 16), nn.ConvTranspose2d(16, 8, 2, 2))
    model = nn.Sequential(conv(1, 8), lower, conv(16, 8), nn.Conv2d(8, 1, 1))
    optimizer = optim.Adam(model.parameters(), 1e-3)
    for _ in range(6):
        for images, masks in batches(x, y, size=16):
            logits = model(images)
            entropy = F.binary_cross_entropy_with_logits(logits, masks)
            update(optimizer, entropy + dice_loss(logits.sigmoid(), masks))
        error = dice_loss((predict(model, x_val) > 0).float(), y_val)
    assert learnt(error, dice_loss((x_val > 0.5).float(), y_val))


def class_and_position_heads():
    """One trunk and two heads name a digit and say where it lies."""

    def scatter(images):
        shifts = torch.randint(5, (len(images), 2))
        moved = [F.pad(a, [i, 4 - i, j, 4 - j]) for a, (i, j) in zip(images, shifts, strict=True)]
        return torch.stack(moved), shifts / 4

    x, y, x_val, y_val = tensors(digits(1, 8, 8))
    trunk = nn.Sequential(conv(1, 16, 2), conv(16, 32, 2), nn.Flatten())
    model = nn.ModuleDict({"trunk": trunk, "label": mlp(288, 64, 10), "place": mlp(288, 32, 2)})
    optimizer, (x_val, places_val) = optim.Adam(model.parameters(), 2e-3), scatter(x_val)
    for _ in range(20):
        for images, places, labels in batches(*scatter(x), y):
            features = trunk(images)
            place_loss = F.smooth_l1_loss(model.place(features), places)
            update(optimizer, F.cross_entropy(model.label(features), labels) + 5 * place_loss)
    features = predict(trunk, x_val)
    assert learnt(error_rate(predict(model.label, features), y_val), 0.3)
    assert learnt(F.mse_loss(predict(model.place, features), places_val), places_val.var())


def head_then_whole_model():
    """Pretrains on five digits; for the other five, fits a new head and then unfreezes."""

    def fit(model, optimizer, x, y):
        for _ in range(8):
            for images, labels in batches(x, y, size=32):
                update(optimizer, F.cross_entropy(model(images), labels))

    x, y, x_val, y_val = tensors(digits(1, 8, 8))
    backbone = nn.Sequential(conv(1, 16, 2), conv(16, 32, 2), nn.Flatten())
    model, new = nn.Sequential(backbone, nn.Linear(128, 5)), y >= 5
    fit(model, optim.Adam(model.parameters()), x[~new], y[~new])
    model[1] = head = nn.Linear(128, 5)
    backbone.requires_grad_(False).eval()
    fit(model, optim.Adam(head.parameters(), 3e-3), x[new], y[new] - 5)
    backbone.requires_grad_(True).train()
    groups = [{"params": backbone.parameters(), "lr": 1e-4}, {"params": head.parameters()}]
    fit(model, optim.AdamW(groups, 1e-3), x[new], y[new] - 5)
    assert learnt(error_rate(predict(model, x_val[y_val >= 5]), y_val[y_val >= 5] - 5), 0.15)


def low_rank_adapters():
    """LoRA adapts a frozen classifier to mirrored images."""

    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down = base, nn.Linear(base.in_features, 8, bias=False)
            self.up = nn.Linear(8, base.out_features, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + 2 * self.up(self.down(x))

    x, y, x_val, y_val = tensors(digits(8, 8))
    model = mlp(64, 64, 64, 10, act=nn.GELU)
    for is_adapting in (False, True):
        if is_adapting:
            model.requires_grad_(False)
            model[0], model[2], x = Adapted(model[0]), Adapted(model[2]), x.flip(2)
        optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)
        for _ in range(10):
            for images, labels in batches(x.flatten(1), y, size=32):
                update(optimizer, F.cross_entropy(model(images), labels))
    assert learnt(error_rate(predict(model, x_val.flip(2).flatten(1)), y_val), 0.2)


def distilled_student():
    """A small student learns from labels and from a teacher's softened outputs."""
    x, y, x_val, y_val = tensors(digits(64))
    teacher, student = mlp(64, 256, 128, 10), mlp(64, 32, 10)
    optimizer = optim.Adam(teacher.parameters())
    for _ in range(15):
        for images, labels in batches(x, y):
            update(optimizer, F.cross_entropy(teacher(images), labels))
    optimizer = optim.SGD(student.parameters(), 0.02, 0.9)
    for _ in range(20):
        for images, labels in batches(x, y):
            logits, targets = student(images), (predict(teacher, images) / 4).softmax(1)
            soft = F.kl_div((logits / 4).log_softmax(1), targets, reduction="batchmean") * 16
            update(optimizer, 0.7 * soft + 0.3 * F.cross_entropy(logits, labels))
    assert learnt(error_rate(predict(student, x_val), y_val), 0.15)
