import html

import numpy as np
import pytest

import smhook
from smhook.exceptions import TensorUnavailable
from tests.report.runs import HOSTILE, declare, step, train

EVAL = smhook.modes.EVAL


def test_an_evaluation_is_its_mean_at_its_training_step(out_dir):
    with smhook.BaseHook(out_dir, rules=False) as hook:
        entries = declare(hook, [HOSTILE])
        for number in range(6):
            step(hook, np.nan if number == 4 else 6.0 - number, entries)
            for loss in (1.0, 2.0 + number) if number % 3 == 2 else ():
                step(hook, loss, mode=EVAL)
    trial = smhook.create_trial(out_dir)
    for figure in (trial.plot(), trial.tensor("loss").plot()):
        trained, evaluated = figure.data
        assert (trained.name, list(trained.x), trained.y[0]) == ("loss", list(range(6)), 6)
        assert (list(evaluated.x), list(evaluated.y)) == ([2, 5], [2.5, 4])
        assert [shape.x0 for shape in figure.layout.shapes] == [4]
    (norms,) = trial.plot("^gradient/").data
    assert list(norms.y) == [1] * 6 and "<" not in norms.name
    tensor = trial.tensor(HOSTILE)
    assert {x.name: x.y[0] for x in tensor.plot().data} == {
        "max": 4,
        "std": 1,
        "mean": 0.01,
        "min": -4,
    }
    with pytest.raises(ValueError, match="Did you mean 'histogram'"):
        tensor.plot("histograms")
    for absent in (lambda: trial.plot("absent"), lambda: tensor.plot("histogram")):
        with pytest.raises(TensorUnavailable):
            absent()


def test_histograms_and_the_report(out_dir):
    trial = smhook.create_trial(train(out_dir))
    (heat,) = trial.tensor("first").plot("histogram").data
    assert np.sum(heat.z, axis=0) == pytest.approx([1]) and heat.y[0] < -1 < 1 < heat.y[-1]
    report = trial.report(height=500)
    assert "TRAIN steps 0 to 59" in report.html
    assert (
        f'height="500" style="border:0" srcdoc="{html.escape(report.html)}"' in report._repr_html_()
    )
