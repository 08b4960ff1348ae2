import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn import functional as F

from smhook import create_trial
from tests.helpers import notices
from tests.smhook_torch.helpers import (
    Net,
    assert_same_weights,
    assert_stored,
    batches,
    hook_on,
    modes_of,
    seeded,
    series,
    sgd,
    train,
)


def sequential():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def compiled_wrapper(model, **options):
    return torch.compile(model, **options)


def compiled_in_place(model, **options):
    model.compile(**options)
    return model


def compiled_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def compiled_caller(model, **options):
    return torch.compile(lambda x: model(x), **options)


class Block(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


def blocks():
    return nn.Sequential(Block(4, 8), Block(8, 3))


def compiled_blocks(model, **options):
    for index, block in enumerate(model):
        model[index] = torch.compile(block, **options)
    return model


WAYS = [
    (Net, compiled_wrapper),
    (sequential, compiled_wrapper),
    (Net, compiled_in_place),
    (Net, compiled_forward),
    (Net, compiled_caller),
    (blocks, compiled_blocks),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def run(make, way, hook=None, steps=20, register_first=True, fullgraph=True):
    torch.compiler.reset()
    model, counter = seeded(make), CompileCounter()
    if hook and register_first:
        hook.register_module(model)
    call = way(model, backend=counter, fullgraph=fullgraph)
    if hook and not register_first:
        call(batches(1)[0][0])
        hook.register_module(call if isinstance(call, nn.Module) else model)
    return model, train(model, steps, call=call), counter.frame_count


@pytest.mark.parametrize(("make", "way"), WAYS)
def test_weights_and_gradients_add_no_graphs(out_dir, make, way):
    plain, _, graphs = run(make, way)
    with hook_on(out_dir, every=5, include_collections=["weights", "gradients", "health"]) as hook:
        model, truth, hooked_graphs = run(make, way, hook)
    assert hooked_graphs == graphs > 0
    assert_same_weights(model, plain)
    trial = create_trial(out_dir)
    assert series(trial, "loss") == [step["loss"] for step in truth]
    key = next(iter(truth[0]["grads"]))
    name = f"{type(model).__name__}_{key.replace('_orig_mod.', '')}"
    assert_stored(trial, name, 15, truth[15]["weights"][key])
    assert_stored(trial, f"gradient/{name}", 15, truth[15]["grads"][key])
    assert trial.tensor(name).info.order is not None
    assert any("outputs" in text for text in notices(trial))


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("register_first", [True, False])
@pytest.mark.parametrize(("make", "way"), WAYS)
def test_selected_outputs_are_stored_or_explained(tmp_path, make, way, register_first, fullgraph):
    with hook_on(tmp_path / "eager", every=2, save_all=True) as hook:
        run(make, lambda model, **_: model, hook, 5)
    with hook_on(tmp_path / "compiled", every=2, save_all=True) as hook:
        *_, graphs = run(make, way, hook, 5, register_first, fullgraph)
    eager, compiled = create_trial(tmp_path / "eager"), create_trial(tmp_path / "compiled")
    assert 0 < graphs <= 2
    if compiled.tensor_names(step=0) != eager.tensor_names(step=0):
        assert register_first or way is compiled_caller
        assert any("are not stored" in text for text in notices(compiled))
    if way is not compiled_caller:
        assert compiled.tensor_names(step=2) == eager.tensor_names()
        for name in eager.tensor_names():
            assert (compiled.tensor(name).value(4) == eager.tensor(name).value(4)).all()
        assert any("eagerly" in text for text in notices(compiled))


def test_a_pattern_for_weights_does_not_force_eager(out_dir):
    with hook_on(out_dir, include_regex=["weight$"]) as hook:
        *_, graphs = run(Net, compiled_wrapper, hook, 2)
    assert graphs == 1
    assert not any("runs eagerly" in text for text in notices(create_trial(out_dir)))


def test_evaluation_of_a_compiled_model(out_dir):
    model = seeded(sequential)
    with hook_on(out_dir, model):
        compiled = torch.compile(model, backend="eager")
        train(model, 2, call=compiled)
        with torch.no_grad():
            compiled.eval()(batches(1)[0][0])
    assert modes_of(create_trial(out_dir)) == "TTE"


@pytest.mark.parametrize("scale", [None, 1024])
def test_a_step_compiled_whole(out_dir, scale):
    def go(hook):
        torch.compiler.reset()
        model, counter = seeded(), CompileCounter()
        optimizer = sgd(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
        if hook:
            hook.register_module(model)

        @torch.compile(backend=counter)
        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        return model, [float(step(x, y)) for x, y in batches(6)], counter.frame_count

    plain, _, graphs = go(None)
    with hook_on(out_dir, include_collections=["gradients", "health"]) as hook:
        model, losses, hooked_graphs = go(hook)
    assert_same_weights(model, plain)
    assert hooked_graphs == graphs
    trial = create_trial(out_dir)
    assert series(trial, "loss") == losses
    assert_stored(trial, "gradient/Net_fc1.weight", 5, model.fc1.weight.grad)
