"""The live page's server, without a browser."""

import json
import re
import shutil
import socket

import numpy as np
import pytest

import smhook
from smhook.cli import main
from smhook.report.live import app
from smhook.storage import LocalStore, open_store
from tests.report.runs import HOSTILE, commit, declare, falling, step, with_losses, zero_some_bytes


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr("smhook.report.live.served._FRESH_SECS", 0)
    monkeypatch.setattr("smhook.report.live.app._LIST_SECS", 600)


def client_of(root):
    return app.create_app(open_store(root)).test_client()


def rows_of(client):
    rows = client.get("/runs/news").json["texts"]["runs"].split("<tr>")[2:]
    return [" ".join(re.sub(r"<[^>]*>|&emsp;", " ", row).split()) for row in rows]


def link_of(client, name):
    return "/runs/" + re.search(rf'href="(\w+/)">{name}<', client.get("/runs/").text)[1]


class Follower:
    """Asks for news as the page does."""

    def __init__(self, client, link):
        self._client, self._link, self._held = client, link, ""

    def news(self, **query):
        news = self._client.get(
            f"{self._link}news", query_string={"have": self._held, **query}
        ).json
        self._held = ",".join(news["digests"].values())
        return news["texts"] | news["parts"]


def test_the_list_has_each_run_and_training(tmp_path):
    with_losses(tmp_path / "deep/good", falling(4))
    with_losses(tmp_path / "sweep", [2.0, 1.5])
    with_losses(tmp_path / "sweep", [3.0, np.nan, np.nan])
    zero_some_bytes(with_losses(tmp_path / "torn", falling(200)), "steps")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/run.json").write_text("[]")
    good, other, *rest = rows_of(client_of(tmp_path))
    assert good == "deep/good no findings finished 3 0.25"
    assert other.startswith("other It cannot be read")
    assert rest == [
        "sweep 2 trainings",
        "training 0 no findings finished 1 1.5",
        "training 1 exploding_tensor (error) finished 2 3",
        "torn damaged; no findings finished 199 0.005",
    ]


def test_news_is_only_what_changed(out_dir):
    with smhook.BaseHook(out_dir, rules=False) as hook:
        step(hook, 1.0, declare(hook, ["a", "b"]))
        commit(hook)
        client = client_of(out_dir)
        page = Follower(client, client.get("/").location)
        first = page.news(tensor="gradient/a")
        assert list(first["histories"][0][0]["tensors"]) == ["gradient/a"]
        assert "still running" in first["findings"] and "healthy" not in first["findings"]
        step(hook, np.nan)
        commit(hook)
        news = page.news(tensor="gradient/a")
        assert "exploding_tensor" in news["findings"]
        assert "curves" in news and not news.keys() & {"maps", "histories"}
    assert "finished" in page.news()["findings"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_an_unchanged_run_is_not_read_again(out_dir, monkeypatch, has_ended):
    hook = smhook.BaseHook(out_dir, rules=False)
    step(hook, 1.0, declare(hook, ["a"]))
    hook.close() if has_ended else commit(hook)
    client, reads = client_of(out_dir), []
    page = Follower(client, client.get("/").location)
    assert page.news()
    monkeypatch.setattr(LocalStore, "read", lambda *span: reads.append(span))
    assert (page.news(), len(rows_of(client)), reads) == ({}, 1, [])


def test_a_resume_takes_back_the_steps_that_it_repeats(out_dir):
    with smhook.BaseHook(out_dir, rules=False) as hook:
        step(hook, 1.0)
        hook.recorder.finish_step()
        checkpoint = hook.state_dict()
        for loss in (0.9, np.nan):
            step(hook, loss)
    client = client_of(out_dir)
    page = Follower(client, client.get("/").location)
    assert "exploding_tensor" in page.news()["findings"]
    with smhook.BaseHook(out_dir, rules=False) as hook:
        hook.load_state_dict(checkpoint)
        step(hook, 0.5)
        commit(hook)
        news = page.news()
    assert news["curves"][0][0]["steps"] == [0, 1] and "exploding_tensor" not in news["findings"]


def test_it_answers_only_its_own_names_and_only_reads(out_dir):
    client = client_of(with_losses(out_dir, falling(3)))
    link = client.get("/").location
    for path in ("/", "/runs/", "/runs/news", link, f"{link}news", "/plotly.js"):
        assert client.get(path, headers={"Host": "other.example"}).status_code == 400
        assert client.get(path, headers={"Host": "127.0.0.1:7007"}).status_code in (200, 302)
        assert {client.open(path, method=x).status_code for x in ("POST", "PUT", "DELETE")} == {405}
    assert client.get(f"{link}?training=7").status_code == 404


def test_nothing_outside_the_runs_is_served(tmp_path):
    root, outside = tmp_path / "root", with_losses(tmp_path / "outside", [1.0], ["secret"])
    for name in ("own", "swapped"):
        with_losses(root / name, falling(3))
    (root / "linked").symlink_to(outside)
    (root / "hollow").mkdir()
    shutil.copy(outside / "run.json", root / "hollow")
    (root / "hollow/steps").symlink_to(outside / "steps")
    client = client_of(root)
    assert [row.split()[0] for row in rows_of(client)] == ["hollow", "own", "swapped"]
    links = [link_of(client, name) for name in ("hollow", "swapped")]
    shutil.rmtree(root / "swapped")
    (root / "swapped").symlink_to(outside)
    for link in links:
        assert "leads out" in client.get(link).text
    for path in (
        "own/",
        "../outside/",
        "..%2Foutside/",
        "linked/",
        link_of(client, "own")[6:] + "run.json",
    ):
        assert client.get(f"/runs/{path}").status_code == 404


def test_names_stay_text(tmp_path):
    with_losses(tmp_path / "<img src=x>", [1.0, np.nan], [HOSTILE])
    client = client_of(tmp_path)
    link = link_of(client, "&lt;img src=x&gt;")
    texts = json.dumps(client.get(f"{link}news").json["texts"])
    assert "<img" not in client.get("/runs/").text + client.get(link).text + texts


def test_the_command_refuses_a_missing_folder_and_a_taken_port(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for folder, said in [(tmp_path / "typo", "no folder"), (tmp_path, "in use")]:
            with pytest.raises(SystemExit, match="2"):
                main(["serve", str(folder), "--port", port])
            assert said in capsys.readouterr().err
