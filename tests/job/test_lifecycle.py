"""Signals, exits and forks, in real processes."""

import signal
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import run_python, saving_all
from tests.jobs import ROOT, assert_holds, run_job, starts, train

SETUP = """
import multiprocessing, os, signal, sys, time
import smhook
from tests.helpers import saving_all
from tests.jobs import train

def trained(steps=5):
    hook = saving_all(sys.argv[1], flush_secs=600, resume=True)
    train(hook, steps)
    return hook
"""


def run(script, out_dir):
    return run_python(SETUP + textwrap.dedent(script), out_dir, cwd=ROOT)


def terminate_when_ready(script, out_dir):
    command = [sys.executable, "-c", SETUP + textwrap.dedent(script), out_dir]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as job:
        try:
            job.stdout.readline()
            job.terminate()
            return job.communicate(timeout=120)[0], job.returncode
        finally:
            job.kill()


def ending(trial):
    return trial.attempts()[-1].status, trial.attempts()[-1].detail


def test_sigterm_flushes_and_then_kills(any_run):
    result = run("trained(); os.kill(os.getpid(), signal.SIGTERM); print('lived')", any_run)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "")
    assert ending(assert_holds(any_run, 5)) == ("signal", "SIGTERM")


def test_sigterm_after_a_rule_has_stopped_the_job_keeps_the_reason(out_dir):
    run("trained().recorder.stop_reason = 'NaN'; signal.raise_signal(signal.SIGTERM)", out_dir)
    assert ending(assert_holds(out_dir, 5)) == ("stopped", "NaN")


def test_sigterm_kills_a_process_that_is_stuck_in_native_code(out_dir):
    script = """
        import ctypes, threading
        trained()
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.5, print, kwargs={"flush": True}).start()
        libc.pthread_mutex_lock(mutex)  # like a collective whose peer has died
    """
    assert terminate_when_ready(script, out_dir)[1] == -signal.SIGTERM
    assert ending(assert_holds(out_dir, 5)) == ("signal", "SIGTERM")


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(3)"])
def test_sigterm_in_the_middle_of_the_hooks_own_work(out_dir, handler):
    script = f"""
        signal.signal(signal.SIGTERM, {handler})
        hook = trained()
        step = hook.recorder.begin_step(smhook.modes.TRAIN)
        with hook.recorder.commits.lock:
            hook.recorder.guard("work", lambda: signal.raise_signal(signal.SIGTERM))()
        time.sleep(100)
    """
    assert run(script, out_dir).returncode == (3 if "exit" in handler else -signal.SIGTERM)
    assert ending(assert_holds(out_dir, 5)) == ("signal", "SIGTERM")


@pytest.mark.parametrize(
    ("action", "status", "outcome"),
    [("sys.exit(0)", 0, "signal"), ("os._exit(7)", 7, "signal"), ("pass", 0, "finished")],
)
def test_the_scripts_own_handler_runs_after_the_flush(out_dir, action, status, outcome):
    script = f"""
        def handler(number, frame):
            print(smhook.create_trial(sys.argv[1]).steps(), flush=True)
            {action}
        signal.signal(signal.SIGTERM, handler)
        hook = trained()
        signal.raise_signal(signal.SIGTERM)
        train(hook, 2)
        hook.close()
        assert signal.getsignal(signal.SIGTERM) is handler
    """
    result = run(script, out_dir)
    assert (result.returncode, result.stdout) == (status, "[0, 1, 2, 3, 4]\n")
    assert assert_holds(out_dir, 7 if action == "pass" else 5).status == outcome


@pytest.mark.parametrize(
    "script",
    [
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); trained()",
        "trained(); earlier = signal.signal(signal.SIGTERM, lambda *x: earlier(*x))",
        "trained(); signal.signal(signal.SIGTERM, lambda *x: None)",
    ],
)
def test_a_process_that_would_have_lived_lives(out_dir, script):
    result = run(f"{script}; signal.raise_signal(signal.SIGTERM); time.sleep(0.3)", out_dir)
    assert result.returncode == 0, result.stderr
    assert assert_holds(out_dir, 5).status == "finished"


def test_a_handler_that_a_script_puts_back_after_its_hook_closed_still_kills(out_dir):
    script = """
        first = trained(2)
        saved = signal.signal(signal.SIGTERM, print)
        first.close()
        signal.signal(signal.SIGTERM, saved)
        trained(3)
        signal.raise_signal(signal.SIGTERM)
    """
    assert run(script, out_dir).returncode == -signal.SIGTERM
    assert ending(assert_holds(out_dir, 5)) == ("signal", "SIGTERM")


def test_closing_puts_the_signal_settings_back(out_dir):
    before = signal.getsignal(signal.SIGTERM)
    with saving_all(out_dir) as hook:
        train(hook, 1)
        assert signal.getsignal(signal.SIGTERM) != before
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (before, -1)


def test_forked_children_leave_the_run_alone_however_they_end(any_run):
    script = """
        hook = trained()
        if (pid := os.fork()) == 0:
            with hook.step():
                hook.save_scalar("child", 1)
            hook.close()
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        ready = multiprocessing.get_context("fork").Event()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: (ready.set(), time.sleep(100))
        )
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        train(hook, 2)
    """
    result = run(script, any_run)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    trial = assert_holds(any_run, 7)
    assert (trial.tensor_names(), starts(trial), trial.status) == (["loss", "w"], [0], "finished")


def test_a_forked_child_can_record_a_run_of_its_own_and_need_not_close_it(any_run):
    script = """
        trained().close()
        child = multiprocessing.get_context("fork").Process(target=lambda: (trained(), 1 / 0))
        child.start()
        child.join()
    """
    assert run(script, any_run).returncode == 0
    assert ending(assert_holds(any_run, 10)) == ("exception", "ZeroDivisionError: division by zero")


def test_the_run_records_how_each_attempt_ended(out_dir):
    for end, status in (("exit", 0), ("raise", 1), ("SIGKILL", -signal.SIGKILL)):
        assert run_job(out_dir, steps=2, end=end, status=status)
    run("trained(2); raise KeyboardInterrupt", out_dir)
    statuses = [attempt.status for attempt in assert_holds(out_dir, 8).attempts()]
    assert statuses == ["finished", "exception", "unknown", "signal"]
