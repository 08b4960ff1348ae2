"""How often `diff` tells a change of seed from a change of code.

    python -m benchmarks.seeds FOLDER --seeds 0 1

Each healthy training of the zoo is compared with itself under another seed. Each change below is
compared with the unchanged training under another seed. Runs in FOLDER are used again.
"""

import argparse
import logging
import sys
from functools import partial
from pathlib import Path

from torch import nn
from torch.nn import functional as F

import smhook
from benchmarks.zoo import torch_cases as zoo
from benchmarks.zoo.case import healthy
from benchmarks.zoo.torch_models import mlp
from benchmarks.zoo.torch_training import supervised

#: The zoo's seed also chooses the batch size, the optimizer and the length, which repeat after 60.
SAME_CHOICES = 60
LEFT_OUT = ("pretrained", "two_ranks", "resumed")

changed = partial(healthy, train=supervised)
CHANGES = [
    changed("inputs_tripled", tamper=lambda job: job.x.mul_(3)),
    changed("inputs_shifted", tamper=lambda job: job.x.sub_(0.5)),
    changed("half_the_pixels_lost", tamper=lambda job: job.x[:, 32:].zero_()),
    changed("two_classes_merged", tamper=lambda job: job.y.masked_fill_(job.y == 8, 3)),
    changed("labels_shifted_in_training", tamper=lambda job: job.y.add_(1).remainder_(10)),
    changed("a_quarter_mislabelled", tamper=lambda job: job.y[::4].random_(10)),
    changed("loss_summed", loss=partial(F.cross_entropy, reduction="sum")),
    changed("softmax_twice", loss=lambda scores, y: F.cross_entropy(scores.softmax(1), y)),
    changed("no_zero_grad", forgets="zero_grad"),
    changed("layer_frozen", prepare=lambda net: net.fc2.requires_grad_(False)),
    changed("weights_doubled", prepare=lambda net: net.fc2.weight.mul_(2)),
    changed("other_activation", model=partial(mlp, activation=nn.Tanh)),
    changed("schedule_per_batch", schedule=partial(zoo.schedules.StepLR, step_size=60)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = parser.parse_args()
    logging.getLogger("smhook").setLevel(logging.ERROR)

    def run(case, seed):
        if not (path := given.folder / f"{case.name}-{seed}").exists():
            case.run(str(path), seed)
        return path

    same = [(x, x) for x in zoo.HEALTHY if not x.name.startswith(LEFT_OUT)]
    wrong = 0
    for title, pairs in (("seeds", same), ("changes", [(zoo.HEALTHY[0], x) for x in CHANGES])):
        right = 0
        for (a, b), seed in ((pair, seed) for pair in pairs for seed in given.seeds):
            result = smhook.diff(run(a, seed), run(b, seed + SAME_CHOICES))
            right += (is_right := result.like_seeds == (a is b))
            if not is_right or a is not b:
                top = result.effects[0]
                mark = "" if is_right else "WRONG "
                print(f"{mark}{b.name}, seed {seed}: {top.size:.1f}, {top.tensor}: {top.message}")
        print(f"{title}: {right} of {len(pairs) * len(given.seeds)} told right\n")
        wrong += len(pairs) * len(given.seeds) - right
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
