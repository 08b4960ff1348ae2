import json
import math

from tests.helpers import run_cli
from tests.rules.helpers import Run, falling


def test_a_healthy_run(out_dir):
    Run(out_dir).losses(falling(60)).hook.close()
    done = run_cli("check", out_dir)
    assert done.returncode == 0
    assert "No findings; 5 rules passed" in done.stdout


def test_a_finding_as_text_and_as_json(out_dir):
    Run(out_dir).losses([1, math.nan]).hook.close()
    text, data = run_cli("check", out_dir), run_cli("check", "--follow", "--json", out_dir)
    assert (text.returncode, data.returncode) == (1, 1)
    assert "error: exploding_tensor at TRAIN step 1" in text.stdout
    result = json.loads(data.stdout)
    assert list(result) == ["findings", "passed", "skipped"]
    assert list(result["skipped"][0]) == ["rule", "reason"]
    (finding,) = result["findings"]
    assert finding.pop("message") and finding.pop("advice")
    assert finding == {
        "rule": "exploding_tensor",
        "severity": "error",
        "mode": "TRAIN",
        "step": 1,
        "global_step": 1,
        "worker": "worker_0",
        "layer": None,
        "tensor": "loss",
        "consequences": [],
    }


def test_rules_and_parameters(out_dir):
    Run(out_dir).losses([1, 3]).hook.close()
    options = ("--rules", "tests.rules.test_engine:HighLoss", "--set", "high_loss.limit=2")
    done = run_cli("check", out_dir, "--json", *options)
    assert [finding["rule"] for finding in json.loads(done.stdout)["findings"]] == ["high_loss"]


def test_bad_usage_is_one_line(out_dir):
    for arguments, message in (([], "no run"), (["--rules", "overfitt"], "'overfit'")):
        done = run_cli("check", out_dir, *arguments)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert message in done.stderr
