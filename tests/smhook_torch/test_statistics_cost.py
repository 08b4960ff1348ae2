"""What statistics ask of an accelerator, counted. Tensors on the meta device cannot be read."""

import math
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from smhook import create_trial
from smhook.values.statistics import HEALTH, MEASURED
from smhook_torch import _private
from smhook_torch.tensors import devices
from smhook_torch.tensors.backend import TorchBackend
from tests.smhook_torch.helpers import hook_on, seeded, train


class Tally(TorchDispatchMode):
    """Operations other than views, the values they read of `watched`, and the memory they hold."""

    def __init__(self, watched=()):
        super().__init__()
        self.operations, self.dtypes = Counter(), set()
        self.read = self.peak = 0
        self._watched = {each.untyped_storage() for each in watched}
        self._made = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if not function.is_view:
            self.operations[name] += 1
            made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.dtypes.update(x.dtype for x in made)
            self._made.update(x.untyped_storage() for x in made)
            self.peak = max(self.peak, sum(each.nbytes() for each in self._made))
            given = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
            if not name.startswith("new_"):
                self.read += sum(x.numel() for x in given if x.untyped_storage() in self._watched)
        return result


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(_private, "dispatch_modes", int)  # or the hook would hide from the tally


def tally_of(tensors, columns=HEALTH):
    with Tally(tensors) as tally:
        TorchBackend().reduce(tensors, columns)
    return tally


def test_more_tensors_of_more_shapes_take_no_more_operations():
    few, many = (
        tally_of([torch.empty(size, 3, device="meta") for size in range(1, count)])
        for count in (20, 300)
    )
    assert many.operations == few.operations and few.operations.total() <= 36


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_large_tensors_are_read_once_in_little_memory_and_without_float64(dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    tensors = [empty(20_001, 768), empty(768), empty(4000, 6000)[:, :3001], empty(1).expand(10**7)]
    tensors.append(empty(512, 2048, 3, 3).contiguous(memory_format=torch.channels_last))
    tally = tally_of(tensors, MEASURED)
    assert tally.read == sum(each.numel() for each in tensors)
    assert 24e6 < tally.peak < 64e6 and torch.float64 not in tally.dtypes


class Sum(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(index + 13, 4) for index in range(count))

    def forward(self, x):
        return x @ torch.cat(list(self.weights)).T


def added_by_statistics(out_dir, model):
    """The operations of the last of the first ten steps, less those of a quiet one."""
    optimizer, tallies = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True), []
    with hook_on(out_dir, model) as hook:
        for _ in range(13):
            with Tally() as tally:
                optimizer.zero_grad()
                model(torch.ones(6, 4)).square().mean().backward()
                optimizer.step()
            tallies.append(tally)
        assert hook.flush()
    updates = create_trial(out_dir).tensor_names(regex="^update/")
    assert len(updates) == len(list(model.parameters()))
    assert create_trial(out_dir).tensor(updates[0]).steps()[:10] == list(range(10))
    return tallies[9].operations - tallies[12].operations


def test_a_statistics_step_grows_by_nothing_for_a_weight_and_a_copy_for_a_layer(
    accelerator, tmp_path
):
    def deep(count):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))

    few, many, shallow, deeper = (
        added_by_statistics(str(tmp_path / str(index)), seeded(make, count))
        for index, (make, count) in enumerate([(Sum, 10), (Sum, 40), (deep, 10), (deep, 20)])
    )
    assert many.total() <= few.total() < 200
    assert deeper - shallow == {"clone": 10}


def test_a_policy_gradient_with_kept_gradients_is_probed_with_no_value_read(accelerator, out_dir):
    model = seeded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with hook_on(out_dir, model):
        for step in range(11):
            advantages = torch.randn(6) if step == 9 else torch.ones(6)
            with Tally() as tally:
                optimizer.zero_grad(set_to_none=False)
                (model(torch.randn(6, 4)).log_softmax(1)[:, 0] * advantages).mean().backward()
                optimizer.step()
            assert step < 9 or not tally.operations.keys() & {"_local_scalar_dense", "equal"}
    trial = create_trial(out_dir)
    assert trial.tensor("probe/stale_gradients").value(9) == 0
    note = trial.notes("moving_loss")[-1]
    assert (note.global_step, note.data["cause"]) == (9, "choices")


@pytest.mark.parametrize(
    ("copies_free", "first_stored"), [(3, None), (4, 1), (19, 1), (20, 0), (math.inf, 0)]
)
def test_the_copy_of_the_weights_leaves_room_for_the_optimizers_state(
    accelerator, monkeypatch, out_dir, copies_free, first_stored
):
    model = seeded()
    size = sum(each.nbytes for each in model.parameters())
    monkeypatch.setattr(devices, "free_bytes", lambda device: copies_free * size)
    with hook_on(out_dir, model):
        truth = train(model, 3, torch.optim.Adam(model.parameters()))
    trial = create_trial(out_dir)
    noticed = [note.data["key"] for note in trial.notes("notice")]
    assert ("no room for updates" in noticed) == (first_stored != 0)
    if first_stored is None:
        assert not trial.tensor_names(regex="^update/")
    else:
        update = trial.tensor("update/Net_fc1.weight")
        change = truth[2]["weights"]["fc1.weight"] - truth[1]["weights"]["fc1.weight"]
        assert update.steps() == list(range(first_stored, 3))
        assert update.reduction_value(1, "mean") == pytest.approx(change.mean().item(), abs=1e-9)
