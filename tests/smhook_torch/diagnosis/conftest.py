import pytest
import torch


@pytest.fixture(autouse=True)
def same_seed():
    torch.manual_seed(0)


@pytest.fixture(params=["host", "accelerator"])
def anywhere(request, monkeypatch):
    """An accelerator's loss is not read until the update, so the whole step is replayed there."""
    if request.param == "accelerator":
        monkeypatch.setattr("smhook_torch.tensors.devices.is_on_host", lambda tensor: False)
