"""Steps that hold only timings travel to the writer in groups, and must read like any other."""

import signal
import threading

import numpy as np
import pytest

import smhook
from smhook.config.settings import Settings
from smhook.rules import Rule, check
from smhook.values.info import Kind
from smhook.writer import background
from smhook.writer.encoder import Encoder
from tests.helpers import record, run_python
from tests.jobs import wait_until
from tests.profiler.helpers import Loop, milliseconds

TRAIN, EVAL = smhook.modes.TRAIN, smhook.modes.EVAL


def stored_steps(out_dir):
    return smhook.create_trial(out_dir).tensor("profile/step").steps()


def test_they_keep_their_order_modes_and_values_among_steps_with_data(out_dir, clock):
    loop, count, with_data = Loop(out_dir, clock), 900, [30, 31, 400, 899]
    for index in range(count):
        loop.step(EVAL if index % 3 == 2 else TRAIN, forward=0.001 * index, backward=0, optimizer=0)
        if index in with_data:
            loop.hook.save_scalar("score", index)
    trial = loop.close()

    assert [step.global_step for step in trial.iter_steps()] == list(range(count))
    assert milliseconds(trial, "forward") == [0.001 * index for index in range(count)]
    assert trial.tensor("profile/forward").steps(EVAL) == list(range(count // 3))
    assert trial.tensor("profile/forward").value(100, EVAL) == pytest.approx(302e-6)
    assert trial.tensor("scalar/score").values() == {index: index for index in with_data}
    times = [step.wall_time for step in trial.iter_steps()]
    assert times == sorted(times) and trial.damage == []


def test_a_late_value_joins_a_step_that_is_still_held(out_dir, clock):
    loop = Loop(out_dir, clock).run(30)
    loop.recorder.end_step()
    loop.hook.save_scalar("score", 7)
    trial = loop.run(2).close()
    assert trial.tensor("scalar/score").values() == {29: 7}
    assert milliseconds(trial, "forward") == [10] * 32


def test_those_that_are_held_appear_while_the_loop_pauses(out_dir, clock):
    loop = Loop(out_dir, clock, flush_secs=0.2).run(1)
    assert loop.hook.flush()
    loop.run(40, **dict.fromkeys(("data_wait", "forward", "backward", "optimizer"), 0.001))
    wait_until(lambda: smhook.create_trial(out_dir).steps() == list(range(40)))
    loop.close()


def test_flushed_ones_survive_a_kill(out_dir):
    script = """
        import signal, sys
        from tests.profiler.helpers import Loop
        assert Loop(sys.argv[1]).run(301).hook.flush()
        signal.raise_signal(signal.SIGKILL)
    """
    assert run_python(script, out_dir).returncode == -signal.SIGKILL
    assert stored_steps(out_dir) == list(range(300))


def test_those_that_a_stalled_store_costs_are_counted(out_dir, monkeypatch):
    monkeypatch.setattr(background, "RESERVE_BYTES", 30_000)
    awake, write = threading.Event(), Encoder.write
    loop = Loop(out_dir, queue_bytes=50_000, strict=False).run(30)
    assert loop.hook.flush()
    with monkeypatch.context() as stalled:
        stalled.setattr(Settings, "stall_secs", 0.3)
        stalled.setattr(Encoder, "write", lambda *given: awake.wait(120) and write(*given))
        loop.run(1500)
    awake.set()
    loop.hook.flush()
    trial = loop.run(5).close()
    lost = sum(gap.data["count"] for gap in trial.notes("gap") if gap.data["lost"] == "steps")
    assert 1535 - len(trial.steps()) == lost > 500
    assert trial.steps()[-1] == 1534


def test_a_dry_run_counts_them(out_dir, caplog):
    Loop(out_dir, dry_run=True).run(300).hook.close()
    assert "at 300 steps would be saved" in caplog.text


def test_only_a_rule_that_reads_timings_sees_them_in_the_job_and_after_it(out_dir, clock):
    seen = {"plain": [], "timed": []}

    class Plain(Rule):
        def observe(self, step):
            seen[self.name].append(step.global_step)

    class Timed(Plain):
        reads = (Kind.TIMING,)

    loop = Loop(out_dir, clock, rules=[Plain, Timed])
    for index in range(60):
        loop.step()
        if index == 40:
            loop.hook.save_scalar("score", 1)
    trial = loop.close()
    assert seen == {"plain": [40], "timed": list(range(60))}
    check(trial, [Plain, Timed])
    assert seen == {"plain": [40] * 2, "timed": list(range(60)) * 2}


def test_profiling_changes_nothing_of_what_other_rules_look_at(tmp_path, clock):
    seen = []

    class Occasional(Rule):
        every_step = False

        def observe(self, step):
            seen.append(step.global_step)

    def looks(profile):
        out_dir, schedule = tmp_path / str(profile), smhook.SaveConfig(save_interval=1)
        hook = smhook.BaseHook(out_dir, save_all=True, save_config=schedule, profile=profile)
        for index in range(200):
            clock.sleep(300)  # so that the profiler stores its batches often
            record(hook, {"loss": np.ones(())} | ({} if index % 7 else {"w": np.ones(3)}))
        hook.close()
        seen.clear()
        check(out_dir, [Occasional])
        return list(seen)

    assert looks(True) == looks(False) == [*range(0, 70, 7), 77, 105, 126, 154, 175]
