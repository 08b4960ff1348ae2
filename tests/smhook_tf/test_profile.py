import time

import keras
import numpy as np
import tensorflow as tf

from smhook_tf import KerasHook
from tests.smhook_tf.support import compiled, dataset, fit, read, sequential, values
from tests.smhook_tf.test_loops import STYLES


def test_the_wait_on_tf_data_is_measured(out_dir):
    slept = []

    def sleep():
        began = time.perf_counter()
        time.sleep(0.1)
        slept.append(time.perf_counter() - began)
        return True

    def delayed(x, y):
        with tf.control_dependencies([tf.numpy_function(sleep, [], tf.bool)]):
            return tf.identity(x), y

    options = tf.data.Options()
    options.autotune.enabled = False  # or it would fetch ahead
    hook = KerasHook(out_dir, profile=True, strict=True)
    batches = dataset(4).map(delayed).with_options(options)
    compiled().fit(batches, shuffle=False, verbose=0, callbacks=[hook])
    trial = read(hook)
    waits, steps = (values(trial, f"profile/{name}") for name in ("data_wait", "step"))
    assert np.all((slept[-3:] <= waits[1:]) & (waits[1:] < steps[1:]))
    untold = trial.notes("profile_process")[-1].data["not_measured"]
    assert sorted(untold) == ["backward", "forward", "optimizer"]


def test_an_eager_loop_has_the_phases_of_its_computation(out_dir):
    hook = KerasHook(out_dir, profile=True, strict=True)
    step = STYLES["tape and optimizer"](hook, sequential(), keras.optimizers.SGD())
    for x, y in dataset(3):
        step(x, y)
    trial = read(hook)
    for phase in ("forward", "backward", "optimizer"):
        assert (values(trial, f"profile/{phase}") > 0).all()


def test_a_window_holds_the_tensorflow_profilers_trace(out_dir, tmp_path):
    window = {"detailed": {"start_step": 1, "num_steps": 2}}
    hook = KerasHook(out_dir, profile=window, strict=True)
    fit(compiled(), hook)
    hook.close()
    (trace,) = tmp_path.rglob("*xplane.pb*")
    assert b"MatMul" in trace.read_bytes()
