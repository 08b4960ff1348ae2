"""Ray Train's workers, on a cluster that the driver starts."""

import os
from pathlib import Path

from ledger import main, program


def train(config):
    import ray.train.torch
    import torch
    from ledger import Training, write
    from tables import digits
    from torch.nn import functional
    from torchvision.ops import MLP

    torch.manual_seed(0)
    model, training = ray.train.torch.prepare_model(MLP(64, [64, 64, 10])), Training()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    batches, held = digits().loaders()
    batches = ray.train.torch.prepare_data_loader(batches)
    for epoch in range(6):
        batches.sampler.set_epoch(epoch)
        model.train()
        for x, y in batches:
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            training.step(loss)
        model.eval()
        with torch.no_grad():
            losses = [functional.cross_entropy(model(x), y) for x, y in held]
        training.validated(loss := sum(losses) / len(losses))
        ray.train.report({"loss": loss.item()})
    training.finish(model)
    training.assert_fell(to=0.2)
    write(config["folder"], ray.train.get_context().get_world_rank())


def start_on_loopback():
    # Without this file Ray asks the clouds' metadata services, even with its usage reports off.
    Path("ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=os.getcwd(), RAY_DEDUP_LOGS="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    sizes = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100_000_000}
    quiet = {"include_dashboard": False, "logging_level": "ERROR"}
    ray.init(address="local", resources={"TPU": 0}, **sizes, **quiet)


@program
def ray_train():
    """`TorchTrainer` with two workers, which report after each epoch."""
    start_on_loopback()
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        train,
        train_loop_config={"folder": os.getcwd()},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig("digits", os.path.abspath("ray")),
    ).fit()


if __name__ == "__main__":
    main()
