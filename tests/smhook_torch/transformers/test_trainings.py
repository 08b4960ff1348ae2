"""Whole trainings with default settings: alone, on two ranks, compiled, and pretrained."""

import pytest
import torch
from torch import nn

import smhook
from tests.smhook_torch.diagnosis.test_ranks import launch
from tests.smhook_torch.diagnosis.trainings import alarms
from tests.smhook_torch.helpers import assert_same_weights
from tests.smhook_torch.transformers import models
from tests.smhook_torch.transformers.models import CASES, Model, probed, skipped, train

RULES = {"attention_collapse", "activation_growth", "router_collapse"}
long = pytest.mark.long


def test_the_warning_comes_early_in_the_climb_of_the_loss(out_dir):
    losses = train(out_dir, Model(), 280, models.runaway)
    assert alarms(out_dir) == [("attention_collapse", "blocks.0.attention")]
    said_at = smhook.create_trial(out_dir).notes("finding")[0].global_step
    level = losses.unfold(0, 25, 1).mean(1)
    best = level.min()
    assert level[said_at - 24] < (best + level[-1]) / 2 and level[-1] > 1.2 * best
    (finding,) = smhook.check(out_dir).findings
    assert {"activation_growth", "loss_spike"} <= {each.rule for each in finding.consequences}


@long
@pytest.mark.parametrize("name", CASES)
def test_alone(out_dir, name):
    make, settings, expected = CASES[name]
    train(out_dir, make(), **settings)
    assert alarms(out_dir) == expected


@long
def test_under_ddp_and_fsdp(tmp_path):
    status, errors = launch(tmp_path, module="tests.smhook_torch.transformers.ranks")
    assert status == 0, errors
    runs = {
        f"{wrap} {name}": CASES[name][2] for wrap in ("replicated", "sharded") for name in CASES
    }
    assert {name: alarms(tmp_path / name) for name in runs} == runs
    assert set(smhook.check(tmp_path / "sharded balanced").passed) >= RULES


def drawn():
    return torch.randint(16, (32, 8))


def reversing():
    return (ids := drawn()), ids.flip(1)


def sorting():
    return (ids := drawn()), ids.sort().values


def copying():
    ids = drawn().repeat(1, 2)
    return ids[:, :-1], ids[:, 1:]


def inducing():
    """Each row repeats after a length of its own."""
    ids = torch.rand(32, 16).argsort().gather(1, torch.arange(17) % torch.randint(4, 9, (32, 1)))
    return ids[:, :-1], ids[:, 1:]


@long
@pytest.mark.parametrize("task", [reversing, sorting, copying, inducing])
def test_attention_that_rightly_becomes_sharp(out_dir, task):
    is_causal = task in (copying, inducing)
    attend = models.fused if is_causal else nn.functional.scaled_dot_product_attention
    # At the full rate throughout, a solved task has a true spike on some processors.
    model = Model(attend, heads=1, depth=2, symbols=16)
    train(out_dir, model, 1001, lambda step: 0.01 * min(1, (1001 - step) / 500), task)
    first, last = (min(probed(out_dir, "attention/entropy", x).values()) for x in (0, 1000))
    assert last < (0.1 if task in (reversing, copying) else first) and alarms(out_dir) == []
    assert "attention_collapse" in smhook.check(out_dir).passed


@long
@pytest.mark.parametrize("part", ["model", "block"])
def test_a_compiled_model_is_skipped(out_dir, part):
    model = models.mixing()
    if part == "block":
        model.blocks[0].compile(backend="eager")
    train(out_dir, torch.compile(model, backend="eager") if part == "model" else model, 12)
    assert skipped(out_dir) >= RULES and alarms(out_dir) == []


@long
@pytest.mark.parametrize("attend", [models.fused, models.by_hand])
def test_a_compiled_function_in_an_eager_model_trains_the_same(out_dir, attend):
    trained = []
    for folder in (out_dir, None):
        torch.compiler.reset()
        torch.manual_seed(0)
        trained.append(Model(torch.compile(attend, backend="aot_eager", fullgraph=True)))
        train(folder, trained[-1], 12)
    assert_same_weights(*trained)
    assert "attention_collapse" in skipped(out_dir)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        more = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=ids, **more).logits


@long
@pytest.mark.parametrize("way", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe", "DeepseekV3", "GptOss"])
def test_hugging_faces_mixtures(out_dir, family, way):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 8, "num_experts": 8, "n_routed_experts": 8, "n_group": 2}
    sizes |= {"num_experts_per_tok": 2, "topk_group": 1, "first_k_dense_replace": 0}
    config = getattr(transformers, f"{family}Config")(vocab_size=256, **sizes)
    way = "eager" if family == "GptOss" else way  # its sinks need that
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=way)
    chosen, mixture = [], model.model.layers[0].mlp
    mixture.experts.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1]))
    train(out_dir, Logits(model), 1)
    true = chosen[0].flatten().bincount(minlength=8) / chosen[0].numel()
    name = "Logits_model.model.layers.0"
    expected = {f"{name}.mlp/{at}": share for at, share in enumerate(true.tolist())}
    assert probed(out_dir, "experts/share") == pytest.approx(expected)
    assert list(probed(out_dir, "attention/logit")) == [f"{name}.self_attn"]


@long
def test_a_pretrained_models_sinks_and_outliers_raise_no_alarm(out_dir):
    import transformers

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    model.get_input_embeddings().requires_grad_(False)
    words = bytes(models.TEXT[:4000].tolist()).decode(errors="ignore")
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(words).input_ids)
    rows = iter(ids.unfold(0, 13, 6)[:, None])
    train(out_dir, Logits(model), 102, 5e-5, lambda: ((row := next(rows))[:, :-1], row[:, 1:]))
    output = smhook.create_trial(out_dir).tensor("model.transformer.h.3_output_0")
    assert output.reduction_value(0, "max") > 500 and alarms(out_dir) == []
    assert {"attention_collapse", "activation_growth"} <= set(smhook.check(out_dir).passed)
