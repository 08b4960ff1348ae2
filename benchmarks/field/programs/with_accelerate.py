"""Loops under accelerate, with models of transformers and diffusers."""

import diffusers
import torch
import transformers
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from ledger import Training, main, program
from sklearn.model_selection import KFold
from tables import Split, digits
from torch.nn import functional

IMAGES = digits(1, 8, 8)


def fit(model, loss_of, data=IMAGES, epochs=4, rate=3e-3, after_step=None, **options):
    """`loss_of(model, x, y)` gives a batch's loss, in training and in each epoch's validation."""
    accelerator, training, parts = Accelerator(cpu=True, **options), Training(), []
    batches, held = data.loaders()
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
    for _ in range(epochs):
        model.train()
        for x, y in batches:
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_of(model, x, y))
                parts.append(loss.item() / accelerator.gradient_accumulation_steps)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1)
                    training.step(*parts)
                    parts.clear()
                optimizer.step()
                optimizer.zero_grad()
            if after_step:
                after_step()
        model.eval()
        with torch.no_grad():
            training.validated(torch.stack([loss_of(model, x, y) for x, y in held]).mean())
    training.finish(model)
    accelerator.end_training()
    return training


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_channels=1, num_labels=10, **sizes)
    return transformers.ResNetForImageClassification(config)


def own_loss(model, x, y):
    return model(x, labels=y).loss


@program
def accelerate_tuples():
    """A ResNet that returns its loss in a tuple, with gradient accumulation."""

    def loss_of(model, x, y):
        return model(x, labels=y, return_dict=False)[0]

    fit(resnet(), loss_of, epochs=6, gradient_accumulation_steps=2).assert_fell(to=0.2)


@program
def accelerate_cross_validation():
    """Three folds of a ResNet, in bfloat16."""
    x, y = IMAGES.x[:1152], IMAGES.y[:1152]
    for kept, held in KFold(3).split(x):
        fold = Split(x[kept], y[kept], x[held], y[held])
        fit(resnet(), own_loss, fold, epochs=3, mixed_precision="bf16").assert_fell(to=0.4)


@program(ranks=2)
def accelerate_two_ranks():
    """A ResNet under DDP, on two ranks."""
    fit(resnet(), own_loss, epochs=5).assert_fell(to=0.2)


@program
def diffusers_ddpm():
    """Diffusion: a U-Net learns to predict noise, with an average of its weights."""
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 4}
    model = diffusers.UNet2DModel(8, 1, 1, **blocks, **sizes)
    schedule, average = diffusers.DDPMScheduler(), EMAModel(model.parameters())

    def loss_of(model, x, _):
        noise, times = torch.randn_like(x), torch.randint(1000, [len(x)])
        return functional.mse_loss(model(schedule.add_noise(x, noise, times), times).sample, noise)

    training = fit(model, loss_of, epochs=3, after_step=lambda: average.step(model.parameters()))
    training.finish(model, *average.shadow_params)
    training.assert_fell(to=0.25)


AUTOENCODER = {"in_channels": 1, "out_channels": 1, "block_out_channels": [8], "norm_num_groups": 4}


@program(misses="validation")
def diffusers_vae():
    """A VAE, called through `encode` and `decode`."""

    def loss_of(model, x, _):
        posterior = model.encode(x).latent_dist
        error = functional.mse_loss(model.decode(posterior.sample()).sample, x)
        return error + 1e-3 * posterior.kl().mean()

    model = diffusers.AutoencoderKL(latent_channels=1, **AUTOENCODER)
    fit(model, loss_of, epochs=2).assert_fell(to=0.4)


@program
def diffusers_vq_vae():
    """A VQ-VAE, with its commitment loss."""

    def loss_of(model, x, _):
        output = model(x)
        return functional.l1_loss(output.sample, x) + output.commit_loss

    model = diffusers.VQModel(num_vq_embeddings=16, **AUTOENCODER)
    fit(model, loss_of, epochs=2).assert_fell(to=0.6)


if __name__ == "__main__":
    main()
