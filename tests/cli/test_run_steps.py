"""`smhook run --steps`, and how findings are printed, on a script that needs no framework."""

import textwrap

import pytest

import smhook
from smhook.cli.verdict import _needs_longer
from tests.helpers import run_cli

LOOP = """
import logging, multiprocessing, sys, smhook
from smhook.launch.attach import attach

attach("nothing")  # as the import of a framework does

def train(bad=None):
    with smhook.BaseHook("run") as hook:
        for step in range(100):
            try:
                with hook.step():
                    hook.record_loss(float("nan") if step == bad else 1 / (1 + step))
            except Exception:
                pass
    print("saved the model")
"""


def run(tmp_path, ending, *options):
    (tmp_path / "train.py").write_text(LOOP + textwrap.dedent(ending))
    return run_cli("run", *options, "train.py", cwd=tmp_path)


def test_it_ends_the_script_and_says_what_could_not_be_judged(tmp_path):
    result = run(tmp_path, "train(bad=5)", "--audit", "--steps", "5")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    trial = smhook.create_trial(tmp_path / "run")
    assert (trial.status, trial.steps()) == ("stopped", list(range(5)))
    (later,) = (x for x in result.stderr.splitlines() if "need a longer run" in x)
    assert "loss_not_decreasing" in later and "tree_depth" not in later
    assert "sample_mixing was skipped" in result.stderr
    assert "the audit could judge nothing" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("train(bad=4)", 1), ("raise KeyError", 1), ("pass", 2)]
)
def test_the_status_is_the_verdicts(tmp_path, ending, status):
    assert run(tmp_path, ending, "--steps", "5").returncode == status


@pytest.mark.long
def test_a_script_that_waits_for_the_process_that_trained_is_ended_too(tmp_path):
    result = run(tmp_path, "multiprocessing.Pool(1).apply(train)", "--steps", "5")
    assert result.returncode == 0, result.stderr
    assert smhook.create_trial(tmp_path / "run").status == "stopped"


@pytest.mark.parametrize("first", ["", "logging.basicConfig(filename='log')"])
def test_a_finding_is_printed_once(tmp_path, first):
    result = run(tmp_path, f"{first}\ntrain(bad=50)")
    (finding,) = smhook.check(tmp_path / "run").findings
    assert (result.returncode, result.stderr.count("\n".join(finding.lines))) == (0, 1)
    assert result.stderr.count(finding.message) == 1


def test_more_steps_help_only_a_rule_that_lacked_them():
    experts = "no data: it needs `health` on three training steps of a mixture of experts"
    assert _needs_longer(experts, 2) and not _needs_longer(experts, 3)
    assert _needs_longer("the learning rate is still warming up", 100)
    assert not _needs_longer("no data: it needs 10 steps, from profile=True", 2)
