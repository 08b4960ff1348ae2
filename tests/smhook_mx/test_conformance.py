from types import SimpleNamespace

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.ndarray import NDArray

import smhook_mx
from smhook.testing import Conformance, Driver
from smhook_mx import auto, backend
from tests.smhook_mx import nets

IMAGE = (1, 4, 4)


class GluonDriver(Driver):
    hook_class, adapter = smhook_mx.Hook, auto.adapter
    tolerance = 1e-6

    def __init__(self):
        self.net, self.loss = nets.conv_net(), nets.cross_entropy()
        self.net(nets.batch(0, IMAGE)[0])  # or initialisation and dropout would draw by turns
        self.trainer = gluon.Trainer(self.net.collect_params(), "adam", {"learning_rate": 0.01})

    def train(self, steps, hook=None):
        if hook is not None:
            hook.register_block(self.net)
            hook.register_block(self.loss)
        nets.train(self.net, steps, self.trainer, IMAGE, self.loss)

    def reference(self, steps):
        values = []
        self.net.hybridize(False)
        for number in range(steps):
            x, y = nets.batch(number, IMAGE)
            step = {}
            with autograd.record():
                for layer in self.net:
                    x = layer(x)
                    step[f"{layer.name}_output_0"] = x.asnumpy()
                loss = self.loss(x, y)
            loss.backward()
            step |= {k: x for k, x in nets.weights(self.net).items() if "running" not in k}
            step |= {"net_output_0": x.asnumpy(), "ce_output_0": loss.asnumpy()}
            values.append(step | nets.gradients(self.net) | {"loss": loss.asnumpy().sum()})
            self.trainer.step(nets.ROWS)
        return values

    def poison(self):
        layer = self.net[-1]
        layer.weight.set_data(layer.weight.data() * float("nan"))
        return str(len(self.net) - 1)

    def state(self):
        return list(nets.weights(self.net).values())

    def attachments(self):
        owners = (gluon.Block, gluon.Trainer, NDArray, autograd, gluon.data.DataLoader)
        blocks = [self.net, self.loss, *self.net]
        hooks = [(dict(x._forward_hooks), dict(x._forward_pre_hooks), x._callback) for x in blocks]
        return [dict(vars(owner)) for owner in owners], hooks

    def reading_functions(self):
        return [(NDArray, name) for name in ("asnumpy", "copy", "copyto", "wait_to_read")]

    def patched_functions(self):
        return [(gluon.Block, "__call__"), (gluon.Trainer, "step"), (NDArray, "backward")]

    def add_optimizer(self):
        last = self.net[-1].collect_params()
        rest = [x for name, x in self.net.collect_params().items() if name not in set(last)]
        trainers = gluon.Trainer(rest, "adam"), gluon.Trainer(last, "sgd", {"learning_rate": 0.25})
        self.trainer = SimpleNamespace(step=lambda rows: [each.step(rows) for each in trainers])
        return True

    def to_tensor(self, array):
        return mx.nd.array(array, dtype=array.dtype)


class HybridizedDriver(GluonDriver):
    def __init__(self):
        super().__init__()
        self.net.hybridize(static_alloc=True, static_shape=True)
        self.loss.hybridize()


class TestGluon(Conformance):
    driver = GluonDriver


class TestHybridized(Conformance):
    driver = HybridizedDriver


class TestOnTheCodeForGpus(Conformance):
    """The copies and reductions that a GPU's arrays get, run here on the CPU's."""

    driver = HybridizedDriver

    @pytest.fixture(autouse=True)
    def as_if_on_a_gpu(self, monkeypatch):
        monkeypatch.setattr(backend, "is_on_host", lambda array: False)
        monkeypatch.setattr(mx, "cpu_pinned", mx.cpu)
