import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import smhook
from smhook.adapter.first_nan import MOST_INCIDENTS
from smhook_torch.replay import tape
from tests.smhook_torch.diagnosis.trainings import (
    BAD,
    FAULTS,
    Net,
    Trap,
    arming,
    batch,
    hooked,
    incidents,
    the_incident,
    train,
)

LOOPS = {
    "plain": dict,
    "clipped": lambda: {"clip": 0.1},
    "accumulated": lambda: {"parts": 3},
    "bfloat16": lambda: {"autocast": torch.bfloat16},
    "scaled": lambda: {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu", 2.0**24)},
}


def kept_to_replay(place, origin):
    """By default an accelerator's gradients are not waited for."""
    return "full" if (place, origin) == ("accelerator", "backward") else "summary"


def spoiling(value, at=BAD, in_part=0):
    def plant(step, part, x):
        if (step, part) == (at, in_part):
            x[3, 2] = value
        return x

    return plant


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(
    ("fault", "origin", "operation"),
    [
        ("log", "forward", "log"),
        ("overflow", "forward", "exp"),
        ("times_inf", "forward", "mul"),
        ("sqrt_at_0", "backward", "SqrtBackward0"),
    ],
)
def test_names_step_module_and_operator(out_dir, anywhere, loop, fault, origin, operation):
    model = Net()
    kept = kept_to_replay(anywhere, origin) if loop != "scaled" else "summary"
    train(out_dir, model, arming(model.block.trap, fault), incidents=kept, **LOOPS[loop]())
    assert the_incident(out_dir) == (BAD, origin, "block.trap")
    data = incidents(out_dir)[0].data
    assert (data["operation"], data["layer_type"]) == (operation, "Trap")
    assert data["incident"]["source"].startswith("trainings.py:")


@pytest.mark.parametrize("fault", ["log", "sqrt_at_0"])
def test_check_gives_one_finding(out_dir, fault):
    model = Net()
    train(out_dir, model, arming(model.block.trap, fault), steps=30)
    (finding,) = smhook.check(out_dir).findings
    assert (finding.rule, finding.step, finding.layer) == ("exploding_tensor", BAD, "block.trap")
    assert {"log": "forward", "sqrt_at_0": "backward"}[fault] in finding.message


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("fault", "origin"), [("log", "forward"), ("sqrt_at_0", "backward")])
def test_looks_inside_a_checkpoint(out_dir, reentrant, fault, origin):
    model = Net(reentrant)
    train(out_dir, model, arming(model.block.trap, fault))
    assert the_incident(out_dir) == (BAD, origin, "block.trap")


@pytest.mark.parametrize("how", ["wrapper", "in place", "block"])
def test_replays_a_compiled_model_without_compiling_again(out_dir, how):
    class Log(nn.Module):
        def forward(self, x):
            return torch.log(x + 100)

    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model = nn.Sequential()
    model.log, model.net = Log(), Net()
    if how == "wrapper":
        model = torch.compile(model, backend=counting)
    elif how == "in place":
        model.net.compile(backend=counting)
    else:
        model.net.block = torch.compile(model.net.block, backend=counting)
    train(out_dir, model, spoiling(-200))
    assert the_incident(out_dir) == (BAD, "forward", "log")
    assert len(graphs) == 1


def test_code_between_children_is_the_parents(out_dir):
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 4)

        def forward(self, x):
            x = self.first(x)
            return self.second(x / x.norm(dim=1, keepdim=True))

    train(out_dir, nn.Sequential(Normalised()), lambda step, part, x: x * (step != BAD))
    assert the_incident(out_dir) == (BAD, "forward", "0")


def test_a_custom_function_and_a_users_hook_belong_to_their_module(tmp_path):
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * math.nan

    model = Net()
    model.block.trap.armed = Broken.apply
    train(tmp_path / "a", model, steps=1)
    assert the_incident(tmp_path / "a") == (0, "backward", "block.trap")
    model = Net()
    model.stem.register_forward_hook(lambda module, args, output: output * math.nan)
    train(tmp_path / "b", model, steps=1)
    assert the_incident(tmp_path / "b") == (0, "forward", "stem")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_batch_and_which_micro_batch(out_dir, anywhere, value):
    train(out_dir, Net(), spoiling(value, in_part=1), parts=3)
    assert the_incident(out_dir) == (BAD, "batch", None)
    assert incidents(out_dir)[0].data["incident"]["micro_batch"] == 1


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loss_with_every_target_ignored(out_dir, scaled):
    def data(number):
        x, y = batch(number)
        return x, y.fill_(-100) if number == BAD else y

    train(out_dir, Net(), data=data, **LOOPS["scaled" if scaled else "plain"]())
    assert the_incident(out_dir) == (BAD, "loss", None)


@pytest.mark.parametrize("kept_bytes", [tape.MOST_OUTPUT_BYTES, 0])
def test_a_finite_loss_with_a_bad_gradient_of_its_own(out_dir, monkeypatch, kept_bytes):
    monkeypatch.setattr(tape, "MOST_OUTPUT_BYTES", kept_bytes)
    train(out_dir, Net(), loss_of=lambda x, y: (x - x.detach()).pow(2).mean().sqrt(), steps=2)
    assert the_incident(out_dir) == (0, "loss", None)


@pytest.mark.parametrize(("fault", "origin"), [("log", "forward"), ("sqrt_at_0", "backward")])
def test_outputs_too_large_to_keep(out_dir, monkeypatch, fault, origin):
    monkeypatch.setattr(tape, "MOST_OUTPUT_BYTES", 0)
    model = Net()
    train(out_dir, model, arming(model.block.trap, fault))
    assert the_incident(out_dir) == (BAD, origin, "block.trap")


def test_micro_batches_too_large_to_keep_are_not_blamed_on_the_loss(out_dir, monkeypatch):
    monkeypatch.setattr(tape, "MOST_INPUT_BYTES", 0)
    model = Net()

    def in_the_first_part(step, part, x):
        model.block.trap.armed = FAULTS["sqrt_at_0"] if (step, part) == (BAD, 0) else None
        return x

    train(out_dir, model, in_the_first_part, parts=3)
    assert "too large to keep" in incidents(out_dir)[0].data["detail"]
    assert the_incident(out_dir)[:2] == (BAD, "unknown")


def test_weights_that_were_bad_already(out_dir):
    model = Net()

    def plant(step, part, x):
        if step == BAD:
            model.block.fc.weight.data[0, 0] = math.nan
        return x

    train(out_dir, model, plant)
    assert the_incident(out_dir) == (BAD, "weights", "block.fc")
    assert incidents(out_dir)[0].data["tensor"] == "Net_block.fc.weight"


def test_a_fault_that_depends_on_a_counter_is_not_reproduced(out_dir):
    model, calls = Net(), iter(range(100))
    model.block.trap.armed = lambda x: x * math.nan if next(calls) == BAD else x
    train(out_dir, model)
    assert the_incident(out_dir)[:2] == (BAD, "unknown")
    assert "could not be reproduced" in incidents(out_dir)[0].data["detail"]


def test_a_penalty_outside_the_model_gives_the_first_bad_gradient_despite_clipping(
    out_dir, anywhere
):
    model = Net()

    def penalised(logits, y):
        return F.cross_entropy(logits, y) + (model.stem.bias * 0).sqrt().sum()

    train(out_dir, model, loss_of=penalised, clip=1.0, steps=2)
    assert the_incident(out_dir) == (0, "unknown", "stem")
    assert incidents(out_dir)[0].data["tensor"] == "gradient/Net_stem.bias"


def test_the_dropout_mask_is_the_steps_own(out_dir):
    class Renormalise(nn.Module):
        def forward(self, x):
            return x / x.abs().sum(1, keepdim=True)

    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), Renormalise(), nn.Linear(8, 4))
    train(out_dir, model, steps=60)
    assert the_incident(out_dir)[1:] == ("forward", "2")


def test_inputs_that_the_model_changes_in_place(out_dir):
    class Shift(nn.Module):
        def forward(self, x):
            return x.add_(100).log()

    train(out_dir, nn.Sequential(Shift(), Net()), spoiling(-150))
    assert the_incident(out_dir) == (BAD, "forward", "0")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        return (q @ k.mT + mask).masked_fill(future, -math.inf).softmax(-1) @ v


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.trap = Attention(), Trap()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, inputs):
        x = self.attention(inputs["tokens"], inputs["mask"])
        logits = self.head(self.trap(self.encoder(x, inputs["mask"]))[:, -1])
        return logits.masked_fill(torch.arange(5) == 4, -math.inf)


def masked_batch(number):
    x = batch(number, width=48)[0].view(32, 6, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    return {"tokens": x, "mask": mask}, x[:, -1, :4].argmax(1)


def test_masks_are_no_finding(out_dir):
    train(out_dir, Transformer(), data=masked_batch, steps=30)
    assert incidents(out_dir) == []
    assert smhook.check(out_dir).findings == []


@pytest.mark.parametrize(("fault", "origin"), [("log", "forward"), ("sqrt_at_0", "backward")])
def test_masks_do_not_take_the_blame(out_dir, fault, origin):
    model = Transformer()
    train(out_dir, model, arming(model.trap, fault), data=masked_batch)
    assert the_incident(out_dir) == (BAD, origin, "trap")


def test_a_row_masked_whole_is_the_softmaxs_fault(out_dir):
    def plant(step, part, inputs):
        inputs["mask"][-1] = -math.inf if step == BAD else 0
        return inputs

    train(out_dir, Transformer(), plant, data=masked_batch)
    assert the_incident(out_dir) == (BAD, "forward", "attention")
    assert "softmax" in incidents(out_dir)[0].data["operation"]


def test_a_nan_that_is_hidden_from_the_loss_but_not_from_the_gradients(out_dir):
    model = Net()
    model.block.trap.armed = lambda x: torch.where(x > 0, x.sqrt(), 0)
    train(out_dir, model, steps=2)
    assert the_incident(out_dir) == (0, "forward", "block.trap")
    assert "backward pass" in incidents(out_dir)[0].data["detail"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflows_are_no_finding(out_dir, fused):
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**22, growth_interval=10)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    train(out_dir, model, autocast=torch.float16, scaler=scaler, optimizer=optimizer, steps=60)
    assert scaler.get_scale() < 2.0**22
    assert incidents(out_dir) == []
    assert smhook.check(out_dir).findings == []


def test_an_overflow_is_not_blamed_on_a_mask_made_with_log(out_dir):
    class Masked(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (torch.arange(5) < 4).half().log()

    train(out_dir, Masked(8, 5), **LOOPS["scaled"]())
    assert smhook.create_trial(out_dir).tensor("update_skipped").value(0) == 1
    assert incidents(out_dir) == []


def test_replays_that_find_nothing_are_rationed(out_dir):
    model, calls = nn.Linear(8, 4), []
    model.register_forward_hook(lambda *_: calls.append(1))
    train(
        out_dir,
        model,
        autocast=torch.float16,
        scaler=torch.amp.GradScaler("cpu", 2.0**80),
        steps=40,
    )
    assert len(calls) == 40 + 20


def test_a_norm_that_overflows_on_finite_gradients_is_no_incident(out_dir):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    train(out_dir, model, loss_of=lambda x, y: x.sum() * 1e25, optimizer=optimizer, steps=3)
    assert incidents(out_dir) == []


@pytest.mark.parametrize(("fault", "origin"), [("log", "forward"), ("sqrt_at_0", "backward")])
def test_a_language_model_that_returns_its_loss(out_dir, fault, origin):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    )
    trap = model.transformer.h[1].mlp.act = Trap()
    optimizer = torch.optim.AdamW(model.parameters())
    with hooked(out_dir, model):
        for step in range(3):
            trap.armed = FAULTS[fault] if step == 2 else None
            tokens = torch.randint(50, (4, 8))
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
    assert the_incident(out_dir) == (2, origin, "transformer.h.1.mlp.act")


@pytest.mark.parametrize(("fault", "origin"), [("log", "forward"), ("sqrt_at_0", "backward")])
def test_a_gans_generator(out_dir, anywhere, fault, origin):
    generator, critic = Net(), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    of_generator, of_critic = (torch.optim.Adam(x.parameters()) for x in (generator, critic))
    with hooked(out_dir, generator, critic, incidents=kept_to_replay(anywhere, origin)):
        for step in range(5):
            generator.block.trap.armed = FAULTS[fault] if step == 3 else None
            fake = generator(batch(step)[0])
            of_critic.zero_grad()
            (critic(fake.detach()) - critic(torch.randn(32, 4))).mean().backward()
            of_critic.step()
            of_generator.zero_grad()
            (-critic(fake).mean()).backward()
            of_generator.step()
    assert the_incident(out_dir) == (3, origin, "block.trap")


def test_an_update_by_hand(out_dir, anywhere):
    model = Net()
    with hooked(out_dir, model):
        for step in range(5):
            model.block.trap.armed = FAULTS["sqrt_at_0"] if step == 3 else None
            x, y = batch(step)
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
            model.zero_grad()
    assert the_incident(out_dir) == (3, "backward", "block.trap")


def test_a_batch_inside_an_object_of_the_scripts_own(out_dir):
    class OnGraphs(nn.Linear):
        def forward(self, graph):
            return super().forward(graph.x)

    train(out_dir, OnGraphs(8, 4), lambda *x: SimpleNamespace(x=x[2] * math.nan), steps=1)
    assert the_incident(out_dir) == (0, "batch", None)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_is_named_whole(out_dir):
    scripted = torch.jit.trace(nn.Sequential(nn.Linear(8, 8), nn.Softplus()), torch.ones(1, 8))
    model = nn.Sequential(scripted, Net())
    train(out_dir, model, lambda step, part, x: x.sign() * (3e38 if step == 2 else 1), steps=3)
    assert the_incident(out_dir) == (2, "forward", "0")


def test_sync_batch_norm_is_not_replayed(out_dir):
    train(out_dir, nn.SyncBatchNorm.convert_sync_batchnorm(Net()), spoiling(math.nan))
    assert the_incident(out_dir)[:2] == (BAD, "unknown")
    assert "SyncBatchNorm" in incidents(out_dir)[0].data["detail"]


def test_sparse_gradients(out_dir):
    model = nn.Sequential(nn.Embedding(4, 4, sparse=True), Trap())
    train(out_dir, model, arming(model[1], "sqrt_at_0"), data=lambda n: (batch(n)[1],) * 2)
    assert the_incident(out_dir) == (BAD, "backward", "1")


def test_a_model_that_returns_a_distribution(out_dir):
    class Policy(Net):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1, validate_args=False)

    model = Policy()
    plant = arming(model.block.trap, "log")
    train(out_dir, model, plant, loss_of=lambda x, y: -x.log_prob(y[:, None]).mean())
    assert the_incident(out_dir) == (BAD, "forward", "block.trap")


def test_bad_targets_are_the_batchs(out_dir):
    def data(number):
        x, _ = batch(number)
        return x, x[:, :4] * (math.nan if number == BAD else 1)

    train(out_dir, Net(), data=data, loss_of=F.mse_loss)
    assert the_incident(out_dir) == (BAD, "batch", None)


def test_an_input_that_unregistered_code_computed_is_not_the_batch(out_dir):
    encoder = nn.Linear(8, 8)
    train(out_dir, Net(), lambda step, part, x: encoder(x).log(), steps=1)
    assert the_incident(out_dir) == (0, "unknown", None)
    assert "outside the registered modules" in incidents(out_dir)[0].data["detail"]


def test_a_script_that_gives_up_before_the_backward_pass(out_dir):
    def checked(logits, y):
        assert logits.isfinite().all()
        return F.cross_entropy(logits, y)

    model = Net()
    with pytest.raises(AssertionError):
        train(out_dir, model, arming(model.block.trap, "log"), loss_of=checked)
    assert the_incident(out_dir) == (BAD, "forward", "block.trap")


def raise_stop(finding):
    raise smhook.StopTraining(str(finding))


@pytest.mark.parametrize("on_finding", ["stop", raise_stop])
def test_stop_comes_before_the_weights_are_spoilt(out_dir, anywhere, on_finding):
    model = Net()
    with pytest.raises(smhook.StopTraining, match=r"block\.trap"):
        train(out_dir, model, arming(model.block.trap, "sqrt_at_0"), on_finding=on_finding)
    assert all(each.isfinite().all() for each in model.parameters())
    assert smhook.create_trial(out_dir).steps()[-1] == BAD
    assert smhook.create_trial(out_dir).status == "stopped"


def test_a_callable_that_only_listens_hears_of_a_nan_and_training_goes_on(out_dir):
    model, heard = Net(), []
    train(out_dir, model, arming(model.block.trap, "sqrt_at_0"), on_finding=heard.append)
    assert (heard[0].layer, heard[0].step) == ("block.trap", BAD)
    assert smhook.create_trial(out_dir).steps() == list(range(BAD + 3))


def test_a_nan_is_no_reason_to_stop_without_its_rule(out_dir):
    model = Net()
    train(out_dir, model, arming(model.block.trap, "log"), on_finding="stop", rules=["dead_relu"])
    assert smhook.create_trial(out_dir).steps() == list(range(BAD + 3))


def test_off_does_not_run_the_model_again(out_dir):
    model, calls = Net(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    train(out_dir, model, arming(model.block.trap, "sqrt_at_0"), incidents="off")
    assert len(calls) == BAD + 3
    (finding,) = smhook.check(out_dir).findings
    assert (finding.step, finding.tensor) == (BAD, "gradient/Net_block.norm.bias")
    assert "could not be replayed" in finding.message


def test_a_step_compiled_whole_gives_the_step_and_says_so(out_dir):
    torch.compiler.reset()
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loss_of = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend="eager")
    with hooked(out_dir, model):
        for step in range(4):
            x, y = batch(step)
            optimizer.zero_grad()
            loss_of(x * (math.nan if step == 2 else 1), y).backward()
            optimizer.step()
    assert the_incident(out_dir)[:2] == (2, "unknown")
    assert "compiled whole" in incidents(out_dir)[0].data["detail"]


def test_nothing_is_watched_without_health(out_dir):
    model = Net()
    train(
        out_dir,
        model,
        arming(model.block.trap, "log"),
        include_collections=["weights"],
        health=False,
    )
    assert incidents(out_dir) == []


def test_incidents_are_few(out_dir):
    def plant(step, part, x):
        return x * math.nan if step % 3 == 2 else x

    train(out_dir, nn.Linear(8, 4), plant, scaler=torch.amp.GradScaler("cpu"), steps=30)
    assert [each.global_step for each in incidents(out_dir)] == [2, 5, 8][:MOST_INCIDENTS]


def test_the_summary_has_each_layers_statistics_and_no_data(out_dir):
    model = Net()
    train(out_dir, model, arming(model.block.trap, "log"))
    incident = incidents(out_dir)[0].data["incident"]
    rows = {row["layer"]: row for row in incident["layers"]}
    assert list(rows)[:4] == ["stem", "block.fc", "block.norm", "block.trap"]
    assert rows["block.norm"]["nans"] == 0
    assert rows["block.norm"]["std"] == pytest.approx(1, abs=0.2)
    assert rows["block.trap"]["nans"] == 32 * 16
    assert "attachment" not in incident


@pytest.mark.parametrize("steps", [BAD + 1, BAD + 3])
def test_a_rate_that_is_nan_is_found_on_its_own_step(out_dir, steps):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def plant(step, part, x):
        optimizer.param_groups[0]["lr"] = math.nan if step == BAD else 0.05
        return x

    train(out_dir, model, plant, optimizer=optimizer, steps=steps)
    assert the_incident(out_dir) == (BAD, "update", "stem")
    assert [(x.rule, x.step) for x in smhook.check(out_dir).findings] == [("exploding_tensor", BAD)]


def test_full_finds_any_nan_that_an_update_writes_on_its_own_step(out_dir):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with hooked(out_dir, model, incidents="full"):
        for step in range(BAD + 3):
            optimizer.zero_grad()
            x, y = batch(step)
            F.cross_entropy(model(x), y).backward()
            if step == BAD:
                model.head.bias.grad[0] = math.nan
            optimizer.step()
    assert the_incident(out_dir) == (BAD, "update", "head")


def test_a_batch_that_the_script_drops_for_its_nan(out_dir):
    class Log(nn.Module):
        def forward(self, x):
            return torch.log(x + 100)

    model = nn.Sequential(Log(), nn.Linear(8, 4))
    optimizer, plant = torch.optim.SGD(model.parameters(), lr=0.05), spoiling(-200)
    with hooked(out_dir, model):
        for step in range(BAD + 3):
            optimizer.zero_grad()
            x, y = batch(step)
            loss = F.cross_entropy(model(plant(step, 0, x)), y)
            if loss.isfinite():
                loss.backward()
                optimizer.step()
    assert the_incident(out_dir) == (BAD, "forward", "0")
