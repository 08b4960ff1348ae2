"""A hybridized conv net on 8x8 handwritten digits, and what the run says about it.

python examples/mxnet_digits.py [OUT_DIR]
"""

import sys

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import smhook
import smhook_mx

out_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/mxnet"
mx.random.seed(0)
np.random.seed(0)
digits = load_digits()
images = (digits.images[:, None] - digits.images.mean()) / digits.images.std()
x_train, x_test, y_train, y_test = map(
    mx.nd.array, train_test_split(images, digits.target, random_state=0)
)

net = gluon.nn.HybridSequential(prefix="net_")
with net.name_scope():
    net.add(
        gluon.nn.Conv2D(8, 3, activation="relu"),
        gluon.nn.Dense(32, activation="relu"),
        gluon.nn.Dense(10),
    )
net.initialize(mx.init.Xavier())
net.hybridize()
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.003})
batches = gluon.data.DataLoader(gluon.data.ArrayDataset(x_train, y_train), 64, shuffle=True)

with smhook_mx.Hook(out_dir) as hook:
    hook.register_block(net)
    for _ in range(4):
        for x, y in batches:
            with autograd.record():
                loss = cross_entropy(net(x), y)
            loss.backward()
            trainer.step(len(x))
        scores = net(x_test)
        print(f"test loss: {cross_entropy(scores, y_test).mean().asscalar():.3f}")
print(f"accuracy: {(scores.argmax(axis=1) == y_test).mean().asscalar():.3f}")

trial = smhook.create_trial(out_dir)
for output in trial.infos("output"):
    spread = trial.tensor(output.name).reduction_value(50, "std", smhook.modes.TRAIN)
    print(f"{output.name}: std {spread:.2f} at step 50")
print(smhook.check(trial))
