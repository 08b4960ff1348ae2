"""What `smhook run` promises of any script. Each framework's folder tests its attaching."""

import json
import os
import signal

import pytest

from tests.helpers import run_cli

ECHO = """
import json, sys
print(json.dumps([__name__, sys.argv[1:], sys.stdin.read(), "smhook" in sys.modules]))
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["echo.py"], ["-m", "echo"]])
def test_arguments_input_output_and_status_are_the_scripts(tmp_path, target):
    (tmp_path / "echo.py").write_text(ECHO)
    own = ["--out-dir", "x", "--help", "-m", "a b", "--", "--profile"]
    result = run_cli("run", *target, *own, cwd=tmp_path, input="typed")
    assert (result.returncode, json.loads(result.stdout)) == (7, ["__main__", own, "typed", False])
    assert "found nothing to attach to" in result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_signal_is_the_scripts_fate(tmp_path):
    (tmp_path / "die.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    assert run_cli("run", "die.py", cwd=tmp_path).returncode == -signal.SIGTERM


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    (tmp_path / "show.py").write_text("import sitecustomize; print(sitecustomize.MARK)")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert run_cli("run", "show.py", cwd=tmp_path, env=environment).stdout == "mine\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.py"], "absent.py"),
        (["--config", "absent.toml", "echo.py"], "absent.toml"),
        (["--out-dir", "echo.py/run", "echo.py"], "not a folder"),
    ],
)
def test_bad_usage_is_refused_before_the_script_starts(tmp_path, arguments, said):
    (tmp_path / "echo.py").write_text(ECHO)
    result = run_cli("run", *arguments, cwd=tmp_path, input="")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert said in result.stderr


def test_every_command_has_an_example_in_its_help():
    from typer.testing import CliRunner

    from smhook.cli import COMMANDS, build_app

    for name in COMMANDS:
        text = " ".join(CliRunner().invoke(build_app(), [name, "--help"]).output.split())
        assert f"Example: smhook {name} " in text
