import keras

import smhook_tf
from smhook_tf.auto import adapter
from tests.helpers import run_cli
from tests.smhook_tf.support import compiled, data, fit, hook_for, read

SCRIPT = """
import keras, numpy as np
model = keras.Sequential([keras.layers.Dense(1, name="fc")], name="net")
model.compile("sgd", "mse")
model.fit(np.float32([[1], [np.nan]]), np.ones((2, 1)), batch_size=1, shuffle=False, verbose=0)
print("trained")
"""


def test_smhook_run_diagnoses_an_unchanged_script(out_dir, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run_cli("run", "--out-dir", out_dir, tmp_path / "train.py")
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    assert "exploding_tensor" in done.stderr
    assert smhook_tf.create_trial(out_dir).tensor("gradient/net/fc/kernel").steps() == [0, 1]


def test_fit_and_what_follows_it_are_recorded_until_undone(out_dir):
    hook, model, method = hook_for(out_dir, "losses"), compiled(), keras.Model.fit
    undo = adapter.auto_attach(lambda hook_class: hook)
    try:
        model.fit(*data(2), 8, 1, 0, None, validation_data=data(1))
        model.evaluate(*data(1), verbose=0, callbacks=keras.callbacks.CallbackList(model=model))
    finally:
        undo()
    fit(model)
    assert keras.Model.fit is method
    trial = read(hook)
    assert [trial.mode(step).name for step in trial.steps()] == ["TRAIN", "TRAIN", "EVAL", "EVAL"]


def test_a_script_with_its_own_hook_is_left_alone(out_dir):
    asked, hook = [], hook_for(out_dir, "losses")
    undo = adapter.auto_attach(asked.append)
    try:
        fit(compiled(), hook, batches=1)
    finally:
        undo()
    assert asked == []
    assert smhook_tf.get_hook() is hook
