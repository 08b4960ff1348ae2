"""The zoo's PyTorch trainings."""

from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules

from benchmarks.zoo import data
from benchmarks.zoo import torch_models as models
from benchmarks.zoo.case import fault, healthy, in_mid_run
from benchmarks.zoo.torch_models import Apply, mlp
from benchmarks.zoo.torch_training import (
    characters,
    density,
    digits,
    fine_tune,
    from_a_loader,
    gan,
    in_two_parts,
    supervised,
    two_ranks,
)


def adam(rate, **options):
    return lambda net: optim.Adam(net.parameters(), rate, **options)


def sgd(rate, **options):
    return lambda net: optim.SGD(net.parameters(), rate, **options)


def images(seed, scale=1.0):
    return data.as_images(digits(seed), scale=scale)


def altered(change, **options):
    return lambda seed: change(digits(seed), **options)


def initialised(fill):
    return lambda net: [fill(x.weight) for x in net.modules() if isinstance(x, nn.Linear)]


def replaced(name, function):
    return lambda net: setattr(net, name, Apply(function))


def at(step, change):
    return lambda job: job.step == step and change(job)


def set_rate(rate):
    return lambda job: job.optimizer.param_groups[0].update(lr=rate)


def repeat_the_batch(job):
    job.x, job.y = job.kept.setdefault("batch", (job.x, job.y))


def halve_the_batch(job):
    job.x, job.y = job.x[::2], job.y[::2]


def two_tasks_in_turn(job):
    """The branch rests for 15 steps in 30, with a gradient of 0."""
    job.model.share = 0.05 * (job.step // 15 % 2)


def with_adapters(net):
    net.fc1, net.fc2 = models.LowRank(net.fc1), models.LowRank(net.fc2)


def threes_and_eights_mixed(split):
    coin = np.random.default_rng(0).choice([3, 8], len(split.y))
    return split._replace(y=np.where(np.isin(split.y, [3, 8]), coin, split.y))


def binary(scores, y):
    return F.binary_cross_entropy_with_logits(scores[:, 0], y.float())


warm_up = partial(schedules.LambdaLR, lr_lambda=lambda step: min(step / 60, 1))
text = {"data": characters, "batch": 8, "optimizer": adam(3e-3), "steps": 100}
cancer = {"data": partial(data.load, "breast_cancer"), "loss": binary}
diabetes = {"model": partial(mlp, 10, 1, 32), "loss": F.mse_loss}
two_classes = {"model": partial(mlp, outputs=2), "batch": 64}
tanh, sigmoid = (partial(mlp, activation=each) for each in (nn.Tanh, nn.Sigmoid))
regularised = partial(mlp, dropout=0.2, norm=True)
ok, bad = partial(healthy, train=supervised), partial(fault, train=supervised)

HEALTHY = [
    ok("mlp"),
    ok("short", steps=30),
    ok("converged", steps=1500, optimizer=adam(3e-3), validate_every=100),
    ok("batches_of_two", batch=2, steps=500, optimizer=adam(2e-3), validate_every=100),
    ok("slow_sgd", optimizer=sgd(0.02), steps=200),
    ok("bold_adam", optimizer=adam(0.03), steps=300),
    ok("deep_narrow", model=partial(mlp, width=32, depth=6), optimizer=adam(3e-3), steps=300),
    ok("tanh", model=tanh, optimizer=adam(0.01), steps=500),
    ok("sigmoid", model=sigmoid, optimizer=adam(0.01)),
    ok("dropout_and_norm", model=regularised),
    ok("warm_up", schedule=warm_up, steps=200),
    ok("restarts", schedule=partial(schedules.CosineAnnealingWarmRestarts, T_0=60), steps=300),
    ok("decay_to_zero", schedule=partial(schedules.CosineAnnealingLR, T_max=200), steps=201),
    ok("frozen_layer", prepare=lambda net: net.fc1.requires_grad_(False)),
    ok("zero_head", prepare=lambda net: net.head.weight.zero_(), schedule=warm_up, steps=200),
    ok("adapters", prepare=with_adapters, schedule=warm_up, steps=200),
    ok(
        "small_normal_init",
        prepare=initialised(partial(nn.init.normal_, std=0.02)),
        optimizer=adam(3e-3),
    ),
    ok("accumulation", accumulate=4, batch=8),
    ok("resumed", restart_at=300, steps=500),
    ok("resumed_elsewhere", hooked_from=500, steps=750),
    ok("full_batch", model=partial(mlp, 13, 3), data=partial(data.load, "wine"), batch=142),
    ok("tiny_data", model=partial(mlp, 13, 3), data=partial(data.load, "wine"), steps=300),
    ok("binary", model=partial(mlp, 30, 1, 16, 1), **cancer),
    ok("regression", data=partial(data.load, "diabetes"), optimizer=adam(1e-3), **diabetes),
    ok(
        "raw_targets",
        data=partial(data.load, "diabetes", raw=True),
        optimizer=adam(0.03),
        **diabetes,
    ),
    ok("raw_pixels", data=partial(data.load, "digits", raw=True), optimizer=adam(1e-3)),
    ok("uneven_classes", data=altered(data.one_class_rare, share=0.12), **two_classes),
    ok("loss_scaler", autocast=torch.float16, scaler={"init_scale": 2.0**26}, steps=80),
    ok("bfloat16", autocast=torch.bfloat16, steps=80),
    ok("conv", model=models.ConvNet, data=images),
    ok("resnet", model=models.resnet, data=images, steps=100),
    ok("transformer", model=models.Transformer, schedule=warm_up, **text),
    ok("lstm", model=models.Recurrent, **text),
    ok("sparse_embedding", model=models.Bag, **text | {"optimizer": sgd(1.0)}),
    healthy("loader", from_a_loader),
    healthy("full_batch_from_a_loader", from_a_loader, examples=128, batch=128),
    healthy("density", density),
    healthy("encoder_and_head", in_two_parts),
    healthy("gan", gan),
    healthy("gan_in_one_module", gan, critic_steps=3, as_one_module=True),
    healthy("pretrained", fine_tune),
    healthy("pretrained_for_longer", fine_tune, steps=80),
    healthy("two_ranks", two_ranks),
]

FAULTS = [
    bad("nan_in_batch", "exploding_tensor", tamper=at(37, lambda job: job.x[0].fill_(np.nan))),
    bad("log_of_negative", "exploding_tensor in act2", prepare=replaced("act2", torch.log)),
    bad(
        "root_at_zero",
        "exploding_tensor in act1",
        prepare=replaced("act1", lambda x: (x * (x > 0)).sqrt()),
    ),
    bad(
        "diverging",
        "exploding_tensor",
        data=partial(data.load, "diabetes"),
        optimizer=sgd(3.0),
        **diabetes,
    ),
    bad("negative_bias", "dead_relu in act2", prepare=lambda net: net.fc2.bias.fill_(-3)),
    bad("mostly_dead", "dead_relu in act1", prepare=lambda net: net.fc1.bias[:54].fill_(-5)),
    bad(
        "dead_channels",
        "dead_relu in conv2",
        model=models.ConvNet,
        data=images,
        prepare=lambda net: net.conv2.bias.fill_(-4),
    ),
    bad(
        "dies_later",
        "dead_relu in act1",
        steps=200,
        tamper=at(60, lambda job: job.model.fc1.bias.data.fill_(-30)),
    ),
    bad(
        "saturated_tanh",
        "saturated_activation in act1",
        model=tanh,
        prepare=lambda net: net.fc1.weight.mul_(40),
    ),
    bad(
        "saturated_sigmoid",
        "saturated_activation in act2",
        model=sigmoid,
        prepare=lambda net: net.fc2.bias.fill_(9),
    ),
    bad(
        "deep_sigmoid",
        "vanishing_gradient in fc1",
        model=partial(sigmoid, depth=8),
        optimizer=sgd(0.1),
    ),
    bad(
        "deep_sigmoid_adam",
        "vanishing_gradient in fc1",
        model=partial(sigmoid, depth=10, width=32),
        optimizer=adam(1e-3),
    ),
    bad("rate_too_high", "weight_update_ratio", optimizer=adam(0.5)),
    bad("rate_too_high_sgd", "weight_update_ratio", optimizer=sgd(8.0)),
    bad("rate_too_low", "weight_update_ratio", optimizer=sgd(1e-6)),
    bad(
        "schedule_per_batch",
        "weight_update_ratio",
        steps=200,
        schedule=partial(schedules.StepLR, step_size=2),
    ),
    bad("large_init", "poor_weight_initialization in fc1", prepare=initialised(nn.init.normal_)),
    bad(
        "tiny_init",
        "poor_weight_initialization in fc1",
        prepare=initialised(partial(nn.init.normal_, std=1e-4)),
    ),
    bad(
        "constant_init",
        "poor_weight_initialization in fc1",
        prepare=initialised(partial(nn.init.constant_, val=0.05)),
    ),
    bad("zero_init", "poor_weight_initialization in fc1", prepare=initialised(nn.init.zeros_)),
    bad("blank_inputs", "all_zero", tamper=lambda job: job.x.zero_()),
    bad("masked_out", "all_zero in act2", prepare=replaced("act2", lambda x: x * 0)),
    bad("rate_of_zero", "unchanged_tensor in fc1", optimizer=sgd(0.0)),
    bad("shuffled_labels", "loss_not_decreasing", tamper=lambda job: job.y.random_(10)),
    bad("gradient_ascent", "loss_not_decreasing", optimizer=sgd(0.01, maximize=True)),
    bad(
        "memorises_noise",
        "overfit",
        data=altered(data.few_and_noisy),
        optimizer=adam(5e-3),
        steps=400,
        validate_every=25,
    ),
    bad(
        "rare_class",
        "class_imbalance",
        data=altered(data.one_class_rare, share=0.02),
        **two_classes,
    ),
    bad(
        "mislabelled_class",
        "confusion",
        data=altered(threes_and_eights_mixed),
        batch=128,
        steps=400,
        optimizer=adam(5e-3),
        validate_every=400,
    ),
    bad(
        "pixels_to_255", "check_input_images", model=models.ConvNet, data=partial(images, scale=255)
    ),
    bad(
        "not_in_optimizer",
        "parameter_not_updated in head",
        optimizer=lambda net: optim.Adam(net[:-1].parameters()),
    ),
    bad(
        "detached",
        "parameter_not_updated in fc1",
        prepare=replaced("act1", lambda x: x.relu().detach()),
    ),
    bad("no_zero_grad", "missing_zero_grad", forgets="zero_grad"),
    bad(
        "no_zero_grad_transformer",
        "missing_zero_grad",
        model=models.Transformer,
        forgets="zero_grad",
        **text,
    ),
    bad(
        "softmax_twice",
        "double_softmax in out",
        prepare=lambda net: net.add_module("out", nn.Softmax(1)),
    ),
    bad("stays_in_eval", "wrong_mode in bn1", model=regularised, forgets="train"),
    bad("never_in_eval", "wrong_mode in drop1", model=partial(mlp, dropout=0.3), forgets="eval"),
    fault("same_batch", "repeated_batch", from_a_loader, restarts=True),
    bad("corrupt_batch", "loss_spike", tamper=at(90, lambda job: job.x.normal_(0, 20))),
    bad("rate_jumps", "loss_spike", optimizer=adam(3e-3), tamper=at(80, set_rate(0.5))),
    bad(
        "underflow",
        "half_precision_range",
        autocast=torch.float16,
        steps=40,
        loss=lambda *pair: 1e-5 * F.cross_entropy(pair[0].float(), pair[1]),
    ),
    bad(
        "near_overflow",
        "half_precision_range in act1",
        model=partial(mlp, norm=True),
        autocast=torch.float16,
        steps=40,
        prepare=replaced("act1", lambda x: 2e4 * x.tanh()),
    ),
    bad(
        "scaler_skips",
        "half_precision_range",
        autocast=torch.float16,
        steps=60,
        scaler={"growth_interval": 1, "growth_factor": 16.0},
    ),
    bad(
        "wrong_sign",
        "loss_not_decreasing",
        loss=lambda *x: -F.cross_entropy(*x),
        steps=40,
        optimizer=adam(0.01),
    ),
    fault("two_parts_shuffled", "loss_not_decreasing", in_two_parts, shuffles=True),
    fault("pretrained_at_chance", "loss_not_decreasing", fine_tune, steps=80, shuffles=True),
    fault("pretrained_in_eval", "wrong_mode", fine_tune, forgets_train=True),
    fault("ranks_drift", "replica_divergence in fc1", two_ranks, bypasses_wrapper=True),
]

LATER = in_mid_run(
    ok("rate_drops", tamper=at(0, set_rate(1e-4))),
    ok("smaller_batches", batch=32, tamper=halve_the_batch),
    ok("noisier_data", tamper=lambda job: job.x.add_(0.1 * torch.randn_like(job.x))),
    ok(
        "unfrozen",
        prepare=lambda net: net.fc1.requires_grad_(False),
        tamper=at(0, lambda job: job.model.fc1.requires_grad_()),
    ),
    ok("fixed_statistics", model=regularised, tamper=lambda job: job.model.bn1.eval()),
    ok("tasks_in_turn", model=models.SideBranch, tamper=two_tasks_in_turn),
    bad("nan_in_batch", "exploding_tensor", tamper=at(0, lambda job: job.x[0].fill_(np.nan))),
    bad("dies", "dead_relu in act2", tamper=at(0, lambda job: job.model.fc2.bias.data.fill_(-99))),
    bad(
        "mostly_dies",
        "dead_relu in act1",
        tamper=at(0, lambda job: job.model.fc1.bias.data[:56].fill_(-99)),
    ),
    bad(
        "branch_dies",
        "dead_relu in side.act1",
        model=models.SideBranch,
        tamper=at(0, lambda job: job.model.side.fc1.bias.data.fill_(-99)),
    ),
    bad(
        "saturates",
        "saturated_activation in act1",
        model=tanh,
        tamper=at(0, lambda job: job.model.fc1.weight.data.mul_(300)),
    ),
    bad("blank_inputs", "all_zero", tamper=lambda job: job.x.zero_()),
    bad("no_zero_grad", "missing_zero_grad", forgets="zero_grad"),
    bad("in_eval", "wrong_mode in bn1", model=regularised, tamper=lambda job: job.model.eval()),
    bad("same_batch", "repeated_batch", tamper=repeat_the_batch),
    bad(
        "rate_collapses",
        "weight_update_ratio",
        optimizer=sgd(0.02),
        tamper=set_rate(1e-9),
        steps=650,
    ),
    bad("corrupt_batch", "loss_spike", tamper=at(0, lambda job: job.x.normal_(0, 20))),
    bad(
        "near_overflow",
        "half_precision_range in act1",
        model=partial(mlp, norm=True),
        autocast=torch.float16,
        steps=320,
        prepare=replaced("act1", torch.tanh),
        tamper=lambda job: setattr(job.model.act1, "function", lambda x: 2e4 * x.tanh()),
    ),
    fault("ranks_drift", "replica_divergence in fc1", two_ranks, bypasses_wrapper=True),
)

CASES = [*HEALTHY, *FAULTS, *LATER]
