"""A job that did not end well is a finding. Each job here is a real process."""

import json
import os
import signal
import textwrap
from pathlib import Path

import pytest

import smhook
from smhook._redaction import redacted
from tests.helpers import run_cli, run_python
from tests.jobs import ROOT, finish, run_job, start_job

SCRIPT = """
import contextlib, os, signal, sys
import smhook

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
hook = smhook.BaseHook(sys.argv[1], resume=len(sys.argv) > 2 or None)

def train(steps=30, fail_at=None):
    for step in range(steps):
        with hook.step():
            hook.record_loss(1 / (step + 1))
            if step == fail_at:
                raise RuntimeError("bad batch")
"""


def ending_of(tmp_path, ending, *arguments):
    """The job's status, and its `job_failed` findings."""
    script, run = tmp_path / "train.py", tmp_path / "run"
    script.write_text(SCRIPT + textwrap.dedent(ending))
    start = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    run_python(start, script, run, *arguments)
    findings = [x for x in smhook.check(run).findings if x.rule == "job_failed"]
    return smhook.create_trial(run).status, findings


def test_an_exception_is_an_error_with_its_step_and_the_users_line(tmp_path):
    status, (finding,) = ending_of(tmp_path, "train(fail_at=12)")
    assert (status, finding.severity, finding.step) == ("exception", "error", 12)
    assert 'train.py:13 in train: raise RuntimeError("bad batch")' in finding.message
    assert "RuntimeError: bad batch" in finding.message
    done = run_cli("check", tmp_path / "run")
    assert (done.returncode, done.stdout.split(" at ")[0]) == (1, "error: job_failed")
    assert not smhook.check(tmp_path / "run")


HANDLED = "try: train(fail_at=29)\nexcept RuntimeError: "


@pytest.mark.parametrize(
    ("ending", "status", "severity"),
    [
        ("train(); sys.exit(1)", "exception", "error"),
        ("train(); raise SystemExit(3)", "exception", "error"),
        ("train(); exit('no data')", "exception", "error"),
        (HANDLED + "sys.exit(1)", "exception", "error"),
        (HANDLED + "hook.close(); raise", "exception", "error"),
        (HANDLED + "hook.close(); sys.exit(1)", "exception", "error"),
        ("try: train(fail_at=29)\nfinally: hook.close()", "exception", "error"),
        ("with contextlib.closing(hook): train(fail_at=29)", "exception", "error"),
        ("train(); hook.flush(); os.kill(os.getpid(), signal.SIGKILL)", "unknown", "error"),
        ("train(); hook.flush(); os._exit(1)", "unknown", "error"),
        ("train(); signal.raise_signal(signal.SIGINT)", "signal", "info"),
        ("train(); signal.raise_signal(signal.SIGTERM)", "signal", "info"),
        ("try: train(); raise KeyboardInterrupt\nexcept BaseException: exit(1)", "signal", "info"),
        (
            "signal.signal(signal.SIGTERM, lambda *_: None)\n"
            "train(); signal.raise_signal(signal.SIGTERM); hook.close()",
            "signal",
            "info",
        ),
        ("train(); sys.exit(0)", "finished", None),
        ("train()\ntry: sys.exit(1)\nexcept SystemExit as x: assert x.code == 1", "finished", None),
        (HANDLED + "pass", "finished", None),
        (HANDLED + "hook.close()", "finished", None),
    ],
)
def test_each_way_to_end(tmp_path, ending, status, severity):
    found, findings = ending_of(tmp_path, ending)
    assert found == status
    assert [(x.severity, x.step) for x in findings] == [(severity, 29)] * bool(severity)
    assert ("job_failed" in smhook.check(tmp_path / "run").passed) == (severity is None)


def test_a_failure_before_the_first_step_is_not_given_the_last_runs_verdict(tmp_path):
    assert ending_of(tmp_path, "train()") == ("finished", [])
    status, (finding,) = ending_of(tmp_path, "open('absent.csv')")
    assert (status, finding.severity, finding.training) == ("exception", "error", 1)


def test_a_failure_that_a_later_attempt_recovered_from_is_information(tmp_path):
    ending_of(tmp_path, "train(fail_at=12)")
    status, (finding,) = ending_of(tmp_path, "train()", "resume")
    assert (status, finding.severity, finding.step) == ("finished", "info", 12)


def test_a_trial_that_a_sweep_gave_up_on_is_information(out_dir):
    for trial in range(2):
        with pytest.raises(MemoryError) if trial == 0 else open(os.devnull):  # noqa: SIM117
            with smhook.BaseHook(out_dir) as hook, hook.step():
                hook.record_loss(1.0)
                if trial == 0:
                    raise MemoryError
    (finding,) = smhook.check(out_dir).findings
    assert (finding.rule, finding.severity, finding.training) == ("job_failed", "info", 0)


def test_a_running_job_is_not_said_to_have_ended_well(out_dir):
    hook = smhook.BaseHook(out_dir)
    with hook.step():
        hook.record_loss(1.0)
    hook.flush()
    result = smhook.check(out_dir)
    assert "job_failed" not in result.passed
    assert "still running" in str(result)


def ranks(out_dir, *ends):
    """Ranks that store nothing but the chief's steps, and then end in these ways."""
    jobs = []
    for rank, end in enumerate(ends):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(len(ends))}
        jobs.append(start_job(out_dir, variables, steps=3, end="raise" if end == 1 else "wait"))
    for job in jobs:
        job.stdout.readline()
    for job, end in zip(jobs, ends, strict=True):
        if end != 1:
            job.send_signal(-end)
            job.wait()
        finish(job, status=end)
    (finding,) = smhook.check(out_dir).findings
    return finding


def test_the_rank_that_raised_is_named_with_the_fate_of_the_others(out_dir):
    finding = ranks(out_dir, -signal.SIGTERM, -signal.SIGTERM, 1)
    assert (finding.severity, finding.worker) == ("error", "worker_2")
    assert "worker_2 raised RuntimeError: out of memory" in finding.message
    assert "worker_0, worker_1 got SIGTERM" in finding.message


def test_a_killed_rank_is_not_taken_for_a_preemption(out_dir):
    finding = ranks(out_dir, -signal.SIGTERM, -signal.SIGKILL, -signal.SIGTERM)
    assert (finding.severity, finding.worker) == ("error", "worker_1")


def test_a_preemption_of_all_ranks_is_information(out_dir):
    assert ranks(out_dir, -signal.SIGTERM, -signal.SIGTERM).severity == "info"


def test_a_script_that_dies_before_it_trains_under_smhook_run(tmp_path):
    run_job(str(tmp_path / "run"), steps=30)
    (tmp_path / "train.py").write_text("import absent_package")
    done = run_cli("run", "--out-dir", "run", "train.py", cwd=tmp_path)
    assert (done.returncode, "error: job_failed" in done.stderr) == (1, True)
    (finding,) = json.loads(run_cli("check", "--json", tmp_path / "run").stdout)["findings"]
    assert "train.py:1" in finding["message"]


def test_ctrl_c_inside_close_loses_nothing(out_dir):
    script = """
        import signal, sys, time
        from smhook.writer.segments import SegmentWriter
        from tests.helpers import saving_all
        from tests.jobs import train

        write = SegmentWriter.write
        SegmentWriter.write = lambda *arguments: (time.sleep(0.05), write(*arguments))[1]
        hook = saving_all(sys.argv[1])
        train(hook, 40)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            hook.close()
        except KeyboardInterrupt:
            print(hook.flush(0.01), hook.flush())
    """
    assert run_python(script, out_dir, cwd=ROOT).stdout.split() == ["False", "True"]
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.status) == (list(range(40)), "finished")


@pytest.mark.parametrize(
    "text",
    [
        "401 for url: https://svc:S3CRET99@data.example/shard",
        "postgresql://svc:S3/CRET@99@db.example:5432/train",
        "https://S3CRET99@git.example/repo",
        "GET /shard?X-Amz-Signature=S3CRET99&sig=S3CRET99 failed",
        "headers={'Authorization': 'Bearer S3CRET99'}",
        "connect(password='a S3CRET99', user='svc')",
        "{'api_key': 'S3CRET99'}",
        "AccountName=svc;AccountKey=S3CRET99;",
        "Invalid user token hf_S3CRET99abcdefghijklmnop",
        "https://hooks.example/services/T0001/B0001/S3CRET99",
        "the login as svc with a-S3CRET99-from-a-variable was refused",
    ],
)
def test_credentials_are_redacted(text, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "a-S3CRET99-from-a-variable")
    assert "CRET" not in redacted(text)


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'label'",
        "mat1 and mat2 shapes cannot be multiplied (4x7 and 8x1)",
        "s3://bucket/runs/a/steps does not exist; max_tokens=512, pad_token_id=0",
        "Missing key: encoder.weight in http://127.0.0.1:9000/model.pt",
    ],
)
def test_ordinary_messages_stay_whole(text):
    assert redacted(text) == text


def test_no_secret_and_no_long_text_reaches_the_run_or_the_report(tmp_path):
    run, report = tmp_path / "run", tmp_path / "report.html"
    error = RuntimeError("https://svc:S3CRET99@data.example/?token=S3CRET99 " + "x" * 10**6)

    def broken_callback(finding):
        raise error

    with pytest.raises(RuntimeError), smhook.BaseHook(run, on_finding=broken_callback) as hook:
        with hook.step():
            hook.record_loss(float("nan"))
        raise error
    assert run_cli("report", run, "--output", report).returncode == 0
    stored = b"".join(path.read_bytes() for path in Path(run).rglob("*") if path.is_file())
    assert b"S3CRET99" not in stored + report.read_bytes()
    assert len(stored) < 100_000
    page = report.read_text()
    assert page.index("<strong>job_failed") < page.index("<strong>exploding_tensor")
