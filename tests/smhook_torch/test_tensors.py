"""What is stored, under which names."""

import collections
import dataclasses
import logging
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import smhook
import smhook_torch
from smhook import ReductionConfig, SaveConfig, create_trial
from smhook.exceptions import ConfigError, TensorUnavailableForStep
from smhook.rules import check
from smhook.writer.encoder import Encoder
from tests.helpers import notices, run_python
from tests.smhook_torch.helpers import (
    Net,
    assert_stored,
    batches,
    hook_on,
    names_of_kind,
    norm,
    seeded,
    series,
    sgd,
    train,
    weights,
)

PARAMETERS = [f"Net_{layer}.{key}" for layer in ("fc1", "fc2") for key in ("bias", "weight")]


def test_names_are_smdebugs_and_values_are_the_steps_own(out_dir):
    model, criterion = seeded(), nn.CrossEntropyLoss()
    optimizer, (x, y) = sgd(model), batches(1)[0]
    with hook_on(out_dir, save_all=True) as hook:
        hook.register_hook(model)
        hook.register_loss(criterion)
        before = weights(model)
        logits = model(x)
        loss = criterion(logits, y)
        loss.backward()
        optimizer.step()
        hook.record_tensor_value("nll_loss", loss)
    trial = create_trial(out_dir)
    layers = ("Net", "fc1", "relu", "dropout", "fc2", "CrossEntropyLoss")
    assert set(trial.tensor_names()) == {
        *PARAMETERS,
        *(f"gradient/{name}" for name in PARAMETERS),
        *(f"{layer}_{side}_0" for layer in layers for side in ("input", "output")),
        *("CrossEntropyLoss_input_1", "nll_loss_output_0", "loss"),
    }
    for name, parameter in model.named_parameters():
        assert_stored(trial, f"Net_{name}", 0, before[name])
        assert_stored(trial, f"gradient/Net_{name}", 0, parameter.grad)
    for name, value in [("Net_input_0", x), ("Net_output_0", logits), ("loss", loss)]:
        assert_stored(trial, name, 0, value)
    assert names_of_kind(trial, "batch") == {"Net_input_0"}
    assert names_of_kind(trial, "prediction") == {"Net_output_0"}
    assert names_of_kind(trial, "label") == {"CrossEntropyLoss_input_1"}
    assert notices(trial) == []


def test_health_is_the_default(out_dir):
    model = seeded()
    with smhook_torch.Hook(out_dir, strict=True) as hook:
        hook.register_module(model)
        truth = train(model, 27)
    trial = create_trial(out_dir)
    assert series(trial, "loss") == [step["loss"] for step in truth]
    assert series(trial, "learning_rate") == [0.1] * 27
    norms = [norm(step["grads"].values()) for step in truth]
    assert series(trial, "gradient_norm") == pytest.approx(norms, rel=1e-6)
    update = truth[26]["weights"]["fc1.weight"] - truth[25]["weights"]["fc1.weight"]
    for name, expected in {
        "Net_fc1.weight": truth[25]["weights"]["fc1.weight"],
        "gradient/Net_fc1.weight": truth[25]["grads"]["fc1.weight"],
        "update/Net_fc1.weight": update,
    }.items():
        tensor = trial.tensor(name)
        assert tensor.steps() == [*range(10), 25, *[26] * ("update" not in name)]
        assert tensor.reduction_value(25, "l2") == pytest.approx(norm([expected]))
        assert tensor.reduction_value(25, "max") == float(expected.max())
        assert (tensor.info.layer, tensor.info.layer_type) == ("fc1", "Linear")
    with pytest.raises(TensorUnavailableForStep):
        trial.tensor("relu_output_0").value(25)
    assert trial.tensor("update/Net_fc1.weight").info.source == "Net_fc1.weight"
    in_order = ["Net_fc1.weight", "relu_output_0", "gradient/Net_fc2.bias", "Net_output_0"]
    orders = [trial.tensor(name).info.order for name in in_order]
    assert orders == sorted(set(orders))
    assert notices(trial) == []


def test_a_frozen_embedding_has_a_weight_and_no_gradient(out_dir):
    model = nn.Sequential(nn.Embedding(5, 4).requires_grad_(False), nn.Linear(4, 3))
    with hook_on(out_dir, model, include_collections=["weights", "gradients"]):
        train(model, 3, call=lambda x: model(x.argmax(1)))
    trial = create_trial(out_dir)
    assert trial.tensor("Sequential_0.weight").steps() == [0, 1, 2]
    assert not trial.has_tensor("gradient/Sequential_0.weight")
    assert trial.tensor("gradient/Sequential_1.weight").steps() == [0, 1, 2]


def test_a_selected_gradient_that_never_comes_is_reported(out_dir):
    model = seeded()
    model.unused = nn.Linear(1, 1, bias=False)
    with hook_on(out_dir, model, include_collections=["gradients"]):
        train(model, 3)
    assert sum("gradient/Net_unused.weight" in x for x in notices(create_trial(out_dir))) == 1


def test_a_sparse_gradient_reads_back_dense(out_dir):
    model = nn.Embedding(50, 3, sparse=True)
    with hook_on(out_dir, model, include_collections=["gradients", "health"]):
        truth = train(model, 2, call=lambda x: model(x.argmax(1)))
    trial, gradient = create_trial(out_dir), truth[1]["grads"]["weight"].to_dense()
    assert_stored(trial, "gradient/Embedding_weight", 1, gradient)
    stored = trial.tensor("gradient/Embedding_weight")
    assert stored.reduction_value(1, "std") == pytest.approx(gradient.numpy().std())
    assert series(trial, "gradient_norm")[1] == pytest.approx(norm([gradient]))


def test_everything_by_collection_equals_everything_by_flag(tmp_path):
    found = []
    for index, selection in enumerate([{"include_collections": ["all"]}, {"save_all": True}]):
        model = seeded()
        with smhook_torch.Hook(tmp_path / str(index), **selection) as hook:
            hook.get_collection("all").save_config = SaveConfig(save_interval=3)
            hook.register_module(model)
            train(model, 7)
        trial = create_trial(tmp_path / str(index))
        assert trial.tensor("fc1_output_0").steps() == [0, 3, 6]
        found.append(trial.tensor_names())
    assert found[0] == found[1]


def test_an_in_place_relu_does_not_reach_what_was_stored(out_dir, monkeypatch):
    for name in [name for name in vars(Encoder) if not name.startswith("_")]:
        if callable(method := getattr(Encoder, name)):
            slow = lambda *args, method=method, **kw: time.sleep(0.01) or method(*args, **kw)  # noqa: E731
            monkeypatch.setattr(Encoder, name, slow)
    model = seeded()
    expected = model.fc1(batches(1)[0][0])
    assert expected.min() < 0
    with hook_on(out_dir, model, save_all=True):
        train(model, 2)
    trial = create_trial(out_dir)
    assert_stored(trial, "fc1_output_0", 0, expected)
    assert_stored(trial, "relu_input_0", 0, expected)
    assert_stored(trial, "relu_output_0", 0, expected.relu())


@dataclasses.dataclass
class Result:
    first: torch.Tensor
    nothing: None
    rest: object


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b, c: {"a": a, "text": "no tensor", "more": {"b": b, "c": c}},
        lambda a, b, c: Result(a, None, [b, c]),
        lambda a, b, c: (a, ((b,), 3, [c])),
        lambda a, b, c: Pair(a, Pair(b, c)),
    ],
)
def test_keyword_inputs_and_nested_outputs(out_dir, pack):
    class Nested(nn.Module):
        def forward(self, x, *, mask, extras):
            return pack(x + 1, mask + 2, extras["z"] + 3)

    model, (x, mask, z) = Nested().eval(), torch.randn(3, 2)
    with hook_on(out_dir, model, save_all=True), torch.no_grad():
        for _ in range(2):
            model(x, mask=mask, extras={"z": z})
    trial = create_trial(out_dir)
    for index, value in enumerate((x, mask, z)):
        assert_stored(trial, f"Nested_input_{index}", 1, value)
        assert_stored(trial, f"Nested_output_{index}", 1, value + (index + 1))


def test_a_container_has_the_statistics_of_what_it_returns(out_dir):
    class Clamp(nn.Module):
        def forward(self, x):
            x.data.clamp_(-0.1, 0.1)
            return x

    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(4, 8))), nn.Sequential(Clamp()))
    x = 10 * torch.randn(16, 4)
    largest = model[0](x).max().item()
    with hook_on(out_dir, model):
        model(x).sum().backward()
    trial = create_trial(out_dir)
    names = ("0.0.0", "0.0", "0", "1.0", "1", "Sequential")
    found = [trial.tensor(f"{name}_output_0").reduction_value(0, "max") for name in names]
    assert found == pytest.approx([largest] * 3 + [0.1] * 3)


def test_a_layer_called_twice_keeps_counting(out_dir):
    layer = nn.Linear(4, 4)
    model, (x, _) = nn.Sequential(layer, layer), batches(1)[0]
    expected = layer(layer(x))
    with hook_on(out_dir, model, save_all=True):
        train(model, 2)
    trial = create_trial(out_dir)
    assert trial.tensor_names(regex="^0_output") == ["0_output_0", "0_output_1"]
    assert_stored(trial, "0_output_1", 0, expected)


def test_models_get_distinct_names(out_dir):
    first, second, third = Net(), Net(), Net()
    with hook_on(out_dir, first, second, first, save_all=True) as hook:
        hook.register_module(third, name="critic")
        all_three = nn.ModuleList([first, second, third])
        train(all_three, 2, call=lambda x: third(x) + second(x) + first(x))
    trial = create_trial(out_dir)
    assert trial.steps() == [0, 1]
    assert trial.tensor_names(regex="^gradient.*fc1.weight") == [
        f"gradient/{prefix}_fc1.weight" for prefix in ("Net_2", "Net", "critic")
    ]
    assert trial.tensor_names(regex="fc1_output") == [
        f"{prefix}fc1_output_0" for prefix in ("Net_2_", "critic_", "")
    ]


def test_buffers_and_optimizer_state(out_dir):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))
    optimizer = torch.optim.Adam(model.parameters())
    with hook_on(out_dir, model, include_collections=["buffers", "optimizer_variables"]):
        train(model, 1, optimizer)
        mean = model[1].running_mean.clone()
        train(model, 1, optimizer)
    trial = create_trial(out_dir)
    assert_stored(trial, "Sequential_1.running_mean", 1, mean)
    average = optimizer.state[model[0].weight]["exp_avg"]
    assert_stored(trial, "optimizer/Sequential_0.weight/exp_avg", 1, average)
    assert series(trial, "optimizer/Sequential_0.weight/step") == [1, 2]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_recomputation_is_not_a_second_pass(out_dir, reentrant, whole):
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    model = seeded(Net if whole else Checkpointed)
    call = (lambda x: checkpoint(model, x, use_reentrant=reentrant)) if whole else model
    with hook_on(out_dir, save_all=True) as hook:
        hook.register_module(model, name="Net")
        truth = train(model, 3, call=lambda x: call(x.requires_grad_()))
    trial = create_trial(out_dir)
    assert trial.steps() == trial.steps(smhook.modes.TRAIN) == [0, 1, 2]
    assert trial.tensor_names(regex="fc1_output") == ["fc1_output_0"]
    assert series(trial, "loss") == [step["loss"] for step in truth]
    assert_stored(trial, "gradient/Net_fc1.weight", 2, truth[2]["grads"]["fc1.weight"])


def test_lazy_layers_and_layers_added_later(out_dir):
    model = nn.Sequential(nn.LazyLinear(3))
    with hook_on(out_dir, model, save_all=True):
        truth = train(model, 1)
        model.append(nn.Linear(3, 3))
        later = train(model, 1)
    trial = create_trial(out_dir)
    assert_stored(trial, "Sequential_0.weight", 0, truth[0]["weights"]["0.weight"])
    assert_stored(trial, "gradient/Sequential_1.weight", 1, later[0]["grads"]["1.weight"])
    assert trial.tensor("1_output_0").steps() == [1]
    assert {info.layer_type for info in trial.infos("gradient")} == {"Linear"}


def test_one_layers_tensors_can_be_selected(out_dir):
    model = seeded()
    with hook_on(out_dir, model, include_collections=["mine"]) as hook:
        hook.get_collection("mine").add_module_tensors(model.fc2, inputs=True)
        train(model, 1)
    assert create_trial(out_dir).tensor_names() == ["fc2_input_0", "fc2_output_0", "loss"]


@pytest.mark.parametrize("reductions", [None, ReductionConfig(["max"], norms=["l2"])])
def test_unusual_tensors_with_histograms(out_dir, reductions):
    values = {
        "nan": torch.full((3,), torch.nan),
        "inf": torch.tensor([1.0, torch.inf]),
        "empty": torch.empty(0, 2),
        "constant": torch.ones(4),
        "single": torch.tensor(2.0),
    }
    arguments = {"export_tensorboard": True, "reduction_config": reductions}
    with hook_on(out_dir, **arguments) as hook, hook.step():
        for name, value in values.items():
            hook.save_tensor(name, value, "odd")
    trial = create_trial(out_dir)
    assert trial.tensor("nan").reduction_value(0, "nans") == 3
    assert trial.tensor("inf").reduction_value(0, "infs") == 1
    for name, value in values.items() if reductions is None else ():
        assert_stored(trial, name, 0, value)
    assert "exploding_tensor" in {finding.rule for finding in check(trial).findings}


def test_a_tensor_with_no_stored_form_costs_only_itself(out_dir):
    model = nn.Identity().eval()
    with hook_on(out_dir, model, save_all=True, strict=False):
        for _ in range(2):
            model([torch.empty(2, device="meta"), torch.ones(2)])
    trial = create_trial(out_dir)
    assert trial.tensor_names() == ["Identity_input_1", "Identity_output_1"]
    assert sum("Identity_input_0 is not stored" in text for text in notices(trial)) == 1


def test_a_hook_that_was_never_attached_says_so(out_dir, caplog):
    smhook_torch.Hook(out_dir).close()
    assert "register_module" in caplog.text
    result = check(create_trial(out_dir))
    assert result.skipped and result.passed == ["job_failed"] and not result.was_judged


def test_a_pattern_that_matches_nothing_is_reported(out_dir, caplog):
    model = seeded()
    with caplog.at_level(logging.WARNING), hook_on(out_dir, model, include_regex=["conv1"]):
        train(model, 1)
    assert "'conv1' matched no tensor" in caplog.text


def test_wrong_arguments_raise_at_once(out_dir):
    hook = smhook_torch.Hook(out_dir)
    with pytest.raises(ConfigError, match=r"torch\.nn\.Module"):
        hook.register_module(Net)
    with pytest.raises(ConfigError, match="record_loss"):
        hook.register_loss(F.cross_entropy)
    with pytest.raises(ConfigError, match="name"):
        hook.register_module(Net(), name="")


def test_without_torch_the_error_names_the_extra():
    result = run_python("import sys; sys.modules['torch'] = None; import smhook_torch")
    assert "ModuleNotFoundError" in result.stderr and "[torch]" in result.stderr


def test_half_precision_outputs_keep_their_dtype(out_dir):
    model = seeded()
    with hook_on(out_dir, model, save_all=True), torch.autocast("cpu", torch.bfloat16):
        output = model(batches(1)[0][0])
    stored = create_trial(out_dir).tensor("Net_output_0").value(0)
    assert stored.dtype.name == "bfloat16"
    np.testing.assert_array_equal(stored.astype(np.float32), output.detach().float())


@pytest.mark.filterwarnings("ignore")
def test_a_nested_batch_is_stored_padded(out_dir):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    padding = torch.tensor([[False, False, False], [False, True, True]])
    with hook_on(out_dir, model, include_collections=["all", "health"]), torch.no_grad():
        output = model(torch.randn(2, 3, 8), src_key_padding_mask=padding)
    assert_stored(create_trial(out_dir), "layers.0_output_0", 0, output)
