"""A smdebug user's training script. compare.py changes its imports and nothing else."""

import sys

import smdebug.pytorch as smd
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.relu = nn.ReLU()
        self.head = nn.Sequential(nn.Linear(4 * 6 * 6, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, x):
        return self.head(self.relu(self.conv(x)).flatten(1))


torch.manual_seed(0)
torch.set_num_threads(1)
model, criterion = Net(), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

hook = smd.Hook(
    out_dir=sys.argv[1],
    save_config=smd.SaveConfig(
        {
            smd.modes.TRAIN: smd.SaveConfigMode(save_interval=5, save_steps=[1, 2]),
            smd.modes.EVAL: smd.SaveConfigMode(save_interval=2),
        }
    ),
    include_collections=["weights", "biases", "gradients", "activations", "reduced"],
)
hook.get_collection("activations").include(["relu_output", "Net_(in|out)put", "Loss_input"])
hook.get_collection("reduced").include(r"head\.\d_output")
hook.get_collection("reduced").reduction_config = smd.ReductionConfig(
    ["min", "mean"], abs_reductions=["max"], norms=["l1", "l2"]
)
hook.get_collection("losses").save_config = smd.SaveConfig(save_interval=1)
hook.register_module(model)
hook.register_loss(criterion)

for epoch in range(3):
    hook.set_mode(smd.modes.TRAIN)
    model.train()
    for _ in range(10):
        optimizer.zero_grad()
        criterion(model(torch.randn(8, 1, 8, 8)), torch.randint(3, (8,))).backward()
        optimizer.step()
    hook.save_scalar("epoch", epoch)
    hook.set_mode(smd.modes.EVAL)
    model.eval()
    with torch.no_grad():
        for _ in range(3):
            criterion(model(torch.randn(8, 1, 8, 8)), torch.randint(3, (8,)))
hook.close()
