"""Spikes under DDP, FSDP2, torch.compile and a trainer. The ranks' scenarios are in ranks.py."""

import pytest
import torch
from torch import nn

import smhook
from smhook_torch import reproduce
from tests.helpers import notices
from tests.smhook_torch.diagnosis.spiking import (
    AT,
    BAD_ROWS,
    ROWS,
    STEPS,
    TOKENS,
    Speller,
    carriers,
    corrupt,
    of_tokens,
    spell,
    text,
    the_spike,
)
from tests.smhook_torch.diagnosis.test_ranks import endings, launch

pytestmark = pytest.mark.long
BAD_INDICES = [AT * ROWS + row for row in BAD_ROWS]
either_way = pytest.mark.parametrize("way", ["", "_sharded"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, scenarios = (
        tmp_path_factory.mktemp("ranks"),
        ("bad_rows", "multiplied_layer", "sound_text"),
    )
    status, errors = launch(folder, *scenarios, *(f"{each}_sharded" for each in scenarios))
    assert status == 0, errors
    return folder


@either_way
def test_bad_rows_on_a_rank_that_is_not_the_chief(runs, way):
    finding, facts = the_spike(runs / f"bad_rows{way}")
    assert (finding.severity, finding.step, finding.worker) == ("warning", AT, "worker_1")
    assert (carriers(facts), carriers(facts, "index")) == (list(BAD_ROWS), BAD_INDICES)
    assert "the same weights gave the chief its usual loss" in finding.message
    assert endings(runs, f"bad_rows{way}") == [[], [AT]]


def test_only_a_model_that_one_rank_can_run_is_kept(runs):
    assert reproduce(runs / "bad_rows", Speller()).origin == "spike"
    said = notices(smhook.create_trial(runs / "bad_rows_sharded"))
    assert any("A spike is stored without" in each and "FSDP" in each for each in said)


@either_way
def test_a_multiplied_layer(runs, way):
    finding, _ = the_spike(runs / f"multiplied_layer{way}")
    assert (finding.step, finding.layer, finding.worker) == (AT, "mix", "worker_0")


@either_way
def test_sound_ranks_note_nothing(runs, way):
    trial = smhook.create_trial(runs / f"sound_text{way}")
    assert trial.notes("spike") == [] and "loss_spike" in smhook.check(trial).passed


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.speller = Speller()

    def forward(self, ids):
        return of_tokens(self.speller(ids[:, :-1]), ids[:, 1:])


@pytest.mark.parametrize("has_loss", [False, True])
def test_a_compiled_model_shows_its_rows_if_the_loss_is_outside(out_dir, has_loss):
    model = torch.compile(WithLoss() if has_loss else Speller(), backend="aot_eager")
    spell(out_dir, corrupt(), model, **{"loss_of": lambda loss, _: loss} if has_loss else {})
    finding, facts = the_spike(out_dir)
    assert (finding.step, facts["position"]) == (AT, AT) and "points to the data" in finding.message
    assert "rows" not in facts if has_loss else carriers(facts, "index") == BAD_INDICES


def test_a_compiled_models_multiplied_layer(out_dir):
    model = Speller()
    compiled = torch.compile(model, backend="aot_eager")
    spell(out_dir, text(), compiled, tamper=lambda at, *_: at == AT and model.mix.weight.mul_(300))
    assert the_spike(out_dir)[0].layer == "mix"


def test_hugging_faces_trainer_with_accumulation(out_dir, tmp_path):
    import transformers

    from smhook_torch.huggingface import HuggingFaceHook

    sizes = {"n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=TOKENS, bos_token_id=0, eos_token_id=0, **sizes)
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer",
        per_device_train_batch_size=ROWS // 2,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        learning_rate=0.01,
        train_sampling_strategy="sequential",
        report_to=[],
        save_strategy="no",
        use_cpu=True,
    )
    examples = [{"input_ids": each, "labels": each} for each in corrupt()]
    model, callback = (
        transformers.GPT2LMHeadModel(config),
        HuggingFaceHook(out_dir, incidents="full"),
    )
    transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[callback]).train()
    finding, facts = the_spike(out_dir)
    assert (finding.step, carriers(facts, "index")) == (AT, BAD_INDICES)
    assert len(reproduce(out_dir, transformers.GPT2LMHeadModel(config)).row_losses) == ROWS // 2
