"""Fault: a DQN copies its weights by the wrong counter, so the target network stays random.

Should say: `target` supplies the loss's targets and never changes, from step 0 to the end.
Report: https://github.com/shakedzy/tic_tac_toe/issues/1
"""

import copy

import torch
from _data import FIXED
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
SIDE, GOAL, MOVES = 6, 15, torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]])
CELLS = torch.eye(SIDE * SIDE)


def move(cells, actions):
    places = torch.stack([cells // SIDE, cells % SIDE], 1) + MOVES[actions]
    rows, columns = places.clamp(0, SIDE - 1).T
    return rows * SIDE + columns


cells, actions = torch.randint(len(CELLS), (2048,)), torch.randint(4, (2048,))
memory = torch.stack([cells, actions, move(cells, actions)], 1)
online = nn.Sequential(nn.Linear(len(CELLS), 64), nn.ReLU(), nn.Linear(64, 4))
target = copy.deepcopy(online).eval()
optimizer = torch.optim.Adam(online.parameters(), 3e-3)
for updates in range(1, 401):
    cells, actions, reached = memory[torch.randint(len(memory), (64,))].T
    with torch.no_grad():
        wanted = torch.where(reached == GOAL, 1.0, 0.8 * target(CELLS[reached]).amax(1))
    loss = F.smooth_l1_loss(online(CELLS[cells]).gather(1, actions[:, None])[:, 0], wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if (updates if FIXED else len(memory)) % 25 == 0:
        target.load_state_dict(online.state_dict())

with torch.no_grad():
    policy, cells = online.eval()(CELLS).argmax(1), torch.arange(len(CELLS))
for _ in range(2 * SIDE):
    cells = torch.where(cells == GOAL, cells, move(cells, policy[cells]))
print(f"RESULT share of starts that reach the goal {(cells == GOAL).float().mean():.3f}")
