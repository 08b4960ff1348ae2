"""names.txt lists what the manual of release da073f1 shows: a module or class, then its names."""

import functools
import importlib
import importlib.util
import inspect
from pathlib import Path

import pytest

import smhook
import smhook.adapter
from smhook.probes import Probes

LINES = Path(__file__).with_name("names.txt").read_text().splitlines()
NAMES = {owner: names.split() for owner, names in (line.split(": ") for line in LINES)}
NEEDS = {
    "smhook_torch": "torch",
    "smhook_tf": "keras",
    "smhook_xgb": "xgboost",
    "smhook_mx": "mxnet",
}
SMDEBUGS = (
    "out_dir export_tensorboard tensorboard_dir dry_run reduction_config save_config "
    "include_regex include_collections save_all include_workers"
)
OWN = (
    "save_all_workers chief_worker rank world_size strict overwrite flush_secs queue_bytes "
    "spool_dir max_bytes max_overhead rules on_finding incidents profile config_file"
)
PROBES = (
    "activation batch classes due importance layer_modes logits non_finite parameters replicas "
    "rivals stale_gradients trees"
)


def find(path):
    parent, _, name = path.rpartition(".")
    if name[0].isupper() or name == "modes":
        return getattr(importlib.import_module(parent), name)
    return importlib.import_module(path)


@pytest.mark.parametrize("owner", NAMES)
def test_every_name_is_still_there(owner):
    needed = NEEDS.get(owner.partition(".")[0])
    if needed and not importlib.util.find_spec(needed):
        pytest.skip(f"{needed} is in another environment")
    assert [name for name in NAMES[owner] if not hasattr(find(owner), name)] == []


def test_the_hook_takes_the_same_arguments():
    parameters = inspect.signature(smhook.BaseHook).parameters
    positional = [name for name, x in parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert positional == SMDEBUGS.split()
    assert set(OWN.split()) <= set(parameters)


def test_what_an_adapter_reaches_through_its_recorder(out_dir):
    with smhook.BaseHook(out_dir) as hook:
        recorder, probes = hook.recorder, Probes(hook.recorder)
        assert (recorder.active, recorder.manual, recorder.stop_reason) == (True, False, None)
        assert all(map(callable, map(functools.partial(getattr, probes), PROBES.split())))
        step = recorder.begin_step(smhook.modes.TRAIN)
        assert smhook.adapter.Kind.WEIGHT in step.plan.kinds
        probes.trees(step, depth=3, depth_limit=6, leaves=8, rows=100)
        step.scalar(recorder.declare("loss", smhook.adapter.Kind.LOSS), 1.0)
    assert smhook.create_trial(out_dir).tensor("probe/trees/depth").value(0) == 3
