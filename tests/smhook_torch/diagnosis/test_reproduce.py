import dataclasses
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import smhook
from smhook.exceptions import ConfigError, DamagedData, TensorUnavailable
from smhook_torch import reproduce
from smhook_torch.replay.packing import pack, unpack
from tests.helpers import notices
from tests.smhook_torch.diagnosis.trainings import BAD, FAULTS, Net, arming, batch, incidents, train

CPU = torch.device("cpu")


class Renormalise(nn.Module):
    def forward(self, x):
        return x / x.abs().sum(1, keepdim=True)


def unlucky():
    """It fails only when dropout takes a whole row, so only with the right random state."""
    layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.4), Renormalise(), nn.Linear(8, 4)
    return nn.Sequential(*layers)


def test_a_fresh_model_gets_the_batch_weights_and_random_state(out_dir):
    train(out_dir, unlucky(), steps=200, incidents="full")
    step = incidents(out_dir)[0].global_step
    torch.manual_seed(0)
    just_before = unlucky()
    train(None, just_before, steps=step)
    model = unlucky().eval()
    found = reproduce(out_dir, model)
    assert (found.origin, found.layer, found.operation) == ("forward", "3", "div")
    assert found.global_step == step > 0
    assert torch.equal(found.args[0], batch(step)[0])
    torch.testing.assert_close(model.state_dict(), just_before.state_dict(), rtol=0, atol=0)
    assert model(*found.args, **found.kwargs).isnan().any()


def test_a_backward_fault_under_a_scaler_and_its_cure(out_dir):
    model = Net()
    half = {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu")}
    train(out_dir, model, arming(model.block.trap, "sqrt_at_0"), incidents="full", **half)
    model = Net()
    assert reproduce(smhook.create_trial(out_dir), model, step=BAD).origin == "unknown"
    model.block.trap.armed = FAULTS["sqrt_at_0"]
    found = reproduce(out_dir, model)
    assert (found.origin, found.layer) == ("backward", "block.trap")


def test_says_what_is_wrong_with_a_request(tmp_path):
    for kept in ("summary", "full"):
        train(tmp_path / kept, Net(), lambda *x: x[2] * math.nan, steps=1, incidents=kept)
    with pytest.raises(TensorUnavailable, match='incidents="full"'):
        reproduce(tmp_path / "summary", Net())
    with pytest.raises(TensorUnavailable, match="step 0 of worker_0"):
        reproduce(tmp_path / "full", Net(), step=5)
    other = Net()
    other.head = nn.Linear(16, 5)
    weight = other.stem.weight.clone()
    with pytest.raises(ConfigError, match=r"Net_head\.weight"):
        reproduce(tmp_path / "full", other)
    assert torch.equal(other.stem.weight, weight)


def test_weights_beyond_the_bound_are_left_out_and_that_is_said(out_dir):
    model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 4))
    train(
        out_dir, model, lambda *x: x[2] * math.nan, steps=1, incidents="full", queue_bytes=1 << 19
    )
    assert any("without weights" in each for each in notices(smhook.create_trial(out_dir)))
    assert reproduce(out_dir, model).origin == "batch"


def test_an_input_that_would_need_pickle_is_not_stored(out_dir):
    class Graph:
        def __init__(self, x):
            self.x = x

    class OnGraphs(nn.Linear):
        def forward(self, graph):
            return super().forward(graph.x).log()

    train(out_dir, OnGraphs(8, 4), lambda *x: Graph(x[2]), steps=1, incidents="full")
    assert incidents(out_dir)[0].data["operation"] == "log"
    assert any("Graph cannot be stored" in each for each in notices(smhook.create_trial(out_dir)))


def test_packing_keeps_structure_and_bits():
    @dataclasses.dataclass
    class Batch:
        ids: torch.Tensor

    tensors = [
        torch.randn(3, 4).bfloat16().T,
        torch.tensor(True),
        torch.empty(0, 3),
        torch.randn(2, dtype=torch.complex64),
        torch.eye(3).to_sparse(),
    ]
    packed = pack_sequence([torch.ones(2, 1), torch.ones(1, 1)])
    value = {"all": tensors, 3: (None, "a", -math.inf, torch.half), "batch": Batch(tensors[1])}
    back = unpack(pack(value | {"packed": packed}), CPU)
    torch.testing.assert_close(back["all"], tensors, rtol=0, atol=0)
    assert back[3] == value[3]
    assert back["batch"].ids.item() is True
    assert back["packed"].batch_sizes.tolist() == [2, 1]


def test_a_pickled_or_cut_file_is_refused():
    file = io.BytesIO()
    np.savez(file, layout=np.array([{}], object))
    for data in (file.getvalue(), pack([torch.ones(9)])[:-40], b""):
        with pytest.raises(DamagedData):
            unpack(data, CPU)
