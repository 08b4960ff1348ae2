"""Lightning's `Trainer` and callbacks, with torchvision's models."""

import lightning
import torch
from ledger import Training, main, program
from lightning.pytorch import callbacks
from tables import digits
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_avg_fn
from torchvision.ops import MLP

DATA = digits()


class Account(lightning.Callback):
    def __init__(self):
        self.training, self.parts, self.updates = Training(), [], 0

    def on_before_backward(self, trainer, module, loss):
        self.parts.append(loss.item())

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > self.updates:
            self.training.step(sum(self.parts))
            self.parts, self.updates = [], trainer.global_step

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.training.validated(trainer.callback_metrics["val_loss"])


def fit(module, loaders, *more, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    account = Account()
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[account, *more], **quiet, **settings)
    trainer.fit(module, *loaders)
    account.training.finish(module)
    return trainer, account.training


class Classifier(lightning.LightningModule):
    def __init__(self, norm=None):
        super().__init__()
        self.network = MLP(64, [64, 64, 10], norm)

    def training_step(self, batch):
        return functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


@program
def lightning_classifier():
    """A classifier with accumulation and clipping, whose reloaded copy is then tested."""
    best = callbacks.ModelCheckpoint(monitor="val_loss")
    settings = {"max_epochs": 8, "accumulate_grad_batches": 2, "gradient_clip_val": 1}
    trainer, training = fit(Classifier(), loaders := DATA.loaders(), best, **settings)
    trainer.test(Classifier.load_from_checkpoint(best.best_model_path), loaders[1], verbose=False)
    training.assert_fell(to=0.15)


@program
def lightning_swa():
    """Stochastic weight averaging, with a last pass that renews the batch norms."""
    averaging = callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=4, annealing_epochs=2)
    module = Classifier(nn.BatchNorm1d)
    fit(module, DATA.loaders(), averaging, max_epochs=7)[1].assert_fell(to=0.15)
    assert DATA.accuracy(module.network.eval()) > 0.95


@program
def lightning_ema():
    """A moving average of the weights, swapped in for each validation."""
    averaging = callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(0.95))
    fit(Classifier(), DATA.loaders(), averaging, max_epochs=6)[1].assert_fell(to=0.15)


@program
def lightning_gan():
    """A GAN on digits, whose generator goes first with the critic frozen."""

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator = nn.Sequential(MLP(16, [64, 64]), nn.Tanh())
            self.critic = MLP(64, [64, 1], activation_layer=nn.LeakyReLU)

        def forward(self, count):
            return self.generator(torch.randn(count, 16))

        def training_step(self, batch):
            real = batch[0]
            for turn, optimizer in enumerate(self.optimizers()):
                with self.toggled_optimizer(optimizer):
                    fake = self.critic(self(len(real)))
                    scores = torch.cat([self.critic(real), -fake]) if turn else fake
                    optimizer.zero_grad()
                    self.manual_backward(functional.softplus(-scores).mean())
                    optimizer.step()

        def configure_optimizers(self):
            parts = self.generator, self.critic
            return [torch.optim.Adam(each.parameters(), 1e-3, (0.5, 0.999)) for each in parts]

    def distance():
        with torch.no_grad():
            return torch.cdist(gan(500), DATA.tensors().x).min(0).values.mean()

    gan = Gan()
    before = distance()
    fit(gan, DATA.loaders()[:1], max_epochs=15)
    assert distance() < 0.75 * before, (before, distance())


@program
def lightning_unfreezing():
    """`BackboneFinetuning`: a head learns alone, then the layers below it join."""

    class Staged(Classifier):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = MLP(64, [128, 64]), nn.Linear(64, 10)
            self.network = nn.Sequential(self.backbone, self.head)

        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), 1e-2)

    unfreezing = callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=3)
    fit(Staged(), DATA.loaders(), unfreezing, max_epochs=6)[1].assert_fell(to=0.15)


if __name__ == "__main__":
    main()
