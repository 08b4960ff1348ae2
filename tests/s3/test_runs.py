"""Runs on S3: what is sent and fetched, outages, exits and bad set-ups."""

import json
import shlex
import signal

import numpy as np
import pytest

import smhook
from smhook.exceptions import ConfigError, RunNotFound, StorageError
from smhook.storage import open_store
from tests.helpers import notices, record, run_cli, saving_all
from tests.jobs import assert_holds, expected, finish, run_job, start_job, starts, train, wait_until
from tests.s3.proxy import Proxy
from tests.s3.server import READ_ONLY_KEY


def taken(proxy):
    requests, proxy.requests = proxy.requests, []
    return requests


def test_a_run_round_trips_and_leaves_no_spool(s3_run, spool_dir):
    large = np.random.default_rng(0).integers(0, 255, 20 << 20, np.uint8)  # sent in parts
    with saving_all(s3_run) as hook:
        train(hook, 5)
        record(hook, {"large": large, "empty": np.empty((0, 2))})
        hook.recorder.attach("trace.json", b"{}")
    trial = smhook.create_trial(s3_run)
    np.testing.assert_array_equal(trial.tensor("large").value(5), large)
    np.testing.assert_array_equal(trial.tensor("w").value(4), expected(4))
    assert trial.read_attachment("trace.json", "worker_0", 0) == b"{}"
    assert (trial.status, list(spool_dir.iterdir())) == ("finished", [])


def test_another_fsspec_scheme_works_the_same_way(tmp_path, spool_dir):
    url = f"memory://{tmp_path.name}/run"
    for _ in range(2):
        with saving_all(url, resume=True) as hook:
            for _ in range(20):
                train(hook, 1)
                assert hook.flush()
    assert_holds(url, 40)


@pytest.mark.long
def test_a_script_that_exits_without_closing_loses_nothing_through_a_host_name(s3_run, s3_server):
    by_name = s3_server.environment(f"http://localhost:{s3_server.port}")
    with Proxy(s3_server.port) as proxy:
        # No connection is kept, and aiohttp forgets an address after 10 s: exit must look it up.
        proxy.keeps_connections = False
        by_name["AWS_ENDPOINT_URL"] = f"http://localhost:{proxy.server_port}"
        run_job(s3_run, env=by_name, steps=5, flush_secs=600, linger=10.5, end="exit")
    assert assert_holds(s3_run, 5).status == "finished"


def test_steps_arrive_without_being_asked_for(any_run):
    hook = saving_all(any_run, flush_secs=0.4)
    train(hook, 3)
    wait_until(lambda: smhook.create_trial(any_run).steps() == [0, 1, 2])


def test_a_reader_sees_what_another_process_adds_and_merges(s3_run):
    job = start_job(s3_run, steps=3, flush_secs=0.5, end="more, flushed")
    job.stdout.readline()
    trial = smhook.create_trial(s3_run)
    wait_until(lambda: trial.steps() == [0, 1, 2])
    job.communicate("40\n")  # flushed one by one, so that what the reader listed is merged away
    np.testing.assert_array_equal(next(trial.iter_steps()).tensors["w"], expected(0))
    assert [step.specs["w"].shape for step in trial.iter_steps()] == [(8,)] * 43
    assert (trial.damage, trial.status) == ([], "finished")


def test_a_reader_whose_listing_is_stale_finds_the_merged_segment(s3_run):
    hook = saving_all(s3_run)
    train(hook, 1)
    hook.flush()
    tensor = smhook.create_trial(s3_run).tensor("w")
    for _ in range(20):
        train(hook, 1)
        hook.flush()
    assert tensor.shape(0) == (8,)


def test_bytes_follow_the_steps_and_requests_follow_neither_steps_nor_tensors(s3_server, s3_proxy):
    def cost(steps, tensors):
        with saving_all(s3_server.new_run(), flush_secs=600) as hook:
            for _ in range(steps):
                record(hook, {f"w{n}": np.ones(10_000 // tensors) for n in range(tensors)})
        requests = taken(s3_proxy)
        return len(requests), sum(request.sent for request in requests)

    (few, sent), (more, doubled), (split, _) = cost(100, 2), cost(200, 2), cost(100, 50)
    assert 100 * 80_000 < sent < 1.02 * 100 * 80_000  # whole tensors go once
    assert doubled == pytest.approx(2 * sent, rel=0.02)
    assert few == more == split


def test_small_segments_are_merged_in_tiers(s3_run, s3_proxy):
    hook = saving_all(s3_run)
    for step in range(300):
        record(hook, {"loss": np.float64(step)})
        assert hook.flush()
    sizes = open_store(s3_run).sizes("steps")
    assert len(sizes) <= 1 + 2 + 13
    sent = sum(request.sent for request in s3_proxy.requests if request.method == "PUT")
    assert sent < 3 * sum(sizes.values())  # once for each tier
    assert smhook.create_trial(s3_run).tensor("loss").series().values.tolist() == list(range(300))


def test_following_an_idle_run_fetches_no_data_and_a_tensor_is_one_request(s3_run, s3_proxy):
    hook = saving_all(s3_run)
    train(hook, 1000, size=500)
    assert hook.flush()
    trial = smhook.create_trial(s3_run)
    tensor = trial.tensor("w")
    taken(s3_proxy)
    assert [trial.refresh() for _ in range(5)] == [False] * 5
    assert [request.is_listing for request in taken(s3_proxy)] == [True] * 5
    np.testing.assert_array_equal(tensor.value(700), expected(700, size=500))
    (request,) = taken(s3_proxy)
    assert request.range and 4000 < request.received < 4100


@pytest.mark.parametrize("fault", Proxy.FAULTS)
def test_an_outage_stops_nothing_and_loses_nothing(s3_run, s3_proxy, fault):
    hook = saving_all(s3_run, flush_secs=0.2, queue_bytes=20_000, strict=True)
    train(hook, 5)
    assert hook.flush()
    s3_proxy.fault = fault
    train(hook, 200)
    assert not hook.flush(0.5)
    s3_proxy.fault = None
    assert hook.flush()
    assert_holds(s3_run, 205)


def test_a_store_that_fails_one_request_in_four_loses_nothing(s3_run, s3_proxy):
    faults = iter([None, None, None, "error", None, None, None, "lose"] * 1000)
    s3_proxy.fault = lambda method, path: next(faults)
    with saving_all(s3_run, flush_secs=0.1) as hook:
        for _ in range(40):
            train(hook, 1)
            assert hook.flush()
    s3_proxy.fault = None
    assert starts(assert_holds(s3_run, 40)) == [0]


def test_an_outage_at_the_first_step_of_a_restart_loses_nothing(s3_run, s3_proxy):
    with saving_all(s3_run) as hook:
        train(hook, 3)
    with saving_all(s3_run, resume=True) as hook:
        s3_proxy.fault = "reset"
        train(hook, 3)
        s3_proxy.fault = None
    assert starts(assert_holds(s3_run, 6)) == [0, 3]


def test_no_step_is_visible_before_its_tensors(s3_run, s3_proxy):
    hook = saving_all(s3_run)
    s3_proxy.fault = lambda method, path: "error" if "/tensors/" in path else None
    train(hook, 2)
    assert not hook.flush(0.5)
    assert smhook.create_trial(s3_run).steps() == []


def test_a_full_spool_costs_whole_tensors_first(s3_run, s3_proxy, quick_stall, monkeypatch):
    monkeypatch.setenv("SMHOOK_SPOOL_BYTES", "100000")
    with saving_all(s3_run, flush_secs=0.1, queue_bytes=10**6) as hook:
        hook.recorder.ensure_started()
        s3_proxy.fault = "error"
        train(hook, 30, size=1000)
        assert not hook.flush()
        s3_proxy.fault = None
    trial = smhook.create_trial(s3_run)
    kept = trial.tensor("w").steps()
    assert (trial.steps(), kept) == (list(range(30)), list(range(len(kept))))
    assert 10 <= len(kept) <= 12
    assert sum(gap.data["count"] for gap in trial.notes("gap")) == 30 - len(kept)
    assert any("spool is full" in notice for notice in notices(trial))


def test_a_slow_store_and_a_small_spool_lose_nothing(s3_run, s3_proxy, monkeypatch):
    monkeypatch.setenv("SMHOOK_SPOOL_BYTES", "30000")
    with saving_all(s3_run, queue_bytes=30_000) as hook:
        s3_proxy.delay = 0.02
        train(hook, 40, size=1000)
    s3_proxy.delay = 0
    assert_holds(s3_run, 40, size=1000)


def test_what_is_unsent_at_exit_waits_for_sync(s3_run, s3_proxy, quick_stall, spool_dir, caplog):
    hook = saving_all(s3_run)
    train(hook, 2)
    assert hook.flush()
    assert json.loads(run_cli("sync", "--json").stdout)["spools"][0]["in_use"]
    s3_proxy.fault = "reset"
    train(hook, 5)
    hook.close()
    command = shlex.split(caplog.text.rpartition("run: ")[2])
    assert command[:2] == ["smhook", "sync"]
    failed = run_cli(*command[1:])
    assert "sent 0 B" in failed.stdout and "is left" in failed.stdout
    assert (failed.returncode, failed.stderr.count("\n")) == (2, 1) and s3_run in failed.stderr
    s3_proxy.fault = None
    assert smhook.create_trial(s3_run).steps() == [0, 1]
    assert run_cli(*command[1:]).returncode == 0
    assert (assert_holds(s3_run, 7).status, list(spool_dir.iterdir())) == ("finished", [])


@pytest.mark.long
def test_a_rank_alone_with_its_hook_finishes_although_the_store_hangs(s3_run, s3_proxy):
    job = start_job(s3_run, steps=2, in_group=[0, 2], flush_secs=1, end="more")
    job.stdout.readline()
    s3_proxy.fault = "hang"
    errors = job.communicate("50\n", timeout=120)[1]
    assert job.returncode == 0 and "smhook sync" in errors


def test_processes_in_no_group_never_share_an_attempt(s3_run):
    said = finish(*[start_job(s3_run, steps=2) for _ in range(3)])
    assert sorted(attempt for ((attempt, _),) in said) == [0, 1, 2]


def test_tensorboard_files_go_to_s3(s3_run, out_dir):
    with saving_all(out_dir, export_tensorboard=True, tensorboard_dir=s3_run) as hook:
        for _ in range(20):
            train(hook, 1)
            hook.flush()
    (path,) = open_store(s3_run).sizes("")
    assert path.startswith("TRAIN/events.out.tfevents.")


def test_a_missing_bucket_fails_at_set_up_and_is_not_created(s3_run, s3_server):
    url = "s3://no-such-bucket/run"
    with pytest.raises(ConfigError, match=f"{url}.*bucket no-such-bucket does not exist"):
        smhook.BaseHook(url)
    with pytest.raises(StorageError, match="bucket no-such-bucket does not exist"):
        smhook.create_trial(url)
    assert "no-such-bucket" not in s3_server.buckets()


@pytest.mark.parametrize(
    "setting",
    [
        {"AWS_SECRET_ACCESS_KEY": "wrong"},
        {"AWS_ACCESS_KEY_ID": READ_ONLY_KEY},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
    ],
)
def test_refused_credentials_fail_at_set_up_without_retries(s3_run, s3_proxy, monkeypatch, setting):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=s3_run):
        smhook.BaseHook(s3_run)
    assert len(s3_proxy.requests) <= 2


def test_a_store_that_is_out_fails_at_set_up(s3_run, s3_proxy):
    s3_proxy.fault = "reset"
    with pytest.raises(ConfigError, match=s3_run):
        smhook.BaseHook(s3_run)


def test_set_up_leaves_nothing_and_a_missing_run_is_named(s3_run):
    smhook.BaseHook(s3_run)
    assert open_store(s3_run).sizes("") == {}
    with pytest.raises(RunNotFound, match=s3_run):
        smhook.create_trial(s3_run)


def test_the_files_of_many_workers_are_fetched_together(s3_run, s3_proxy):
    for rank in range(12):
        with saving_all(s3_run, rank=rank, world_size=12, save_all_workers=True) as hook:
            train(hook, 1)
    s3_proxy.delay, s3_proxy.most_at_once = 0.3, 0
    assert len(smhook.create_trial(s3_run).workers()) == 12
    assert s3_proxy.most_at_once >= 6


def test_a_run_holds_no_credentials(s3_run, monkeypatch):
    monkeypatch.setenv("DET_SESSION_TOKEN", "made-up-token")
    with saving_all(s3_run) as hook:
        train(hook, 2)
    store = open_store(s3_run)
    assert not any(b"made-up" in store.read(path) for path in store.sizes(""))


def test_sync_finds_a_killed_jobs_spool_by_the_runs_url(s3_run, s3_proxy, spool_dir):
    job = start_job(s3_run, steps=2, flush_secs=0.4, end="more, then wait")
    job.stdout.readline()
    wait_until(lambda: smhook.create_trial(s3_run).steps() == [0, 1])
    s3_proxy.fault = "reset"
    print(3, file=job.stdin, flush=True)
    (files,) = spool_dir.glob("*/files")
    job.stdout.readline()
    job.kill()
    job.communicate()
    s3_proxy.fault = None
    assert run_cli("sync", f"{s3_run}-other").returncode == 2
    assert run_cli("sync", s3_run).returncode == 0
    assert assert_holds(s3_run, 5).status == "unknown" and not files.exists()


@pytest.mark.long
def test_sigterm_in_an_outage_still_kills_and_names_the_spool(s3_run, s3_proxy):
    job = start_job(s3_run, steps=2, flush_secs=600, end="wait")
    job.stdout.readline()
    s3_proxy.fault = "hang"
    job.terminate()
    job.wait(120)
    assert job.returncode == -signal.SIGTERM and "smhook sync" in job.communicate()[1]
