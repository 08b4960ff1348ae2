"""The callbacks for Lightning and the Hugging Face Trainer, on the real libraries."""

import pickle
from multiprocessing import context

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import smhook
import smhook_torch
from smhook import SaveConfig, modes
from smhook_torch.huggingface import HuggingFaceHook
from smhook_torch.lightning import LightningHook

pytestmark = pytest.mark.filterwarnings("ignore")


def curve(out_dir, mode, name="loss"):
    steps, values = smhook.create_trial(out_dir).tensor(name).series("mean", mode)
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        self.losses = {"train": {}, "eval": []}

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses["train"].setdefault(self.global_step, []).append(loss.item())
        return loss

    def validation_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses["eval"].append(loss.item())
        self.log("val_loss", loss)
        return loss

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def batches(count):
    random = torch.Generator().manual_seed(count)
    x = torch.randn(8 * count, 4, generator=random)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=8)


def fit(folder, callbacks, epochs, ckpt_path=None):
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        callbacks=[*callbacks, saving],
        max_epochs=epochs,
        accumulate_grad_batches=2,
        num_sanity_val_steps=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Classifier()
    trainer.fit(model, batches(6), batches(2), ckpt_path=ckpt_path)
    return trainer, model


def test_lightning_steps_modes_and_values(tmp_path, out_dir):
    trainer, model = fit(tmp_path / "a", [LightningHook(out_dir, strict=True)], epochs=2)
    trained = {step: sum(parts) / 2 for step, parts in model.losses["train"].items()}
    assert curve(out_dir, modes.TRAIN) == pytest.approx(trained)
    assert list(curve(out_dir, modes.EVAL).values()) == pytest.approx(model.losses["eval"])
    assert list(curve(out_dir, modes.EVAL, "scalar/val_loss")) == [0, 2, 4]
    _, plain = fit(tmp_path / "b", [], epochs=2)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))

    trainer.predict(model, batches(3))
    trainer.test(model, batches(1), ckpt_path=tmp_path / "a" / "epoch=0.ckpt", verbose=False)
    trial = smhook.create_trial(out_dir)
    assert trial.steps(modes.PREDICT) == [0, 1, 2]
    assert trial.steps(modes.TRAIN) == trial.steps(modes.EVAL) == list(range(6))
    assert trial.tensor("net.1_output_0").steps(modes.TRAIN) == list(range(6))


@pytest.mark.parametrize("checkpoint_has_the_hook", [True, False])
def test_lightning_resumes_at_the_checkpoints_step(tmp_path, out_dir, checkpoint_has_the_hook):
    fit(tmp_path, [LightningHook(out_dir)] * checkpoint_has_the_hook, epochs=3)
    _, model = fit(tmp_path / "b", [LightningHook(out_dir)], 2, tmp_path / "epoch=0.ckpt")
    assert list(model.losses["train"]) == [3, 4, 5]
    first = 0 if checkpoint_has_the_hook else 3
    assert list(curve(out_dir, modes.TRAIN)) == list(range(first, 6))


def test_the_lightning_hook_pickles_for_spawned_processes(out_dir):
    hook = LightningHook(out_dir, include_collections=["mine"])
    hook.get_collection("mine").include("net")
    hook.add_collection("weights")
    hook.set_mode(modes.GLOBAL)
    copy = pickle.loads(pickle.dumps(hook))
    assert (copy.out_dir, copy.get_collection("mine").include_regex) == (out_dir, ["net"])
    assert (copy.recorder.selection.added, copy.recorder.fixed_mode) == (["weights"], modes.GLOBAL)


def test_the_lightning_hook_pickles_its_url_only_for_a_spawned_process(out_dir, monkeypatch):
    url = "json://127.0.0.1:9/s3cret"
    hook = LightningHook(out_dir, notify=url)
    assert b"s3cret" not in pickle.dumps(hook)
    monkeypatch.setattr(context._tls, "spawning_popen", object(), raising=False)
    assert pickle.loads(pickle.dumps(hook)).recorder.settings.notify == (url,)


def make_trainer(folder, callbacks, steps):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 8))]
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, None, rows, rows[:4], callbacks=callbacks)


def test_trainer_steps_modes_and_values(tmp_path, out_dir):
    trainer = make_trainer(tmp_path / "a", [HuggingFaceHook(out_dir, strict=True)], 6)
    trainer.train()
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    # The Trainer logs a step under the count of updates after it.
    for ours, theirs in (("loss", "loss"), ("gradient_norm", "grad_norm")):
        expected = {entry["step"] - 1: entry[theirs] for entry in logged}
        assert curve(out_dir, modes.TRAIN, ours) == pytest.approx(expected, rel=1e-4)
    evaluated = curve(out_dir, modes.EVAL)
    assert list(evaluated) == [0, 1, 2, 3]
    mean = (evaluated[2] + evaluated[3]) / 2
    assert curve(out_dir, modes.EVAL, "scalar/eval_loss")[3] == pytest.approx(mean)
    plain = make_trainer(tmp_path / "b", [], 6)
    plain.train()
    assert all(map(torch.equal, trainer.model.parameters(), plain.model.parameters()))


@pytest.mark.parametrize("every", [1, 2])
def test_trainer_resumes_at_the_checkpoints_step(tmp_path, out_dir, every):
    def hook():
        config = SaveConfig(save_interval=every)
        return HuggingFaceHook(out_dir, include_collections=["biases"], save_config=config)

    make_trainer(tmp_path, [hook()], 8).train()
    make_trainer(tmp_path, [hook()], 5).train(str(tmp_path / "checkpoint-3"))
    trial = smhook.create_trial(out_dir)
    assert trial.steps(modes.TRAIN) == list(range(5))
    bias = trial.tensor("GPT2LMHeadModel_transformer.ln_f.bias")
    assert bias.steps(modes.TRAIN) == list(range(0, 5, every))
    assert trial.attempts()[-1].first_step == 5  # three of training, and two of evaluation


def test_a_pass_without_gradients_in_a_training_step_is_no_evaluation(
    tmp_path, out_dir, monkeypatch
):
    def after_a_baseline(model, batch, *args, **kwargs):
        with torch.no_grad():
            model(**batch)
        return compute(model, batch, *args, **kwargs)

    trainer = make_trainer(tmp_path, [HuggingFaceHook(out_dir, strict=True)], 3)
    compute = trainer.compute_loss
    monkeypatch.setattr(trainer, "compute_loss", after_a_baseline)
    trainer.train()
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(modes.TRAIN), trial.steps(modes.EVAL)) == ([0, 1, 2], [0, 1])


def test_a_loss_module_that_holds_the_trainers_model(tmp_path, out_dir):
    trainer = make_trainer(tmp_path, [], 3)
    holder = nn.ModuleDict({"model": trainer.model})
    with smhook_torch.Hook(out_dir, strict=True) as hook:
        hook.register_module(holder)
        trainer.train()
    (logged,) = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert list(curve(out_dir, modes.EVAL, "scalar/eval_loss").values()) == [logged]
