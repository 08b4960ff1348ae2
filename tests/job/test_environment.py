import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import smhook
from smhook.job import environment
from smhook.job.command import stored_command
from smhook.report.page import render
from tests.helpers import call_cli
from tests.report.runs import HOSTILE, falling, with_losses

SECRET = "hunter2"
KEY = "0123abcd" * 5


@pytest.fixture
def known_key(tmp_path, monkeypatch):
    """Or a mark might hold the digits of a secret by chance."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "smhook").mkdir()
    (tmp_path / "smhook/key").write_bytes(bytes(32))


@pytest.mark.parametrize(
    "words",
    [
        ["--password", SECRET],
        ["--db-pass", f"-{SECRET}"],
        [f"--hf_token={SECRET}"],
        [f"--password=two words {SECRET}"],
        ["--apiKey", SECRET],
        ["--auth", "me", SECRET],
        ["-p", SECRET],
        [f"-p{SECRET}"],
        [f"wandb.key={SECRET}"],
        ["WANDB.KEY", SECRET],
        [f"--env=DB_PASSWORD={SECRET}"],
        ["--options", f'{{"key": "{SECRET}"}}'],
        ["--extra", f"--lr 1 --token {SECRET}"],
        ["--data", f"https://me:{SECRET}@127.0.0.1/data"],
        ["--data", f"s3://bucket/data?signature={SECRET}"],
        ["--alerts", f"slack://{SECRET}/channel"],
        ["--login", KEY],
        ["--db", SECRET],
        ["--db", f"{SECRET}=x"],
        ["--db", f"-{SECRET}"],
        [f"--db={SECRET}"],
        [f"db.login={SECRET}"],
        [SECRET],
        [f"{SECRET}=="],
        ["--db", "98765432"],
        ["--password", "9876"],
        ["--password=9876"],
        ["-password", "9876"],
        ["--set", "db.password=9876"],
        ["-p", "9876"],
        ["--id", "aB3dE/gH1jK+mN0pQrS/tUvWxYz12/AbCdEfGh9i"],
    ],
)
@pytest.mark.usefixtures("known_key")
def test_a_secret_on_the_command_line_is_hidden(words):
    kept = " ".join(stored_command(["train.py", *words, "--lr", "0.1"]))
    assert not any(x in kept for x in (SECRET, KEY[:8], "aB3dE", "Gh9i", "9876")), kept
    assert kept.startswith("train.py ") and kept.endswith(" --lr 0.1")


def test_ordinary_arguments_are_kept(tmp_path):
    command = (
        f"train.py {tmp_path} -p 10 --max-tokens 512 --steps=1000000 --gpus 0,1 --amp True -lr -.5 "
        "--out s3://bucket/runs/a optim.lr=3e-4 --set depth=3 --use-auth-token --passes 3"
    )
    assert stored_command(command.split()) == command.split()


def test_hidden_words_are_compared_only_under_one_key(tmp_path, monkeypatch, capsys):
    def run(name, state, optimizer):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / state))
        monkeypatch.setattr(sys, "argv", ["train.py", "--db", SECRET, "--optimizer", optimizer])
        return smhook.create_trial(with_losses(tmp_path / name, falling(2))).setup()["command"]

    def changed(name):
        result = call_cli(capsys, "diff", tmp_path / "a", tmp_path / name, "--json")
        return [x["name"] for x in json.loads(result.stdout)["changes"]]

    (tmp_path / "no folder").touch()
    a, b = run("a", "mine", "adam"), run("b", "mine", "sgd")
    c, d = run("c", "other", "adam"), run("d", "no folder", "adam")
    assert a["--db"] == b["--db"] != c["--db"] != d["--db"] == "***"
    assert [changed(name) for name in "bcd"] == [["--optimizer"], [], []]
    key = tmp_path / "mine/smhook/key"
    assert key.stat().st_mode & 0o777 == 0o600
    stored = b"".join(x.read_bytes() for x in (tmp_path / "a").rglob("*") if x.is_file())
    assert SECRET.encode() not in stored and key.read_bytes() not in stored


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    clean = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.check_output(command, cwd=folder, env=clean, text=True).strip()


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "model.py").write_text("WIDTH = 1\n")
    (folder / "train.py").write_text(
        "import sys, model, smhook\n"
        "with smhook.BaseHook(sys.argv[1]) as hook, hook.step():\n"
        "    hook.record_loss(model.WIDTH)\n"
    )
    git(folder, "init", "-q", "-b", "trunk")
    git(folder, "remote", "add", "origin", f"https://me:{SECRET}@127.0.0.1/project.git")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "First")
    return folder


def test_a_script_records_its_set_up_and_diff_shows_what_changed(project, tmp_path, capsys):
    for name, width in (("a", 1), ("b", 22)):
        (project / "model.py").write_text(f"WIDTH = {width}\n")
        options = ["--width", str(width), "--depth=3", "--token", SECRET]
        subprocess.run(
            [sys.executable, project / "train.py", name, *options], cwd=tmp_path, check=True
        )
    setup = smhook.create_trial(tmp_path / "a").setup()
    assert setup["git"] == {"commit": git(project, "rev-parse", "HEAD"), "branch": "trunk"}
    assert (setup["versions"]["numpy"], setup["runtime"]["cores"]) == (
        np.__version__,
        os.cpu_count(),
    )
    assert (set(setup["files"]), setup["command"]["--token"]) == ({"train.py", "model.py"}, "***")
    files = [x for x in pathlib.Path(tmp_path, "a").rglob("*") if x.is_file()]
    assert not any(SECRET.encode() in each.read_bytes() for each in files)
    changes = json.loads(call_cli(capsys, "diff", tmp_path / "a", tmp_path / "b", "--json").stdout)
    assert [x["name"] for x in changes["changes"]] == ["program", "--width", "model.py"]
    lines = call_cli(capsys, "diff", tmp_path / "a", tmp_path / "b").stdout.splitlines()
    assert ["command", "--width", "1", "22"] in map(str.split, lines)


def test_the_commit_however_git_keeps_it(project, tmp_path):
    commit = git(project, "rev-parse", "HEAD")
    git(project, "worktree", "add", "-q", "-b", "side", str(tmp_path / "side"))
    git(project, "pack-refs", "--all")
    git(project, "checkout", "-q", "--detach")
    assert environment._git(tmp_path / "side") == {"commit": commit, "branch": "side"}
    assert (environment._git(project), environment._git(tmp_path)) == ({"commit": commit}, {})


def test_the_page_shows_what_differs_as_text(tmp_path, monkeypatch):
    trials = []
    monkeypatch.chdir(tmp_path)
    os.makedirs(HOSTILE)  # only a path is stored as it is
    for name, value in (("a", "plain"), ("b", HOSTILE)):
        monkeypatch.setattr(sys, "argv", ["train.py", "--name", value, "--depth", "3"])
        trials.append(smhook.create_trial(with_losses(tmp_path / name, falling(2))))
    table = render(trials).partition('id="changes"')[2].partition("</table>")[0]
    assert "--name" in table and "&lt;img" in table and "--depth" not in table
    assert 'id="changes"' not in render(trials[:1])
