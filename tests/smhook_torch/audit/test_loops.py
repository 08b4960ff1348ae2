"""The audit in every kind of loop, which it must leave as it was."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import smhook
from tests.smhook_torch.audit.models import (
    ROWS,
    WIDTH,
    Net,
    audit,
    block,
    classes,
    text,
    verdicts,
)
from tests.smhook_torch.diagnosis.test_replay_leaves_no_trace import Stateful

LEAKS = ["passed", "warning in a.self_attn"]


def leaky(around=lambda layer, x: layer(x)):
    return Net(lambda m, x: m.head(around(m.a, m.embed(x))), a=block())


def test_training_is_the_same_bit_for_bit(out_dir):
    def outcome(out_dir):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        shared, calls = nn.Parameter(torch.ones(WIDTH)), []
        parts = nn.Sequential(Stateful(shared), nn.BatchNorm1d(WIDTH), nn.Dropout())
        model = Net(lambda m, x: m.head(checkpoint(m.a, m.b(x), use_reentrant=True)), b=parts)
        model.a = nn.Linear(WIDTH, WIDTH)
        model.a.weight.register_hook(calls.append)
        verdict = audit(out_dir, model, classes(ROWS, WIDTH), loads=True, steps=6)
        tensors = [*model.state_dict().values(), shared.grad, model.a.weight.grad]
        rest = len(calls), random.random(), np.random.rand(), [x.training for x in model.modules()]
        return verdict, [*tensors, torch.get_rng_state()], rest

    (_, plain, plain_rest), (verdict, audited, rest) = outcome(None), outcome(out_dir)
    assert verdict[0] == "warning in b.0.lstm"
    torch.testing.assert_close(audited, plain, rtol=0, atol=0)
    assert rest == plain_rest


@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_checkpoint(out_dir, reentrant):
    model = leaky(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant))
    assert audit(out_dir, model, text()) == LEAKS


def test_under_autocast_with_frozen_embeddings(out_dir):
    model = leaky()
    model.embed.requires_grad_(False)
    assert audit(out_dir, model, text(), call=torch.autocast("cpu")(model)) == LEAKS


def test_parts_that_the_loop_joins_itself_do_not_pass(out_dir):
    model = leaky()
    assert "parts" in audit(out_dir, model, text(), call=model.forward)[0]


def test_a_model_that_cannot_run_twice_is_skipped_and_trains_on(out_dir):
    factors = [1.0]
    model = leaky(lambda layer, x: layer(x) * factors.pop())
    assert all("it raised IndexError" in each for each in audit(out_dir, model, text()))
    assert model.training and not model.a._forward_hooks


def test_an_object_that_a_second_pass_could_change_is_left_alone(out_dir):
    class Cache:
        uses = 0

    def run(m, x, cache):
        cache.uses += 1
        return m.head(m.embed(x))

    (x, y), cache = text(), Cache()
    assert "is given a Cache" in audit(out_dir, Net(run), (x, cache, y))[0]
    assert cache.uses == 1


def test_without_it_the_model_runs_once_and_the_rules_are_skipped(out_dir):
    runs = []
    model = leaky(lambda layer, x: runs.append(1) or layer(x))
    assert all("--audit" in each for each in audit(out_dir, model, text(), audit=False))
    assert len(runs) == 1


def test_a_resumed_job_is_audited_at_once(out_dir):
    model = leaky()
    audit(out_dir, model, text(), steps=12, audit=False)
    audit(out_dir, model, text(), resume=True)
    assert [x.step for x in smhook.check(out_dir, ["future_leak"]).findings] == [12]


@pytest.mark.long
def test_a_compiled_model(out_dir):
    model = torch.compile(leaky(), backend="eager", fullgraph=True)
    assert audit(out_dir, model, text()) == LEAKS


@pytest.mark.long
@pytest.mark.parametrize("is_decoder", [True, False])
def test_hugging_faces_model_that_shifts_its_own_labels(out_dir, is_decoder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=20, num_hidden_layers=2, is_decoder=is_decoder, **sizes
    )
    model = transformers.BertLMHeadModel(config)
    model.gradient_checkpointing_enable()
    verdict = audit(
        *(out_dir, model, text(), lambda output, _: output.loss),
        call=lambda x: model(input_ids=x, labels=x),
    )
    leak = "warning in bert.encoder.layer.0.attention.self"
    assert verdict == ["passed", "passed" if is_decoder else leak]


@pytest.mark.long
def test_lightning(out_dir):
    import lightning

    from smhook_torch.lightning import LightningHook

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]).mT, batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, hook = Module(), LightningHook(out_dir, audit=True, strict=True)
    module.net = leaky()
    trainer = lightning.Trainer(
        max_steps=2, callbacks=[hook], logger=False, enable_checkpointing=False, accelerator="cpu"
    )
    trainer.fit(module, torch.utils.data.DataLoader(list(zip(*text(24), strict=True)), ROWS))
    hook.close()
    assert verdicts(out_dir) == ["passed", "warning in net.a.self_attn"]


RANKS = """
import sys, torch
from tests.smhook_torch.audit.test_loops import audit, leaky, text

def with_a_collective(layer, x):
    torch.distributed.all_reduce(total := torch.ones(()))
    return layer(x) * total

torch.distributed.init_process_group("gloo")
model = leaky(with_a_collective) if sys.argv[1] == "talks" else leaky()
audit(None, model, text(), steps=100, call=torch.nn.parallel.DistributedDataParallel(model))
sys.exit("It was not ended.")
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "status", "said"),
    [("plain", 1, "future_leak in a.self_attn"), ("talks", 0, "communicates with other ranks")],
)
def test_a_check_before_a_launch_on_two_ranks(tmp_path, monkeypatch, request, kind, status, said):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    (tmp_path / "train.py").write_text(RANKS)
    command = [sys.executable, "-m", "smhook", "run", "--audit", "--steps=6", "--out-dir=run"]
    command += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "train.py", kind]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, said in result.stderr) == (status, True), result.stderr
    trial = smhook.create_trial(tmp_path / "run")
    assert (trial.status, trial.steps()) == ("stopped", list(range(6)))
