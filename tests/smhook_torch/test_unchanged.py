"""The hook leaves the training, the model and PyTorch as they were."""

import copy
import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import smhook_torch
from smhook import create_trial
from tests.helpers import notices
from tests.smhook_torch.helpers import (
    Net,
    assert_same_weights,
    attached_to,
    batches,
    hook_on,
    modes_of,
    seeded,
    sgd,
    train,
)

EVERYTHING = {"include_collections": ["all", "health"]}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4)
        self.relu = nn.ReLU(inplace=True)
        self.head = Net(dropout=0.5)

    def forward(self, x):
        out = self.norm(self.first(x))
        out += x
        return self.head(self.relu(out))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3)

    def forward(self, x):
        return self.lstm(x)[0]


class Selective(Net):
    def forward(self, x):
        def contexts():
            return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

        def body(x):
            return self.fc2(self.fc1(x).tanh().clone())

        return checkpoint(body, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("make", [Residual, Recurrent, Selective])
def test_training_is_bit_identical(out_dir, make):
    plain = seeded(make)
    expected = train(plain, 5)
    random_state = torch.get_rng_state()
    model = seeded(make)
    with hook_on(out_dir, model, **EVERYTHING):
        truth = train(model, 5)
    assert [step["loss"] for step in truth] == [step["loss"] for step in expected]
    assert_same_weights(model, plain)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_transformers_fast_path_stays_on(out_dir):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        expected = model(x)
        with hook_on(out_dir, model, save_all=True):
            assert torch.equal(model(x), expected)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    assert b"smhook_torch.models.taps" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


X = batches(1)[0][0]
COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "save": through_torch_save,
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, X, check_trace=False),
    "export": lambda model: torch.export.export(model, (X,)).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", COPIERS)
@pytest.mark.parametrize("make", [Net, Recurrent])
def test_a_copy_records_nothing_and_the_original_goes_on(out_dir, make, how):
    model = seeded(make)
    optimizer = sgd(model)
    with hook_on(out_dir, model, save_all=True):
        train(model, 1, optimizer)
        duplicate = COPIERS[how](model)
        output = duplicate(X)
        if how in ("deepcopy", "pickle", "save"):
            train(duplicate, 2)
        assert torch.equal(model(X), output)
        train(model, 1, optimizer)
    assert modes_of(create_trial(out_dir)) == "TT"


def test_a_parametrized_model_can_be_copied(out_dir):
    model = seeded(Residual)
    with hook_on(out_dir, model, save_all=True):
        train(model, 1)
        train(copy.deepcopy(model), 2)
    assert modes_of(create_trial(out_dir)) == "T"


def test_symbolic_tracing_and_function_transforms_are_not_steps(out_dir):
    model = seeded(lambda: nn.Sequential(Net()))
    with hook_on(out_dir, model, save_all=True):
        torch.fx.symbolic_trace(model)
        torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(X)
        train(model, 1)
    assert create_trial(out_dir).tensor_names(regex="fc1_output") == ["0.fc1_output_0"]


def test_a_data_parallel_replica_runs_its_own_weights(out_dir):
    model, outputs = nn.Linear(4, 3), []
    with hook_on(out_dir, model):
        replica = model._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.zeros(3, 4), torch.ones(3)
        thread = threading.Thread(target=lambda: outputs.append(replica(X)))
        thread.start()
        thread.join()
    assert torch.equal(outputs[0], torch.ones(6, 3))


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_can_be_registered(out_dir):
    model = torch.jit.script(seeded())
    with hook_on(out_dir, model, save_all=True):
        train(model, 2)
    trial = create_trial(out_dir)
    assert trial.tensor("gradient/Net_fc1.weight").steps() == [0, 1]
    assert any("TorchScript" in text for text in notices(trial))


def test_tensors_can_still_be_resized(out_dir):
    model = nn.Linear(300, 300)
    with hook_on(out_dir, model, **EVERYTHING):
        train(model, 1, call=lambda x: model(x.repeat(1, 75)))
    for parameter in model.parameters():
        assert parameter.untyped_storage().resizable()
        assert parameter.grad.untyped_storage().resizable()


@pytest.mark.parametrize("first_to_close", [0, 1])
def test_close_leaves_nothing_attached(tmp_path, first_to_close):
    models = [seeded(), seeded()]
    before = [attached_to(model) for model in models]
    hooks = [hook_on(tmp_path / x, y, save_all=True) for x, y in zip("ab", models, strict=True)]
    for model in models:
        train(model, 1)
    hooks[first_to_close].close()
    for model in models:
        train(model, 1)
        with torch.no_grad():
            model.eval()(X)
    hooks[1 - first_to_close].close()
    assert [attached_to(model) for model in models] == before
    assert modes_of(create_trial(hooks[first_to_close].out_dir)) == "T"
    assert modes_of(create_trial(hooks[1 - first_to_close].out_dir)) == "TTE"


def test_a_closed_hook_keeps_no_model_alive(out_dir):
    model = seeded()
    hook = hook_on(out_dir, model, **EVERYTHING)
    train(model, 2)
    hook.close()
    references = weakref.ref(model), weakref.ref(model.fc1.weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_hook_that_is_off_attaches_nothing(out_dir, monkeypatch):
    monkeypatch.setenv("USE_SMHOOK", "0")
    model = seeded()
    before = attached_to(model)
    with smhook_torch.Hook(out_dir) as hook, hook.step():
        hook.register_module(model)
        hook.record_loss(1.0)
        assert attached_to(model) == before
