"""Trains a small conv net on scikit-learn's handwritten digits, and shows what smhook recorded.

python examples/pytorch_digits.py runs/digits
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import smhook
import smhook_torch


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 16, 3, padding=1)
        self.relu1 = nn.ReLU()
        self.conv2 = nn.Conv2d(16, 32, 3, stride=2, padding=1)
        self.relu2 = nn.ReLU()
        self.fc = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.relu2(self.conv2(self.relu1(self.conv1(images))))
        return self.fc(features.flatten(1))


def loaders() -> tuple[DataLoader, DataLoader]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1)
    data = TensorDataset((images - images.mean()) / images.std(), torch.tensor(digits.target))
    training, validation = torch.utils.data.random_split(data, [0.8, 0.2])
    return DataLoader(training, batch_size=32, shuffle=True), DataLoader(validation, batch_size=128)


def train(out_dir: str, epochs: int) -> None:
    torch.manual_seed(0)
    training, validation = loaders()
    model, criterion = ConvNet(), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

    hook = smhook_torch.Hook(out_dir)
    hook.register_module(model)
    hook.register_loss(criterion)  # so that evaluation has a loss too

    for epoch in range(epochs):
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()

        model.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in validation:
                logits = model(images)
                loss = criterion(logits, labels)
                correct += int((logits.argmax(1) == labels).sum())
        accuracy = correct / len(validation.dataset)
        hook.save_scalar("accuracy", accuracy)
        print(f"epoch {epoch}: validation loss {loss:.3f}, accuracy {accuracy:.1%}")
    hook.close()


def show(out_dir: str) -> None:
    trial, mode = smhook.create_trial(out_dir), smhook.modes.TRAIN
    losses = list(trial.tensor("loss").values(mode).values())
    print(f"\n{len(losses)} training steps; the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    for name in trial.tensor_names(regex=r"^gradient/.*weight"):
        tensor = trial.tensor(name)
        step = tensor.steps(mode)[-1]
        print(f"{name} at step {step}: l2 norm {tensor.reduction_value(step, 'l2', mode):.4f}")
    result = smhook.check(trial)
    print(f"{len(result.passed)} rules passed, with {len(result.findings)} findings")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out_dir", nargs="?", default="runs/digits")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    train(options.out_dir, options.epochs)
    show(options.out_dir)
