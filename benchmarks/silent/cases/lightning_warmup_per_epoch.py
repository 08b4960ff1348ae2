"""Fault: a schedule that counts steps is stepped once an epoch, so its warm-up never ends.

Should say: the learning rate stays far below its peak, from step 0 to the end, as the scheduler
moves only every 44 steps.
Report: https://github.com/galilai-group/stable-worldmodel/issues/280
"""

import lightning
import torch
from _data import FIXED
from _torch import digit_loaders, validate
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

EPOCHS, WARMUP = 6, 60
train, held_out = digit_loaders()


def warm_then_decay(step):
    total = EPOCHS * len(train)
    return min((step + 1) / WARMUP, (total - step) / (total - WARMUP))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 5e-3)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_then_decay)
        return [optimizer], [{"scheduler": scheduler, "interval": "step" if FIXED else "epoch"}]


model = Classifier()
lightning.Trainer(
    max_epochs=EPOCHS,
    accelerator="cpu",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, train, held_out)
print("RESULT", validate(model, held_out))
