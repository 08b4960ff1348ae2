import pytest
import torch


@pytest.fixture(autouse=True)
def same_seed():
    torch.manual_seed(0)


@pytest.fixture(params=["host", "accelerator"])
def anywhere(request, monkeypatch):
    """Takes CPU tensors through the accelerator's code too."""
    if request.param == "accelerator":
        monkeypatch.setattr("smhook_torch.tensors.devices.is_on_host", lambda tensor: False)
    return request.param
