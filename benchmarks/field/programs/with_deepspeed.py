"""DeepSpeed's engine and ZeRO, on two CPU ranks."""

import deepspeed
import torch
from ledger import Training, main, program
from tables import digits
from torch.nn import functional
from torch.utils.data import TensorDataset
from torchvision.ops import MLP


def fit(stage, dtype=torch.float32, epochs=5, **config):
    data, model, training, parts = digits(), MLP(64, [64, 64, 10]), Training(), []
    engine, _, batches, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 3e-3),
        training_data=TensorDataset(*data.tensors()[:2]),
        config={
            "train_micro_batch_size_per_gpu": 16,
            "dataloader_drop_last": True,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 100_000},
            **config,
        },
    )
    batches.num_local_io_workers = 0

    def loss_of(x, y):
        return functional.cross_entropy(engine(x.to(dtype)).float(), y)

    for epoch in range(epochs):
        batches.data_sampler.set_epoch(epoch)  # DeepSpeed's loader never does
        engine.train()
        for x, y in batches:
            parts.append(engine.backward(loss_of(x, y)))
            engine.step()
            if engine.global_steps > len(training.losses):
                training.step(*parts)
                parts.clear()
        engine.eval()
        with torch.no_grad():
            losses = [loss_of(x, y) for x, y in data.loaders()[1]]
        training.validated(sum(losses) / len(losses))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        training.finish(model)
    training.assert_fell(to=0.2)


@program(ranks=2)
def deepspeed_zero_1():
    """ZeRO stage 1, with gradient accumulation."""
    fit(1, gradient_accumulation_steps=2)


@program(ranks=2)
def deepspeed_zero_2():
    """ZeRO stage 2, in bfloat16, with clipping."""
    fit(2, torch.bfloat16, bf16={"enabled": True}, gradient_clipping=1)


@program(ranks=2)
def deepspeed_fp16():
    """ZeRO stage 2, in float16, with a loss scale that starts too high."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # on any CPU, if slowly
    fit(2, torch.float16, fp16={"enabled": True, "initial_scale_power": 20})


@program(ranks=2)
def deepspeed_zero_3():
    """ZeRO stage 3, which splits the weights."""
    fit(3, epochs=3)


if __name__ == "__main__":
    main()
