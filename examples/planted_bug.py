"""A conv net on scikit-learn's digits, with a bug and no mention of smhook.

smhook run examples/planted_bug.py            # names the bug
smhook run examples/planted_bug.py --fixed    # finds nothing
"""

import random
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn


class Standardize(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        spread, mean = torch.std_mean(images, dim=(2, 3), keepdim=True)
        # The bug: a blank image has no spread, and now and then `cut_out` makes one.
        return (images - mean) / (spread + 1e-5 if "--fixed" in sys.argv else spread)


def cut_out(images: torch.Tensor) -> torch.Tensor:
    """Blank a random band of rows in the first image."""
    top, bottom = random.randint(0, 8), random.randint(0, 8)
    images[0, :, top:bottom] = 0
    return images


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.standardize = Standardize()
        self.conv1, self.relu1 = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()
        self.conv2, self.relu2 = nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()
        self.hidden, self.relu3 = nn.Linear(512, 64), nn.ReLU()
        self.head = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.relu2(self.conv2(self.relu1(self.conv1(self.standardize(images)))))
        return self.head(self.relu3(self.hidden(features.flatten(1))))


def main() -> None:
    random.seed(31)
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    training, held_out = torch.randperm(len(images)).split([1500, len(images) - 1500])

    model, criterion = Net(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for epoch in range(6):
        model.train()
        for batch in training[torch.randperm(len(training))].split(32):
            optimizer.zero_grad()
            criterion(model(cut_out(images[batch])), labels[batch]).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            scores = model(images[held_out])
            loss = criterion(scores, labels[held_out])
        accuracy = (scores.argmax(1) == labels[held_out]).float().mean()
        print(f"epoch {epoch}: held-out loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
