import json

import numpy as np
import pytest

import smhook
from smhook.exceptions import TensorUnavailable
from smhook.report.tree import tree_of
from tests.helpers import call_cli
from tests.report.runs import HOSTILE, blocks, declare, falling, step, with_losses

#: By layer: a weight's value, its gradient's and its update's, at a share of the training.
COURSES = {
    "body.steady": lambda at: (1 + at, 0.5, 0.001 * (1 + at)),
    "body.frozen": lambda at: (2, None, None),
    "body.slowing": lambda at: (1 + at, 0.25, 0.01 * 1000**-at),
    "broken": lambda at: (1 + at, np.nan if at == 1 else 1, 0.001),
    "zero": lambda at: (at, 1, 0.1 * at * 1000**at),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("layers")
    with smhook.BaseHook(out_dir, rules=False) as hook:
        entries = declare(hook, COURSES)
        for number in range(101):
            opened = step(hook, 1.0)
            for first, course in zip(range(0, len(entries), 4), COURSES.values(), strict=True):
                values = [x if x is None else np.full(4, float(x)) for x in course(number / 100)]
                opened.capture(entries[first : first + 3], values)
            opened.probe("probe/dead/relu", number / 400, layer="body.relu", order=1)
    return out_dir


def test_each_layers_numbers_and_trend(run):
    layers = smhook.create_trial(run).layers()
    steady, frozen, body = layers["body.steady"], layers["body.frozen"], layers["body"]
    assert (steady.gradient, steady.update_ratio, steady.growth) == pytest.approx((1, 0.001, 1))
    assert (frozen.gradient, frozen.update_ratio, frozen.growth) == (None, None, 0)
    assert (layers["body.relu"].dead, body.dead, layers["zero"].growth) == (0.25, 0.25, None)
    assert (body.layers, body.gradient) == (4, pytest.approx(np.hypot(1, 0.5)))
    assert {x.name: x.trend for x in layers} == {
        "body": "steady, 1 still",
        "body.steady": "steady",
        "body.frozen": "still",
        "body.relu": None,
        "body.slowing": "falling",
        "broken": "not finite",
        "zero": "rising",
    }
    assert layers["body.slowing"].update_ratio == pytest.approx(0.01 * 1000**-0.5 / 1.5)  # midway
    assert layers.step == 100 and "+100.00%" in repr(layers)


def test_the_command(run, capsys, tmp_path):
    text = call_cli(capsys, "layers", run, "--depth", 1).stdout
    assert [line.split()[0] for line in text.splitlines()] == [
        "layer",
        "body",
        "broken",
        "zero",
        "Up",
    ]
    data = json.loads(call_cli(capsys, "layers", run, "--regex", "bro", "--json").stdout)
    assert [(x["name"], x["gradient"]) for x in data["rows"]] == [("broken", "nan")]
    for arguments in (
        [run, "--regex", "absent"],
        [run, "--depth", 0],
        [with_losses(tmp_path, [1])],
    ):
        result = call_cli(capsys, "layers", *arguments)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_a_large_model_is_folded_and_names_stay_text(out_dir):
    trial = smhook.create_trial(with_losses(out_dir, falling(2), [*blocks(24), HOSTILE]))
    rows = trial.layers().rows
    assert [(x.name, x.depth, x.layers) for x in rows[:3]] == [
        ("embed", 0, 1),
        ("blocks", 0, 120),
        ("blocks.0", 1, 5),
    ]
    assert len(rows) == 28 and "<img" not in trial.layers()._repr_html_()
    assert trial.layers(depth=9)["blocks.3.mlp.1"].update_ratio == pytest.approx(0.001)
    with pytest.raises(TensorUnavailable, match="matches 'absent'"):
        trial.layers(regex="absent")


def test_a_flat_model_is_folded_by_neighbours():
    nodes = tree_of([(f"fc{n}", f"w{n}") for n in range(97)])
    assert (nodes[0].path, nodes[-1].path) == ("fc0 … fc7", "fc96")
    assert [row for node in nodes for row in node.rows] == list(range(97))


def test_the_frame_names_the_training_the_layer_and_the_kind(out_dir):
    for _ in range(2):
        with_losses(out_dir, falling(2), ["fc"])
    frame = smhook.create_trial(out_dir).to_pandas()
    gradients = frame.query("layer == 'fc' and kind == 'gradient' and statistic == 'l2'")
    assert gradients.value.tolist() == [1, 1] and set(frame.training) == {1}
    assert frame.query("tensor == 'loss'").layer.isna().all()
