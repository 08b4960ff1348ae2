"""Copies and statistics, by the host's route and by the accelerator's."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from smhook import create_trial
from smhook.values import statistics
from smhook_torch.tensors import device_statistics, devices
from smhook_torch.tensors.backend import TorchBackend
from smhook_torch.tensors.norms import Norms, norm_of_norms
from smhook_torch.tensors.plain import DTYPE_NAMES
from tests.smhook_torch.helpers import batches, hook_on, norm, seeded, series, sgd, train

BACKEND = TorchBackend()


@pytest.fixture
def accelerator(monkeypatch):
    """Takes CPU tensors through the accelerator's code. Gives the list of its transfers."""
    transfers, start = [], devices.Transfer
    monkeypatch.setattr(devices, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(devices, "Transfer", lambda x: transfers.append(x) or start(x))
    monkeypatch.setattr(device_statistics, "MATRIX_BYTES", 200_000)
    return transfers


@pytest.fixture(params=["host", "accelerator"])
def route(request):
    if request.param == "accelerator":
        request.getfixturevalue("accelerator")


def samples(size):
    noise = torch.randn(size, generator=torch.Generator().manual_seed(size))
    spoilt = {value: noise.clone() for value in (math.nan, math.inf)}
    for value, tensor in spoilt.items():
        tensor[-1] = value
    return [
        *(noise, 100 + 0.003 * noise, noise.relu(), noise.sort().values, noise * 0),
        *(torch.full((size,), 0.1), noise * 1e30, noise * 1e-30, *spoilt.values()),
        *((noise * 1e4).half(), (noise * 1e30).bfloat16(), noise.double() * 1e200),
        *(noise.to(torch.float8_e4m3fn), (noise * 30).to(torch.int8), (noise * 1e9).long()),
        *(noise > 0, noise.abs().to(torch.uint8), torch.complex(noise, noise).conj()),
        *(noise[::2], noise[:1].expand(size), noise.relu().to_sparse(), noise[:0], noise[0]),
        noise[: size // 4 * 4].view(1, 2, -1, 2).contiguous(memory_format=torch.channels_last),
    ]


def norms(tensors):
    meter = Norms(tensors)
    at_hand, _, remote = meter.measure([tensors[index] for index in meter.order])
    return np.concatenate([at_hand, *remote])[np.argsort(meter.order)]


def in_double(tensor):
    dense = tensor.to_dense().resolve_conj()
    return (dense.cdouble() if dense.is_complex() else dense.double()).numpy()


@pytest.mark.parametrize("size", [7, 5000, 200_003])
@pytest.mark.parametrize("columns", [statistics.HEALTH, ("std",), ("abs_min", "abs_std")])
def test_statistics_equal_the_float64_reference(route, size, columns):
    tensors = samples(size)
    (rows,) = BACKEND.fetch([BACKEND.reduce(tensors, columns)])
    for index, (tensor, row) in enumerate(zip(tensors, rows, strict=True)):
        *expected, typical = statistics.measure(in_double(tensor), [*columns, "abs_mean"])
        for column, value, truth in zip(columns, row, expected, strict=True):
            slack = (1e-7 if column == "mean" else 1e-14) * np.nan_to_num(typical, posinf=0)
            assert value == pytest.approx(truth, rel=1e-6, abs=slack, nan_ok=True), (index, column)


@pytest.mark.parametrize("size", [7, 200_003])
def test_norms_neither_overflow_nor_vanish(route, size):
    kinds = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
    tensors = [tensor for tensor in samples(size) if tensor.dtype in kinds]
    expected = [statistics.measure(in_double(tensor), ["l2"])[0] for tensor in tensors]
    measured = norms(tensors)
    assert list(map(float, measured)) == pytest.approx(expected, rel=1e-6, abs=0, nan_ok=True)
    alone = [norms([tensor])[0] for tensor in tensors]
    assert alone == pytest.approx(expected, rel=1e-6, abs=0, nan_ok=True)
    assert float(norm_of_norms(measured[:3])) == pytest.approx(math.hypot(*expected[:3]))


@pytest.mark.parametrize("dtype", DTYPE_NAMES, ids=str)
def test_every_dtype_and_layout_reads_back_exactly(route, out_dir, dtype):
    base = (torch.rand(200, 400) * 3).to(dtype)
    values = [base, base.T, base[:2, :3], base[1, :5], base[0, 0], base[:0], base[:40, :40]]
    expected = [value.clone().contiguous().view(-1).view(torch.uint8) for value in values]
    model = torch.nn.Identity().eval()
    with hook_on(out_dir, model, include_collections=["inputs"]):
        model(values)
        base.view(torch.uint8).fill_(1)
    trial = create_trial(out_dir)
    for index, (value, raw) in enumerate(zip(values, expected, strict=True)):
        stored = trial.tensor(f"Identity_input_{index}").value(0)
        assert (stored.dtype.name, stored.shape) == (DTYPE_NAMES[dtype], value.shape)
        assert stored.tobytes() == raw.numpy().tobytes()


@pytest.mark.filterwarnings("ignore")
def test_unusual_layouts_read_back_dense(route, out_dir):
    class Subclass(torch.Tensor):
        pass

    dense = torch.tensor([[0.0, 1.0], [2.0, 0.0]])
    quantized = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
    forms = [dense.to_sparse(), dense.to_sparse_csr(), dense.as_subclass(Subclass), quantized]
    forms.append(torch.complex(dense, -dense).conj().imag)
    with hook_on(out_dir) as hook, hook.step():
        for index, form in enumerate(forms):
            hook.save_tensor(str(index), form)
    for index in range(len(forms)):
        np.testing.assert_array_equal(create_trial(out_dir).tensor(str(index)).value(0), dense)


def test_an_accelerator_sends_the_loss_ahead_and_all_else_in_one_transfer(accelerator, out_dir):
    model, losses = seeded(), []
    optimizer = sgd(model)
    with hook_on(out_dir, model, incidents="off") as hook:
        for x, y in batches(12):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            hook.record_loss(loss)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert hook.flush() and len(accelerator) == 2 * 12
    # The final weights, by which a checkpoint is known again; and for the last look, whether the
    # weights are still the training's, whether the gradients are sound, and the statistics.
    assert len(accelerator) == 2 * 12 + 1 + 3
    trial = create_trial(out_dir)
    assert series(trial, "loss") == losses
    gradients = [parameter.grad for parameter in model.parameters()]
    assert series(trial, "gradient_norm")[-1] == pytest.approx(norm(gradients))
    assert trial.tensor("update/Net_fc1.weight").steps() == list(range(10))


def test_on_an_accelerator_nothing_is_read_before_the_step_ends(accelerator, out_dir):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    model, (x, y) = seeded(), batches(1)[0]
    optimizer = sgd(model)
    with hook_on(
        out_dir, model, include_collections=["weights", "gradients"], health=False
    ) as hook:
        train(model, 1, optimizer)
        with Reads() as reads:
            loss = torch.nn.functional.cross_entropy(model(x), y)
            hook.record_loss(loss)
            loss.backward()
            optimizer.step()
        assert (reads.count, len(accelerator)) == (0, 2)  # one transfer for each step
    assert series(create_trial(out_dir), "loss")[1] == loss.item()


def test_more_small_tensors_than_one_batch_holds():
    tensors = [torch.randn(shape) + 1 for shape in [(100, 150), (7,), (9000,)] * 20]
    (rows,) = BACKEND.fetch([BACKEND.reduce(tensors, ("mean", "l2"))])
    expected = [[each.double().mean(), each.double().norm()] for each in tensors]
    np.testing.assert_allclose(rows, expected, rtol=1e-12)
    np.testing.assert_allclose(norms(tensors), rows[:, 1], rtol=1e-6)
