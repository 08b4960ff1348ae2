"""Real apprise, and servers on loopback."""

import logging
import math
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from apprise.plugins.slack import NotifySlack

import smhook
from smhook.alerts import outbox, service
from smhook.alerts.notifier import Notifier
from smhook.exceptions import ConfigError
from smhook.job import alerting
from smhook.rules.builtin.non_finite import ASK_ANOTHER_RANK
from smhook.rules.finding import Finding
from smhook.values.names import FINDING
from tests.helpers import notices, run_cli
from tests.jobs import finish, run_job, start_job, wait_until

FOUND = Finding("a_rule", "warning", smhook.modes.TRAIN, 1, 1, "worker_0", None, None, "Bad.", "")
HOSTILE = "<!channel> <@U1> @everyone <b>x</b> [a](http://127.0.0.1/a) *b* password=hunter2hunter2"


def train(hook, *losses):
    for loss in losses:
        with hook.step():
            hook.record_loss(loss)


def tell(url, *findings):
    notifier = Notifier([url], "runs/a")
    for finding in findings:
        notifier.tell(finding)
    outbox.wait_for_all()


def stored(out_dir):
    return b"".join(x.read_bytes() for x in Path(out_dir).rglob("*") if x.is_file()).decode(
        "latin1"
    )


def ranks(out_dir, webhook, count):
    """With a URL each, so that they share no thread and no rate limit."""
    hooks = [
        smhook.BaseHook(out_dir, rank=n, world_size=count, notify=f"{webhook.url}/{n}")
        for n in range(count)
    ]
    for hook in hooks:
        train(hook, 1.0)
    return hooks


def test_a_nan_is_told_once_while_the_job_runs(out_dir, webhook):
    with smhook.BaseHook(out_dir, notify=webhook.url) as hook:
        train(hook, 2.0, 1.0, math.nan)
        wait_until(lambda: webhook.posts)
        train(hook, math.nan, math.nan)
    (post,) = webhook.posts
    assert (post["title"], post["type"]) == ("smhook: exploding tensor", "failure")
    assert "at TRAIN step 2" in post["message"] and post["message"].endswith(f"Run: {out_dir}")


def test_a_healthy_run_and_ctrl_c_send_nothing(out_dir, webhook):
    with pytest.raises(KeyboardInterrupt), smhook.BaseHook(out_dir, notify=webhook.url) as hook:
        train(hook, *(1 / n for n in range(1, 60)))
        hook.recorder.store_note(FINDING, **replace(FOUND, severity="info").to_json())
        raise KeyboardInterrupt
    assert webhook.posts == []


def test_the_url_is_in_no_file_log_or_message(out_dir, webhook, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(service, "_PAUSES_SECS", (0, 0))
    caplog.set_level(1)
    caplog.set_level(1, "smhook")
    webhook.refusals.append(500)
    config = tmp_path / "smhook.toml"
    config.write_text(f'notify = "{webhook.url}"')
    with pytest.raises(ValueError), smhook.BaseHook(out_dir, config_file=config) as hook:
        config.write_text(f'notify = "{webhook.url}2"\nsave_interval = 7')
        train(hook, 1.0, 1.0)
        raise ValueError(f"cannot reach {webhook.url}")
    assert "The edit of notify" in notices(smhook.create_trial(out_dir))[0]
    assert "ValueError: cannot reach ***" in webhook.posts[0]["message"]
    everything = [stored(out_dir), caplog.text, webhook.posts, hook.recorder.settings]
    assert webhook.secret not in repr(everything)
    logging.getLogger("urllib3.connectionpool").debug("the script's own request")
    assert "the script's own request" in caplog.text


@pytest.mark.parametrize(
    "notify",
    ["nothing://s3cret", "s3cret", "json://", ["json://127.0.0.1/a", {"s3cret": 1}], True],
)
def test_a_bad_url_is_refused_and_not_shown(out_dir, notify, caplog):
    caplog.set_level(1)
    with pytest.raises(ConfigError, match=r"notify.*slack://A/B/C") as raised:
        smhook.BaseHook(out_dir, notify=notify)
    assert "s3cret" not in f"{raised.value} {raised.value.__context__} {caplog.text}"


def test_a_missing_apprise_names_the_extra(out_dir, webhook, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with smhook.BaseHook(out_dir) as hook:
        train(hook, math.nan)
    with pytest.raises(ConfigError, match=r"\[notify\] extra"):
        smhook.BaseHook(out_dir, notify=webhook.url)


@pytest.mark.parametrize("form", ["{},{}", "{} {}", '["{}", "{}"]'])
def test_a_variable_holds_several_urls(out_dir, monkeypatch, form):
    urls = ("json://127.0.0.1:9/a?:to=b,c", "json://127.0.0.1:9/d")
    monkeypatch.setenv("SMHOOK_NOTIFY", form.format(*urls))
    assert smhook.BaseHook(out_dir).recorder.settings.notify == urls


def test_the_runs_text_stays_text(webhook, monkeypatch):
    monkeypatch.setattr(NotifySlack, "webhook_url", f"http://127.0.0.1:{webhook.server_port}")
    finding = replace(FOUND, rule="<b>@here", layer="\x1b[31m", message=HOSTILE)
    for url in (webhook.url, "slack://T1/B2/C3", f"{webhook.url}?format=html"):
        tell(url, finding)
    plain, slack, html = webhook.posts
    assert plain["title"].split() == ["smhook:", "b", "here"]
    assert "<!channel> <@U1> @everyone <b>x</b>" in plain["message"].replace("\u200b", "")
    for active in ("<!", "<@", "@everyone", "<b>", "](", "\x1b", "hunter2"):
        assert active not in plain["message"] + html["message"]
    assert not slack["mrkdwn"] and "<" not in slack["attachments"][0]["text"]


def test_a_flood_of_warnings_is_cut_off_and_hides_no_error(webhook, monkeypatch):
    warnings = [replace(FOUND, rule=f"rule{n}") for n in range(30)]
    tell(webhook.url, warnings[0], *warnings, replace(FOUND, severity="error"))
    assert webhook.titles == [*(f"rule{n}" for n in range(5)), "a rule"]
    assert ["are not sent" in x["message"] for x in webhook.posts] == [n == 4 for n in range(6)]
    monkeypatch.setattr(service, "WINDOW_SECS", 0)
    tell(webhook.url, warnings[-1])
    assert webhook.titles[-1] == "rule29"


def test_a_silent_server_holds_up_nothing(out_dir, webhook, silent_url, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "_outboxes", [])
    monkeypatch.setattr(outbox, "PATIENCE_SECS", 0.3)
    for _ in range(3):
        with smhook.BaseHook(out_dir, notify=[silent_url, webhook.url]) as hook:
            train(hook, math.nan)
    assert "URL 1 of notify has not taken a message yet" in caplog.text
    assert "did not take" not in caplog.text  # its first request is still open
    wait_until(lambda: len(webhook.posts) == 3)


def test_ranks_that_all_fail_send_one_alert(out_dir, webhook):
    for hook in ranks(out_dir, webhook, 12)[::-1]:
        with pytest.raises(MemoryError), hook:
            raise MemoryError
    assert webhook.titles == ["job failed"]
    assert "on worker_11" in webhook.posts[0]["message"]


def test_ranks_that_cannot_agree_send_a_few(out_dir, webhook):
    hooks = ranks(out_dir, webhook, 12)
    Path(out_dir, "alerts").write_text("in the way")
    for hook in hooks[1:]:
        hook.recorder.store_note(FINDING, **FOUND.to_json())
    outbox.wait_for_all()
    assert webhook.titles == ["a rule"] * 7


def test_each_launch_tells_anew_and_overwrite_clears_its_claims(out_dir, webhook):
    for _ in range(2):
        with smhook.BaseHook(out_dir, rank=0, world_size=2, notify=webhook.url) as hook:
            train(hook, math.nan)
    assert webhook.titles == ["exploding tensor"] * 2
    with smhook.BaseHook(out_dir, overwrite=True) as hook:
        train(hook, 1.0)
    assert list(Path(out_dir, "alerts").glob("*/*")) == []


def test_the_rank_that_made_a_nan_is_the_one_to_tell(out_dir, webhook, monkeypatch):
    monkeypatch.setattr(alerting, "_YIELD_SECS", 0.5)
    chief, other = (x.recorder for x in ranks(out_dir, webhook, 2))
    chief.store_note(FINDING, **replace(FOUND, advice=ASK_ANOTHER_RANK).to_json())
    other.store_note(FINDING, **replace(FOUND, worker="worker_1").to_json())
    outbox.wait_for_all()
    assert ["on worker_1" in post["message"] for post in webhook.posts] == [True]


def test_an_uncaught_error_is_told_before_the_exit(out_dir, webhook):
    run_job(out_dir, status=1, steps=2, end="raise", notify=webhook.url)
    assert webhook.titles == ["job failed"]
    assert "RuntimeError: out of memory" in webhook.posts[0]["message"]


def test_sigterm_is_told(out_dir, webhook):
    job = start_job(out_dir, {"SMHOOK_NOTIFY": webhook.url}, steps=2, end="wait")
    job.stdout.readline()
    job.terminate()
    job.wait()
    finish(job, status=-signal.SIGTERM)
    assert "SIGTERM" in webhook.posts[0]["message"]


def test_check_tells_of_a_killed_job(out_dir, webhook):
    run_job(out_dir, status=-signal.SIGKILL, steps=2, end="SIGKILL")
    result = run_cli("check", "--follow", "--notify", webhook.url, out_dir)
    assert (result.returncode, webhook.titles) == (1, ["job failed"])
    assert "was killed" in webhook.posts[0]["message"]


def test_run_tells_of_a_script_that_fails_before_training(out_dir, webhook, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import os\nraise OSError('no data for ' + os.environ['SMHOOK_NOTIFY'])")
    result = run_cli("run", "--out-dir", out_dir, "--notify", webhook.url, script)
    assert (result.returncode, webhook.titles) == (1, ["job failed"])
    assert "OSError: no data for ***" in webhook.posts[0]["message"]
