"""What is recorded of attention, however it is written, and that recording changes nothing."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from smhook_torch.probes import attention
from tests.smhook_torch.diagnosis.trainings import hooked
from tests.smhook_torch.helpers import assert_same_weights
from tests.smhook_torch.transformers import models
from tests.smhook_torch.transformers.models import (
    Attention,
    Mixture,
    Model,
    by_hand,
    fused,
    future,
    logits_of,
    probed,
    short_text,
    train,
)


def wrapped_functions():
    owners = {torch: ("softmax", "topk", "max", "argmax"), F: ("scaled_dot_product_attention",)}
    methods = vars(torch.Tensor).keys() & owners[torch]
    return [vars(x)[name] for x in owners for name in owners[x]], methods, imported


ORIGINALS = wrapped_functions()


def one_step(out_dir, model, *inputs, **options):
    with hooked(out_dir, model):
        output = model(*inputs, **options)
        (output[0] if isinstance(output, tuple) else output).float().sum().backward()
        torch.optim.SGD(model.parameters(), 0.0).step()


def assert_recorded(out_dir, name, logits, rel=1e-4):
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1).nanmean()
    assert probed(out_dir, "attention/logit") == {name: pytest.approx(logits.max().item(), rel)}
    assert probed(out_dir, "attention/entropy") == {name: pytest.approx(entropy.item(), rel)}


class Imported(Attention):
    def __init__(self, width, heads, attend):
        super().__init__(width, heads, lambda *qkv: imported(*qkv, is_causal=True))


def with_mask(mask):
    return lambda *qkv: F.scaled_dot_product_attention(*qkv, attn_mask=mask)


WAYS = {
    "fused": fused,
    "mask": with_mask(~future(8)),
    "bias": with_mask(torch.zeros(8, 8).masked_fill(future(8), -1e9)),
    "scale": lambda q, k, v: F.scaled_dot_product_attention(q, k / 2, v, None, 0, True, scale=1),
    "three axes": lambda *qkv: fused(*(x.flatten(0, 1) for x in qkv)).unflatten(0, (2, 4)),
    "method": by_hand,
    "function": lambda q, k, v: torch.softmax(logits_of(q, k), dim=3) @ v,
    "module": lambda q, k, v: nn.Softmax(-1)(logits_of(q, k)) @ v,
}


@pytest.mark.parametrize("way", [*WAYS, "imported"])
def test_the_largest_logit_and_the_entropy_are_true(out_dir, anywhere, way):
    layer = (Imported if way == "imported" else Attention)(16, 4, WAYS.get(way))
    x = 4 * torch.randn(2, 8, 16)
    one_step(out_dir, nn.Sequential(layer), x)
    assert_recorded(out_dir, "Sequential_0", logits_of(*layer.split(x)[:2]))
    assert wrapped_functions() == ORIGINALS


def test_a_function_that_a_layer_keeps_is_seen(out_dir):
    layer, x = Attention(16, 4, imported), 4 * torch.randn(2, 8, 16)
    one_step(out_dir, layer, x)
    q, k, _ = layer.split(x)
    assert_recorded(out_dir, "Attention", q @ k.mT / 2)
    assert layer.attend is imported


@pytest.mark.parametrize("key_heads", [1, 2])
def test_heads_that_share_their_keys(out_dir, key_heads):
    def grouped(q, k, v):
        k, v = k[:, :key_heads], v[:, :key_heads]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    layer, x = Attention(16, 4, grouped), 4 * torch.randn(2, 8, 16)
    one_step(out_dir, layer, x)
    q, k, _ = layer.split(x)
    shared = k[:, :key_heads].repeat_interleave(4 // key_heads, 1)
    assert_recorded(out_dir, "Attention", logits_of(q, shared))


@pytest.mark.parametrize("shared", [0, 1], ids=["queries", "keys"])
def test_examples_that_share_their_queries_or_keys(out_dir, shared):
    def narrowed(qkv):
        return [x[:1] if at == shared else x for at, x in enumerate(qkv)]

    layer, x = Attention(16, 4, lambda *qkv: fused(*narrowed(qkv))), 4 * torch.randn(2, 8, 16)
    one_step(out_dir, layer, x)
    assert_recorded(out_dir, "Attention", logits_of(*narrowed(layer.split(x))[:2]))


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_over_padded_keys(out_dir, need_weights):
    layer = nn.MultiheadAttention(16, 2, bias=False, batch_first=True)
    x, memory, padding = 3 * torch.randn(2, 4, 16), 3 * torch.randn(2, 11, 16), future(11)[[6, 9]]
    one_step(out_dir, layer, x, memory, memory, padding, need_weights=need_weights)
    pairs = zip((x, memory), layer.in_proj_weight.chunk(3), strict=False)
    q, k = ((given @ weight.T).unflatten(-1, (2, 8)).transpose(1, 2) for given, weight in pairs)
    logits = (q @ k.mT / 8**0.5).masked_fill(padding[:, None, None], -torch.inf)
    assert_recorded(out_dir, "MultiheadAttention", logits)


def test_a_query_with_no_key_is_left_out(out_dir):
    mask = ~future(8) & (torch.arange(8) > 2)
    layer, x = Attention(16, 4, with_mask(mask)), 4 * torch.randn(2, 8, 16)
    one_step(out_dir, layer, x)
    assert_recorded(out_dir, "Attention", logits_of(*layer.split(x)[:2]).where(mask, -torch.inf))


def test_logits_less_their_maximum_still_show_their_size(out_dir):
    def shifted(q, k, v):
        logits = logits_of(q, k)
        return (logits - logits.amax(-1, keepdim=True)).softmax(-1) @ v

    layer, x = Attention(16, 4, shifted), 100 * torch.randn(2, 8, 16)
    one_step(out_dir, layer, x)
    true = logits_of(*layer.split(x)[:2]).max()
    assert true / 50 < probed(out_dir, "attention/logit")["Attention"] < true


def test_logits_beyond_half_precision_are_measured_in_single(out_dir):
    layer, x = Attention(16, 4, fused), 500 * torch.randn(2, 8, 16)
    with torch.autocast("cpu", torch.float16):
        one_step(out_dir, layer, x)
    true = logits_of(*layer.split(x)[:2]).max().item()
    assert probed(out_dir, "attention/logit")["Attention"] == pytest.approx(true, 0.01)
    assert true > 65504


def test_a_long_sequence_is_sampled(out_dir, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_VALUES", 2 * 72 * 4)
    monkeypatch.setattr(attention, "_FEW_VALUES", 1)
    layer, x = Attention(16, 4, fused), 4 * torch.randn(3, 72, 16)
    one_step(out_dir, layer, x)
    assert_recorded(out_dir, "Attention", logits_of(*layer.split(x)[:2])[2, :2, 8::9])


def test_a_softmax_over_classes_is_no_attention(out_dir):
    one_step(out_dir, nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), torch.randn(2, 8, 8, 8))
    assert probed(out_dir, "attention") == {}


def saving_products():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.bmm.default])


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint.checkpoint(super().forward, x, **self.options)


@pytest.mark.parametrize("attend", [fused, by_hand])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": saving_products},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_checkpointed_layers_are_seen_and_train_the_same(out_dir, attend, options):
    trained = []
    for folder in (None, out_dir):
        torch.manual_seed(0)
        trained.append(model := Model(attend, functools.partial(Mixture, count=3), width=16))
        model.blocks = Checkpointed(*model.blocks)
        model.blocks.options = options
        train(folder, model, 2, data=short_text)
    assert_same_weights(*trained)
    assert list(probed(out_dir, "attention/logit")) == ["Model_blocks.0.attention"]
    assert probed(out_dir, "experts/choices") == {"Model_blocks.0.feed": 16}


def test_a_frozen_encoder_keeps_its_fused_path(out_dir, monkeypatch):
    encoder = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().requires_grad_(False)
    calls, original = [], torch._transformer_encoder_layer_fwd
    monkeypatch.setattr(
        torch, original.__name__, lambda *arguments: calls.append(1) or original(*arguments)
    )
    one_step(out_dir, nn.Sequential(encoder, Attention(16, 4, fused)), torch.randn(2, 8, 16))
    assert calls == [1] and list(probed(out_dir, "attention/logit")) == ["Sequential_1"]


def test_a_subclass_still_knows_the_function(out_dir):
    """This one compares by identity, and has no values to fall back on."""
    layer, x = Imported(16, 4, None), torch.randn(2, 8, 16)
    layer.attend = lambda *qkv: imported(*qkv, attn_mask=causal_lower_right(8, 8))
    expected = layer(x)
    with hooked(out_dir, layer):
        assert torch.equal(layer(x), expected)


def test_a_default_device_hides_nothing(out_dir):
    layer, x = Attention(16, 4, by_hand), 4 * torch.randn(2, 8, 16)
    with torch.device("cpu"):
        one_step(out_dir, layer, x)
    assert_recorded(out_dir, "Attention", logits_of(*layer.split(x)[:2]))


def test_nothing_stays_wrapped_after_a_pass_that_raises(out_dir):
    layer = Attention(16, 4, with_mask(future(5)))
    with pytest.raises(RuntimeError, match="size"), hooked(out_dir, layer):
        layer(torch.randn(2, 8, 16))
    assert wrapped_functions() == ORIGINALS


def test_only_a_look_wraps_anything(out_dir):
    is_wrapped = []

    def attend(*qkv):
        is_wrapped.append(wrapped_functions() != ORIGINALS)
        return fused(*qkv)

    train(out_dir, Model(attend, width=8), 14, data=short_text)
    assert is_wrapped == [True] * 10 + [False] * 4


def test_a_model_without_attention_is_soon_left_alone(out_dir):
    is_wrapped, model = [], nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 256))
    model[1].register_forward_hook(lambda *_: is_wrapped.append(wrapped_functions() != ORIGINALS))
    train(out_dir, model, 6, data=short_text)
    assert is_wrapped == [True] * 4 + [False] * 2
    assert {"attention_collapse", "router_collapse"} <= models.skipped(out_dir)


class Reads(TorchDispatchMode):
    """Those of a value on the host, which on an accelerator would wait for it."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.count += not tags.isdisjoint(function.tags)
        return function(*args, **kwargs or {})


def test_measuring_reads_no_value():
    logits, (q, k, v) = attention.Logits(), torch.randn(3, 2, 4, 8, 4)
    with Reads() as reads:
        logits.of_fused("fused", v, q, k, v, ~future(8), is_causal=True)
        logits.of_softmax("by hand", v, q @ k.mT, -1)
        taken = [(layers, rows.shape) for layers, rows in logits.take()]
    assert (reads.count, taken) == (0, [(["fused", "by hand"], (2, 64, 3))])
