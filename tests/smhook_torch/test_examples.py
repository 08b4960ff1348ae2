import hashlib
import pathlib
import runpy

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import smhook
from tests.helpers import notices
from tests.smhook_torch.helpers import assert_stored, series

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def test_digits(out_dir, capsys):
    example = runpy.run_path(str(EXAMPLES / "pytorch_digits.py"))
    example["train"](out_dir, epochs=2)
    example["show"](out_dir)
    assert "with 0 findings" in capsys.readouterr().out
    trial = smhook.create_trial(out_dir)
    assert series(trial, "scalar/accuracy")[-1] > 0.85
    assert len(series(trial, "loss", smhook.modes.TRAIN)) == 90
    assert len(series(trial, "loss", smhook.modes.EVAL)) == 6


def digest(model):
    return [hashlib.sha1(each.detach().numpy()).digest() for each in model.parameters()]


@pytest.mark.long
def test_distilgpt2_is_recorded_rightly_and_left_unchanged(out_dir):
    example = runpy.run_path(str(EXAMPLES / "pytorch_distilgpt2.py"))
    rows, model = example["load_text"](16), example["load_model"]()
    losses = list(example["fine_tune"](model, rows, 2))
    unhooked = digest(model)

    model, seen = example["load_model"](), []
    watched = model.get_parameter(example["WATCHED"])
    with (
        example["make_hook"](out_dir, interval=1) as hook,
        register_optimizer_step_post_hook(lambda *_: seen.append(watched.grad.clone())),
    ):
        hook.register_module(model)
        list(example["fine_tune"](model, rows, 2))
    assert digest(model) == unhooked
    trial = smhook.create_trial(out_dir)
    assert series(trial, "loss") == losses
    for step, gradient in enumerate(seen):
        assert_stored(trial, f"gradient/GPT2LMHeadModel_{example['WATCHED']}", step, gradient)
    assert trial.with_health().tensor("transformer.h.0.mlp.act_output_0").steps() == [0, 1]
    assert notices(trial) == []
