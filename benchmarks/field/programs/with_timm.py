"""timm's models, losses, optimizers and tasks, on digits."""

import timm
import torch
from ledger import Training, main, program
from tables import digits
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.models import ConvNeXt, VisionTransformer
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.task import LogitDistillationTask
from timm.utils import ModelEmaV3
from torch.nn import functional

DATA = digits(1, 8, 8)


def fit(model, loss_of, optimizer, epochs, average=None):
    """Each epoch validates the model, or its average."""
    training, (batches, held) = Training(), DATA.loaders()
    rate = optimizer.param_groups[0]["lr"]
    warmup = {"warmup_t": 10, "warmup_lr_init": rate / 10}
    schedule = CosineLRScheduler(optimizer, epochs * len(batches), t_in_epochs=False, **warmup)
    judged = average.module if average else model
    for _ in range(epochs):
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            (loss := loss_of(x, y)).backward()
            optimizer.step()
            training.step(loss)
            schedule.step_update(len(training.losses))
            if average:
                average.update(model)
        model.eval()
        with torch.inference_mode():
            losses = [functional.cross_entropy(judged(x), y) for x, y in held]
        training.validated(sum(losses) / len(losses))
    training.finish(model, judged)
    assert (accuracy := DATA.accuracy(judged)) > 0.8, accuracy


def plain_loss(model):
    return lambda x, y: functional.cross_entropy(model(x), y)


def convnext(width):
    sizes = {"depths": [1] * 4, "dims": [width] * 4, "kernel_sizes": 3, "patch_size": 1}
    return ConvNeXt(in_chans=1, num_classes=10, **sizes)


@program
def timm_fine_tuning():
    """The first half of a pretrained ResNet-18, fine-tuned with Nesterov momentum."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=0)
    model.maxpool = model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, 10)
    fit(model, plain_loss(model), create_optimizer_v2(model, "sgd", 0.05, 1e-4), epochs=2)


@program(misses="validation")
def timm_mixup_ema():
    """A ViT with Mixup and stochastic depth, validated on a moving average of its weights."""
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "drop_path_rate": 0.1}
    model = VisionTransformer(8, 4, in_chans=1, num_classes=10, **sizes)
    mixup, criterion = Mixup(0.2, num_classes=10), SoftTargetCrossEntropy()

    def loss_of(x, y):
        x, y = mixup(x, y)
        return criterion(model(x), y)

    optimizer = create_optimizer_v2(model, "adamw", 4e-3, 0.05)
    fit(model, loss_of, optimizer, epochs=8, average=ModelEmaV3(model, 0.9))


@program
def timm_lookahead():
    """A ConvNeXt under Lookahead, an optimizer that wraps another."""
    model = convnext(16)
    fit(model, plain_loss(model), create_optimizer_v2(model, "lookahead_adamw", 3e-3), epochs=4)


@program(misses="validation")
def timm_distillation():
    """A ConvNeXt is trained, then teaches a narrower one through `LogitDistillationTask`."""
    teacher, student = convnext(32), convnext(16)
    fit(teacher, plain_loss(teacher), create_optimizer_v2(teacher, "adamw", 2e-3), epochs=2)
    teacher.pretrained_cfg = student.pretrained_cfg = {"mean": [0.0], "std": [1.0]}
    task = LogitDistillationTask(student, teacher, task_loss_weight=0.5, verbose=False)
    optimizer = create_optimizer_v2(student, "adamw", 3e-3)
    fit(student, lambda x, y: task(x, y)["loss"], optimizer, epochs=3)


if __name__ == "__main__":
    main()
