"""What each rank runs for test_ranks.py: `torchrun -m <this> FOLDER SCENARIO...`."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import smhook
from tests.smhook_torch.diagnosis import spiking
from tests.smhook_torch.diagnosis.trainings import BAD, Net, arming, batch, hooked, train


def own_batch(number):
    return batch(number * 2 + dist.get_rank())


def run(out_dir, model, plant=None, **arguments):
    """Returns how many steps this rank began, and why it stopped."""
    begun = []

    def counting(step, part, x):
        begun.append(step)
        return plant(step, part, x) if plant else x

    try:
        train(out_dir, model, counting, data=own_batch, **arguments)
    except smhook.StopTraining as stop:
        return {"step": begun[-1], "reason": str(stop)}
    return {"step": begun[-1], "reason": None}


def on_rank(rank, plant):
    return plant if dist.get_rank() == rank else None


def healthy(out_dir):
    half = {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu", 2.0**20)}
    return run(out_dir, DistributedDataParallel(Net()), steps=55, on_finding="stop", **half)


def fault_on_the_second_rank(out_dir, fault="sqrt_at_0", **arguments):
    model = Net()
    plant = on_rank(1, arming(model.block.trap, fault))
    return run(out_dir, DistributedDataParallel(model), plant, **arguments)


def stop(out_dir):
    return fault_on_the_second_rank(out_dir, "log", steps=40, on_finding="stop")


def stop_found_by_the_chief_alone(out_dir):
    def slow(step, part, x):
        time.sleep(0.02)
        return x

    def squashed(logits, y):
        return nn.functional.cross_entropy(logits.softmax(1), y)

    model = DistributedDataParallel(Net())
    return run(out_dir, model, on_rank(1, slow), loss_of=squashed, steps=99, on_finding="stop")


def stop_under_a_scaler(out_dir):
    scaler = torch.amp.GradScaler("cpu")
    return fault_on_the_second_rank(out_dir, steps=40, on_finding="stop", scaler=scaler)


def stop_without_a_model(out_dir):
    with hooked(out_dir, on_finding="stop") as hook:
        try:
            for step in range(40):
                with hook.step():
                    hook.record_loss(float("nan") if step == BAD else 1 / (step + 1))
                    dist.all_reduce(torch.ones(1))
        except smhook.StopTraining as stop:
            return {"step": step, "reason": str(stop)}


def drift(out_dir):
    model = Net()

    def nudge(step, part, x):
        if step == 20:
            model.head.bias.data += 1e-3
        return x

    return run(out_dir, DistributedDataParallel(model), on_rank(1, nudge), steps=55)


def never_synchronised(out_dir):
    def lag(step, part, x):
        time.sleep(step == 0)  # the other rank runs far ahead
        return x

    return run(out_dir, Net(), on_rank(0, lag), steps=30)


def unrelated_models(out_dir):
    torch.manual_seed(dist.get_rank())
    return run(out_dir, Net(), steps=30)


def sharded(out_dir):
    model = fully_shard(Net())
    return run(out_dir, model, on_rank(1, arming(model.block.trap, "sqrt_at_0")))


def collective_in_forward(out_dir):
    model = Net()

    def count(module, args, output):
        dist.all_reduce(torch.ones(1))

    model.stem.register_forward_hook(count)
    return run(out_dir, DistributedDataParallel(model), on_rank(1, arming(model.block.trap, "log")))


def uncaught_stop(out_dir):
    def stop_now(finding):
        raise smhook.StopTraining(f"by request, after {finding.rule}")

    model = Net()
    plant = on_rank(1, arming(model.block.trap, "log"))
    train(out_dir, DistributedDataParallel(model), plant, steps=99, on_finding=stop_now)


def hook_on_one_rank(out_dir):
    out_dir = out_dir if dist.get_rank() == 0 else None
    return fault_on_the_second_rank(out_dir, steps=20, on_finding="stop")


def stop_by_edits_that_come_apart(out_dir):
    """The second rank learns that it may stop only after the first has a reason to."""
    config, model = Path(f"{out_dir}.{dist.get_rank()}.toml"), Net()
    config.write_text('on_finding = "warn"')
    fault = arming(model.block.trap, "log")

    def edit(step, part, x):
        if step == (1, BAD + 3)[dist.get_rank()]:
            config.write_text('on_finding = "stop"')
            time.sleep(2)
        return fault(step, part, x)

    return run(out_dir, DistributedDataParallel(model), edit, steps=99, config_file=config)


def spread_over_ranks(out_dir):
    model = spiking.Speller()
    if out_dir.name.endswith("_sharded"):
        fully_shard(model.mix)
        return fully_shard(model)
    return DistributedDataParallel(model)


def bad_rows(out_dir):
    """On the second rank."""
    rank, said = dist.get_rank(), []
    data = spiking.corrupt(spiking.BAD_ROWS * rank, seed=rank)
    spiking.spell(
        out_dir, data, spread_over_ranks(out_dir), on_finding=said.append, incidents="full"
    )
    return [each.step for each in said]


def multiplied_layer(out_dir):
    def multiply(step, model, optimizer):
        if step == spiking.AT:
            getattr(model, "module", model).mix.weight.mul_(300)

    data = spiking.text(seed=dist.get_rank())
    spiking.spell(out_dir, data, spread_over_ranks(out_dir), tamper=multiply)


def sound_text(out_dir):
    spiking.spell(out_dir, spiking.text(seed=dist.get_rank()), spread_over_ranks(out_dir))


bad_rows_sharded, multiplied_layer_sharded = bad_rows, multiplied_layer
sound_text_sharded = sound_text


if __name__ == "__main__":
    dist.init_process_group("gloo")
    folder, rank = Path(sys.argv[1]), dist.get_rank()
    for scenario in sys.argv[2:]:
        torch.manual_seed(0)
        result = globals()[scenario](folder / scenario)
        (folder / f"{scenario}.{rank}.json").write_text(json.dumps(result))
        dist.barrier()
    dist.destroy_process_group()
