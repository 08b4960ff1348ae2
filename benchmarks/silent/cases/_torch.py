"""Loaders and a validation pass for the PyTorch cases."""

import torch
from _data import digits
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def loader(*arrays, shuffle=False, batch_size=32):
    return DataLoader(TensorDataset(*map(torch.as_tensor, arrays)), batch_size, shuffle)


def digit_loaders(train=1408):
    """For training, with 44 batches unless `train` is given, and for validation."""
    x, y, held_x, held_y = digits(train)
    return loader(x, y, shuffle=True), loader(held_x, held_y, batch_size=128)


@torch.no_grad()
def validate(model, batches, criterion=F.cross_entropy):
    """A classifier's score in words. It leaves the model in eval mode."""
    model.eval()
    loss = right = count = 0
    for inputs, targets in batches:
        outputs = model(inputs)
        loss += criterion(outputs, targets).item() * len(targets)
        right += (outputs.argmax(1) == targets).sum().item()
        count += len(targets)
    return f"validation accuracy {right / count:.3f}, loss {loss / count:.3f}"
