import re
from pathlib import Path

from mxnet import autograd, gluon

import smhook
from smhook_mx import Hook
from smhook_mx.auto import adapter
from tests.helpers import run_cli, run_python
from tests.smhook_mx import nets

EXAMPLE = Path(__file__).parents[2] / "examples" / "mxnet_digits.py"
SCRIPT = """
import sys
import mxnet as mx
net = mx.gluon.nn.Dense(2)
net.initialize()
trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
for _ in range(4):
    with mx.autograd.record():
        loss = net(mx.nd.random.normal(shape=(8, 3))) ** 2
    loss.backward()
    trainer.step(8)
print(sys.argv[1:])
"""


def test_every_trained_net_is_found_from_its_first_step(out_dir):
    call = gluon.Block.__call__
    body, head, unused = nets.mlp("body_"), nets.mlp("head_"), nets.mlp("unused_")
    body.hybridize()
    with Hook(out_dir, strict=True) as hook:
        undo = adapter.auto_attach(lambda hook_class: hook)
        unused(nets.batch(0)[0])
        trainers = [nets.sgd(body), nets.sgd(head)]
        for number in range(2):
            x, y = nets.batch(number)
            with autograd.record():
                loss = nets.cross_entropy()(head(body(x)), y)
            loss.backward()
            for trainer in trainers:
                trainer.step(nets.ROWS)
        undo()
    assert gluon.Block.__call__ is call
    trial = smhook.create_trial(out_dir)
    assert {info.model for info in trial.infos("weight")} == {"body", "head"}
    for name in ("loss", "body_dense0_output_0", "head_dense0_output_0", "head_dense0_weight"):
        assert trial.tensor(name).steps() == [0, 1], name


def test_a_script_with_its_own_hook_is_left_alone():
    undo = adapter.auto_attach(lambda hook_class: None)
    try:
        assert len(nets.train(nets.mlp(), 2)) == 2
    finally:
        undo()


def test_smhook_run(out_dir, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_cli("run", "--out-dir", out_dir, tmp_path / "train.py", "--fast")
    assert (result.returncode, result.stdout) == (0, "['--fast']\n"), result.stderr
    assert smhook.create_trial(out_dir).tensor("gradient/dense0_weight").steps() == [0, 1, 2, 3]


def test_the_example(out_dir):
    result = run_python(EXAMPLE.read_text(), out_dir)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"accuracy: (\S+)", result.stdout)[1]) > 0.9
    assert "net_conv0_relu_output_0" in result.stdout
    assert smhook.check(out_dir).findings == []
