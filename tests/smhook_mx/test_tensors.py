import copy
import pickle
import warnings

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import smhook
import smhook_mx
from smhook.adapter import reductions
from smhook.exceptions import ConfigError
from smhook.values import statistics
from smhook_mx import backend
from tests.helpers import notices, run_python
from tests.smhook_mx import nets
from tests.smhook_mx.nets import ROWS, assert_stored, batch, watching, watching_all

IMAGE = (1, 4, 4)


class ThreeWeights(nn.HybridBlock):
    def __init__(self, **options):
        super().__init__(**options)
        self.scale, self.shift, self.gate = (
            self.params.get(name, shape=(1, 3), init=mx.init.Normal(1))
            for name in ("scale", "shift", "gate")
        )

    def hybrid_forward(self, F, x, scale, shift, gate):
        return F.broadcast_mul(F.broadcast_add(F.broadcast_mul(x, scale), shift), gate)


class Twice(nn.HybridBlock):
    """It calls one child twice, and another with its inputs in the reverse of their making."""

    class Subtract(nn.HybridBlock):
        def hybrid_forward(self, F, left, right):
            return left - right

    def __init__(self, **options):
        super().__init__(**options)
        with self.name_scope():
            self.shared, self.subtract = nn.Dense(4, activation="tanh"), self.Subtract()

    def hybrid_forward(self, F, x):
        once = self.shared(x)
        return self.subtract(self.shared(once), once)


def nested():
    def inner():
        block = nn.HybridSequential()
        with block.name_scope():
            block.add(nn.Dense(4), nn.Dense(3))
        return block

    return nets.sequence(lambda: nn.Dense(4), inner, ThreeWeights)


def everything_at(out_dir, step):
    trial = smhook.create_trial(out_dir)
    names = trial.tensor_names(step=step, collection="all")
    return {name: trial.tensor(name).value(step) for name in names}


def test_each_variable_of_a_nested_model_has_its_own_name_and_values(out_dir):
    net = nested()
    with watching_all(out_dir, net):
        trainer = nets.sgd(net)
        nets.backward(net, *batch(0))
        before, gradients = nets.weights(net), nets.gradients(net)
        trainer.step(ROWS)
    updates = {f"update/{name}": x - before[name] for name, x in nets.weights(net).items()}
    trial = smhook.create_trial(out_dir)
    assert len(before) == 9
    assert_stored(trial, 0, before | gradients | updates)
    info = trial.tensor("gradient/net_hybridsequential0_dense1_bias").info
    assert (info.layer, info.layer_type, info.model) == ("1.1", "Dense", "net")
    assert info.source == "net_hybridsequential0_dense1_bias"


def test_kinds_and_execution_order(out_dir):
    class Backwards(nn.Block):
        def __init__(self):
            super().__init__(prefix="b_")
            self.last, self.norm = nn.Dense(3, prefix="last_"), nn.BatchNorm(prefix="norm_")
            self.first = nn.Dense(4, activation="relu", prefix="first_")

        def forward(self, x):
            return self.last(self.norm(self.first(x)))

    net, loss = Backwards(), nets.cross_entropy()
    net.initialize()
    with watching_all(out_dir, net, loss):
        nets.train(net, 1, loss_block=loss)
    trial = smhook.create_trial(out_dir)
    assert [(x.layer, x.layer_type) for x in trial.infos("output")] == [
        *(("first.act", "ReLU"), ("first", "Dense"), ("norm", "BatchNorm"), ("last", "Dense"))
    ]
    assert [x.name for x in trial.infos("weight")] == ["first_weight", "norm_gamma", "last_weight"]
    assert trial.tensor_names(collection="buffers") == ["norm_running_mean", "norm_running_var"]
    assert trial.tensor_names(collection="losses") == ["ce_output_0", "loss"]
    x, y = batch(0)
    np.testing.assert_array_equal(trial.inputs(0), [x.asnumpy()])
    np.testing.assert_array_equal(trial.labels(0), [y.asnumpy()])
    assert trial.predictions(0)[0].shape == (ROWS, 3)


def test_models_with_the_same_names_are_told_apart(out_dir):
    one, other, named = nets.mlp(), nets.mlp(), nets.mlp()
    with watching_all(out_dir, one, other, one) as hook:
        hook.register_block(named, name="critic")
        x = batch(0)[0]
        outputs = [one(x), other(x + 1), named(x + 2)]
    names = ("net_output_0", "net_2_output_0", "critic_output_0")
    expected = {name: x.asnumpy() for name, x in zip(names, outputs, strict=True)}
    expected["net_dense0_weight_2"] = other[0].weight.data().asnumpy()
    assert_stored(smhook.create_trial(out_dir), 0, expected, nets.EVAL)


@pytest.mark.parametrize("make", [nested, lambda: nets.sequence(Twice, lambda: nn.Dense(3))])
@pytest.mark.parametrize("when", ["before", "after", "already run", "mid-run", "children only"])
def test_a_hybridized_net_stores_what_the_plain_one_does(tmp_path, make, when):
    plain = make()
    with watching_all(tmp_path / "plain", plain):
        nets.train(plain, 3)
    net = make()
    if when in ("before", "already run"):
        net.hybridize(static_alloc=True, static_shape=True)
    if when == "already run":
        net(batch(0)[0])
    with watching_all(tmp_path / "hybrid", net, every=2), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trainer = nets.sgd(net)
        for number in range(3):
            if (when, number) in (("after", 0), ("mid-run", 1)):
                net.hybridize()
            if (when, number) == ("children only", 0):
                net[0].hybridize(), net[1].hybridize()
            nets.backward(net, *batch(number))
            trainer.step(ROWS)
    trial = smhook.create_trial(tmp_path / "hybrid")
    for step in (0, 2):
        assert_stored(trial, step, everything_at(tmp_path / "plain", step), atol=1e-5)
    assert notices(trial) == []


@pytest.mark.parametrize("flags", [None, {}, {"static_alloc": True, "static_shape": True}])
def test_training_with_deferred_initialisation_and_dropout_is_unchanged(out_dir, flags):
    def run(is_hooked):
        net = nets.conv_net()
        if flags is not None:
            net.hybridize(**flags)
        if is_hooked:
            watching_all(out_dir, net, every=3)
        nets.train(net, 14, shape=IMAGE)
        return {name: x.tobytes() for name, x in nets.weights(net).items()}

    assert run(is_hooked=False) == run(is_hooked=True)


class Unused(nn.HybridBlock):
    def __init__(self, **options):
        super().__init__(**options)
        with self.name_scope():
            self.ignored = nn.Activation("relu")

    def hybrid_forward(self, F, x):
        self.ignored(x)
        return x + 1


class Counting(nn.HybridBlock):
    traces = 0

    def hybrid_forward(self, F, x):
        self.traces += 1
        return x * self.traces


@pytest.mark.parametrize(
    ("child", "has_op_hook", "why"),
    [
        (Unused, False, "net_unused0_relu0 are not stored"),
        (Counting, False, "another graph"),
        (nn.Flatten, True, "op hook of its own"),
    ],
)
def test_outputs_lost_to_hybridizing_are_reported_once(out_dir, child, has_op_hook, why):
    net, seen = nets.sequence(lambda: nn.Dense(3), child), []
    net.hybridize()
    if has_op_hook:
        net.register_op_hook(lambda name, *_: seen.append(name))
    with watching_all(out_dir, net):
        nets.train(net, 3)
    trial = smhook.create_trial(out_dir)
    (message,) = notices(trial)
    assert why in message
    assert bool(seen) == has_op_hook
    for name in ("net_dense0_weight", "gradient/net_dense0_weight", "net_output_0"):
        assert trial.tensor(name).steps() == [0, 1, 2]


def test_a_hooked_model_copies_saves_and_exports_and_the_copy_is_not_recorded(out_dir, tmp_path):
    net = nets.mlp()
    with watching_all(out_dir, net):
        nets.train(net, 1)
        for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
            assert twin(batch(0)[0]).shape == (ROWS, 3)
        net.hybridize()
        nets.train(net, 1)
        net.save_parameters(str(tmp_path / "net.params"))
        net.export(str(tmp_path / "net"))
    assert smhook.create_trial(out_dir).steps() == [0, 1]
    assert "smhook" not in (tmp_path / "net-symbol.json").read_text()


def test_an_imported_model_is_recorded(out_dir, tmp_path):
    net = nets.mlp()
    net.hybridize()
    net(batch(0)[0])
    net.export(str(tmp_path / "net"))
    files = str(tmp_path / "net-symbol.json"), ["data"], str(tmp_path / "net-0000.params")
    imported = gluon.SymbolBlock.imports(*files)
    with watching_all(out_dir, imported):
        nets.train(imported, 1)
    assert_stored(smhook.create_trial(out_dir), 0, nets.weights(net) | nets.gradients(imported))


def test_a_block_can_be_chosen_by_itself(out_dir):
    net = nets.mlp()
    with watching(out_dir, net, include_collections=["mine"]) as hook:
        hook.get_collection("mine").add_block_tensors(net[1], inputs=True)
        nets.train(net, 1)
    names = smhook.create_trial(out_dir).tensor_names(collection="mine")
    assert names == ["net_dense1_input_0", "net_dense1_output_0"]


def test_a_frozen_layer_has_a_weight_and_no_gradient(out_dir):
    net = nets.mlp()
    net[0].collect_params().setattr("grad_req", "null")
    with watching_all(out_dir, net):
        nets.train(net, 2)
    names = smhook.create_trial(out_dir).tensor_names(regex="dense._weight")
    assert names == [
        *("gradient/net_dense1_weight", "net_dense0_weight"),
        *("net_dense1_weight", "update/net_dense1_weight"),
    ]


def test_a_sparse_gradient_reads_back_dense(out_dir):
    net = nets.sequence(lambda: nn.Embedding(9, 2, sparse_grad=True), lambda: nn.Dense(3))
    with watching_all(out_dir, net):
        trainer = nets.sgd(net)
        nets.backward(net, mx.nd.array([[1, 4]] * ROWS), batch(0)[1])
        gradients = nets.gradients(net)
        trainer.step(ROWS)
    expected = gradients | {"gradient_norm": nets.norm(gradients)}
    assert_stored(smhook.create_trial(out_dir), 0, expected, rtol=1e-6)


def test_a_recurrent_net_with_nested_states(out_dir):
    net = gluon.rnn.LSTM(3, prefix="lstm_")
    net.initialize()
    with watching_all(out_dir, net):
        trainer = nets.sgd(net)
        with autograd.record():
            output, states = net(mx.nd.ones((2, 4, 5)), net.begin_state(4))
        output.backward()
        trainer.step(4)
    expected = {f"lstm_output_{i}": x.asnumpy() for i, x in enumerate([output, *states])}
    assert_stored(smhook.create_trial(out_dir), 0, expected | nets.gradients(net))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_precisions(out_dir, dtype):
    net = nets.sequence(lambda: nn.Embedding(4, 3))
    net.cast(dtype)
    with watching_all(out_dir, net):
        trainer = nets.sgd(net, rate=1e-4)
        with autograd.record():
            output = net(mx.nd.array([1, 2])) * 1000  # its square overflows in float16
        output.backward()
        trainer.step(1)
    trial, gradients = smhook.create_trial(out_dir), nets.gradients(net)
    assert trial.tensor("net_embedding0_weight").dtype(0) == dtype
    assert_stored(trial, 0, gradients | {"gradient_norm": nets.norm(gradients)}, rtol=1e-6)


def test_bfloat16_reads_back_exactly(out_dir):
    values = mx.nd.amp_cast(mx.nd.array([2.0**100, -1.5]), np.dtype([("bfloat16", np.uint16)]))
    with watching(out_dir) as hook, hook.step():
        hook.save_tensor("x", values)
    found = smhook.create_trial(out_dir).tensor("x").value(0)
    assert (found.dtype.name, found.astype(float).tolist()) == ("bfloat16", [2.0**100, -1.5])


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_the_numpy_interface(out_dir, is_hybridized):
    mx.npx.set_np()
    try:
        net = nets.mlp()
        net.hybridize(is_hybridized)
        x, y = (each.as_np_ndarray() for each in batch(0))
        with watching_all(out_dir, net):
            trainer = nets.sgd(net)
            with autograd.record():
                loss = nets.cross_entropy()(net(x), y).mean()
            loss.backward()
            expected = nets.weights(net) | nets.gradients(net) | {"loss": loss.item()}
            trainer.step(1)
    finally:
        mx.npx.reset_np()
    trial = smhook.create_trial(out_dir)
    assert_stored(trial, 0, expected, rtol=1e-6)
    assert trial.tensor("net_dense0_relu_output_0").shape(0) == (ROWS, 5)


def test_statistics_on_the_device_merge_pieces(monkeypatch):
    monkeypatch.setattr(reductions, "PIECE", 7)
    monkeypatch.setattr(backend, "is_on_host", lambda array: False)
    values = np.random.RandomState(0).normal(size=(5, 6)).astype(np.float32).clip(-1, 0)
    arrays = [values, values[0] - 1, np.append(values, np.float32("nan"))]
    tensors = [mx.nd.array(arrays[0]).tostype("row_sparse"), *map(mx.nd.array, arrays[1:])]
    mxnets = backend.MXNetBackend()
    (found,) = mxnets.fetch([mxnets.reduce(tensors, statistics.MEASURED)])
    expected = [statistics.measure(x, statistics.MEASURED) for x in arrays]
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_the_norm_of_a_large_gradient_is_accurate(out_dir):
    net = nets.sequence(lambda: nn.Dense(1500), lambda: nn.Dense(3))
    with watching(out_dir, net):
        nets.train(net, 1, shape=(1000,))
    expected = {"gradient_norm": nets.norm(nets.gradients(net))}
    assert_stored(smhook.create_trial(out_dir), 0, expected, rtol=2e-5)


def test_wrong_arguments_are_named(out_dir):
    hook = smhook_mx.Hook(out_dir)
    with pytest.raises(ConfigError, match=r"gluon\.Block, not str"):
        hook.register_block("net")
    with pytest.raises(ConfigError, match="name must be"):
        hook.register_block(nets.mlp(), name=3)


def test_importing_without_mxnet_names_the_extra():
    result = run_python("import sys; sys.modules['mxnet'] = None; import smhook_mx")
    assert "[mxnet] extra" in result.stderr
