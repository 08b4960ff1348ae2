"""Which of a PyTorch script's starts and models are trainings of their own."""

import copy
import json
import textwrap
import threading

import pytest
import torch
from torch import nn

import smhook
import smhook_torch
from smhook import modes
from tests.helpers import notices, run_cli

HELPERS = """
import torch
from torch import nn

def net(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

def train(model, optimizer, steps, nan_at=None):
    for step in range(steps):
        x = torch.randn(30, 4) * (float("nan") if step == nan_at else 1)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()

def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr)
"""
_helpers = {}
exec(HELPERS, _helpers)
net, train, sgd = (_helpers[name] for name in ("net", "train", "sgd"))


def steps_of(out_dir):
    """For each training: its attempts, and how many steps have a loss."""
    found = []
    for each in smhook.create_trial(out_dir).trainings():
        steps = smhook.create_trial(out_dir, training=each.number).tensor("loss").steps(modes.TRAIN)
        assert steps == list(range(len(steps)))
        found.append((len(each.attempts), len(steps)))
    return found


def errors(out_dir):
    findings = smhook.check(out_dir).findings
    return [(x.rule, x.training, x.step) for x in findings if x.severity == "error"]


def hooked(out_dir, model, **arguments):
    hook = smhook_torch.Hook(out_dir, strict=True, **arguments)
    hook.register_module(model)
    return hook


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
@pytest.mark.parametrize("make", [net, lambda: nn.Linear(4, 1)])
def test_fresh_weights_begin_a_new_training(out_dir, seeds, make):
    for seed in seeds:
        torch.manual_seed(seed)
        with hooked(out_dir, model := make()):
            train(model, sgd(model), 30)
    assert steps_of(out_dir) == [(1, 30), (1, 30)]


@pytest.mark.parametrize("health", [True, False])
@pytest.mark.parametrize(("with_optimizer", "total"), [(True, 53), (False, 70)])
def test_a_checkpoint_that_it_trained_continues_it(out_dir, with_optimizer, total, health):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((model := net()).parameters(), 0.01)
    arguments = {"health": health, "save_config": smhook.SaveConfig(save_interval=1)}
    with hooked(out_dir, model, **arguments):
        train(model, optimizer, 43)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        train(model, optimizer, 17)
    optimizer = torch.optim.Adam((model := net()).parameters(), 0.01)
    with hooked(out_dir, model, **arguments):
        model.load_state_dict(weights)
        if with_optimizer:
            optimizer.load_state_dict(state)
        train(model, optimizer, 10)
    assert steps_of(out_dir) == [(2, total)]


def test_two_fine_tunes_of_one_pretrained_body_are_two_trainings(out_dir):
    torch.manual_seed(0)
    train(pretrained := net(), sgd(pretrained), 50)
    for _ in range(2):
        model = nn.Sequential(copy.deepcopy(pretrained[:2]), nn.Linear(8, 1))
        with hooked(out_dir, model):
            train(model, sgd(model), 30)
    assert steps_of(out_dir) == [(1, 30), (1, 30)]


@pytest.mark.parametrize("steps", [5, 30])
def test_each_fold_under_one_hook_is_a_training_with_its_own_names(out_dir, steps):
    with smhook_torch.Hook(out_dir, strict=True) as hook:
        for fold in range(3):
            hook.register_module(model := net())
            train(model, sgd(model), steps, nan_at=3 if fold == 1 else None)
    assert steps_of(out_dir) == [(1, steps)] * 3
    assert errors(out_dir) == [("exploding_tensor", 1, 3)]
    assert not smhook.create_trial(out_dir).tensor_names(regex="Sequential_2_")


@pytest.mark.parametrize("is_reset", [True, False])
def test_a_new_optimizer_begins_a_training_only_with_new_weights(out_dir, is_reset):
    initial = copy.deepcopy((model := net()).state_dict())
    with hooked(out_dir, model):
        for _ in range(3):
            optimizer = sgd(model)
            if is_reset:
                model.load_state_dict(initial)
            train(model, optimizer, 30)
    assert steps_of(out_dir) == ([(1, 30)] * 3 if is_reset else [(1, 90)])


def test_a_model_that_joins_the_loop_is_part_of_its_training(out_dir):
    with hooked(out_dir, model := net()) as hook:
        optimizer = sgd(model)
        for step in range(60):
            if step == 30:
                hook.register_module(critic := net(), name="critic")
                its_optimizer = sgd(critic)
            if step >= 30:
                train(critic, its_optimizer, 1)
            train(model, optimizer, 1)
    assert steps_of(out_dir) == [(1, 60)]
    assert 50 in smhook.create_trial(out_dir).tensor("gradient/critic_0.weight").steps()


def test_a_reloaded_copy_is_evaluated_within_its_training(out_dir):
    with hooked(out_dir, model := net()) as hook:
        train(model, sgd(model), 30)
        hook.register_module(best := copy.deepcopy(model.eval()))
        with torch.no_grad():
            best(torch.randn(3, 4))
    assert steps_of(out_dir) == [(1, 30)]
    assert smhook.create_trial(out_dir).steps(modes.EVAL) == [0]


def test_a_model_given_to_a_second_hook_leaves_the_first(tmp_path):
    first = hooked(tmp_path / "a", model := net())
    first.register_module(other := net(), name="other")
    train(model, sgd(model), 5)
    with hooked(tmp_path / "b", model):
        train(model, sgd(model), 7)
    train(other, sgd(other), 2)
    first.close()
    assert (steps_of(tmp_path / "a"), steps_of(tmp_path / "b")) == ([(2, 7)], [(1, 7)])
    assert any("was given to a new hook" in x for x in notices(smhook.create_trial(tmp_path / "a")))


def test_two_threads_keep_all_their_losses(tmp_path):
    together = threading.Barrier(2)

    def job(name):
        with hooked(tmp_path / name, model := net(256)):
            together.wait()
            train(model, sgd(model, 0.001), 100)

    threads = [threading.Thread(target=job, args=(name,)) for name in "ab"]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    for name in "ab":
        assert steps_of(tmp_path / name) == [(1, 100)]
        assert len(smhook.create_trial(tmp_path / name).tensor("gradient_norm").steps()) == 100


def run(tmp_path, script, *arguments):
    (tmp_path / "train.py").write_text(HELPERS + textwrap.dedent(script))
    return run_cli("run", "--out-dir", "run", "train.py", *arguments, cwd=tmp_path)


def test_the_trainings_of_an_unchanged_script(tmp_path):
    script = """
        # Made ahead of their turn.
        ahead = [(model, sgd(model)) for model in (net(), net())]
        for model, optimizer in ahead:
            train(model, optimizer, 25)
        # A sweep, with an evaluation that keeps its graph.
        for lr in (0.01, 0.02):
            train(model := net(), sgd(model, lr), 8, nan_at=5 if lr == 0.01 else None)
            model(torch.randn(3, 4))
        # A critic that joins late.
        model, critic = net(), net(3)
        optimizer, its_optimizer = sgd(model), sgd(critic)
        for step in range(60):
            if step >= 30:
                train(critic, its_optimizer, 1)
            train(model, optimizer, 1)
    """
    done = run(tmp_path, script)
    assert "error: exploding_tensor at TRAIN step 5 of training 2" in done.stderr
    assert "failed" not in done.stderr
    assert steps_of(tmp_path / "run") == [(1, 25), (1, 25), (1, 8), (1, 8), (1, 60)]
    assert 50 in smhook.create_trial(tmp_path / "run").tensor("Sequential_2_0.weight").steps()
    rows = json.loads(run_cli("inspect", "--json", tmp_path / "run").stdout)["trainings"]
    assert [row["differs_in"]["lr"] for row in rows] == [0.05, 0.05, 0.01, 0.02, 0.05]


def test_each_update_with_a_closure_is_one_step(tmp_path):
    script = """
        x = torch.randn(30, 4)
        for make, steps in ((torch.optim.LBFGS, 4), (torch.optim.Adam, 6)):
            optimizer = make((model := net()).parameters(), 0.1)
            def closure():
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(model(x), x[:, :1])).backward()
                return loss
            print([optimizer.step(closure).item() for _ in range(steps)])
    """
    for number, line in enumerate(run(tmp_path, script).stdout.splitlines()):
        trial = smhook.create_trial(tmp_path / "run", training=number)
        assert trial.tensor("loss").series().values.tolist() == json.loads(line)
    assert steps_of(tmp_path / "run") == [(1, 4), (1, 6)]


LIGHTNING = """
    import sys, lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net()

        def training_step(self, x, index):
            is_broken = sys.argv[1] == "broken" and self.global_step == 20
            return nn.functional.mse_loss(self.net(x[:, : 3 if is_broken else 4]), x[:, :1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, max_epochs=3, callbacks=[saving], enable_progress_bar=False
    )
    data = torch.utils.data.DataLoader(torch.randn(15 * 16, 4), batch_size=16)
    trainer.fit(Module(), data, ckpt_path="epoch=0.ckpt" if sys.argv[1] == "resumed" else None)
"""
TRAINER = """
    import sys, transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net()

        def forward(self, x, labels):
            is_broken = sys.argv[1] == "broken" and trainer.state.global_step == 20
            return {"loss": nn.functional.mse_loss(self.net(x[:, : 3 if is_broken else 4]), labels)}

    arguments = transformers.TrainingArguments(
        "saved", max_steps=45, save_steps=15, learning_rate=0.02, use_cpu=True, report_to=[]
    )
    data = [{"x": x, "labels": x[:1]} for x in torch.randn(400, 4)]
    trainer = transformers.Trainer(Model(), arguments, train_dataset=data)
    trainer.train("saved/checkpoint-15" if sys.argv[1] == "resumed" else None)
"""


@pytest.mark.parametrize("script", [LIGHTNING, TRAINER], ids=["Lightning", "Trainer"])
@pytest.mark.long
def test_a_trainers_script_broken_resumed_and_run_afresh_in_one_folder(tmp_path, script):
    broken = run(tmp_path, script, "broken")
    assert "error: job_failed in net.0 at TRAIN step 20\n" in broken.stderr
    assert "in the forward pass, at " in broken.stderr and "is_broken else 4" in broken.stderr
    resumed = run(tmp_path, script, "resumed")
    assert "No warnings, and 1 finding for information (job_failed)" in resumed.stderr
    found = smhook.check(tmp_path / "run").findings
    assert [(each.rule, each.severity) for each in found] == [("job_failed", "info")]
    assert "No findings" in run(tmp_path, script, "mended").stderr
    assert steps_of(tmp_path / "run") == [(2, 45), (1, 45)]
