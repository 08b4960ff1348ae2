"""Two real DDP ranks, and their timeline as Perfetto reads it."""

import json
import os
import subprocess
import sys
from statistics import median

import pytest
from torch.utils.data import DataLoader

import smhook
from smhook.profiler import breakdown
from smhook.rules import check
from tests.helpers import run_cli
from tests.profiler.helpers import findings
from tests.smhook_torch.profiling import jobs, perfetto

ERRORS = ("name, value", "FROM stats WHERE value > 0 AND severity != 'info'")
WITH_PROCESS = (
    "FROM slice s JOIN thread_track t ON s.track_id = t.id JOIN thread USING (utid) "
    "JOIN process p USING (upid)"
)


@pytest.mark.long
def test_one_slow_rank_is_named_wherever_it_is_slow(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", jobs.__name__, tmp_path, str(rank)],
            stdout=subprocess.PIPE,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=400)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]

    assert check(tmp_path / "none", ["straggler"]).passed == ["straggler"]
    for case, slept in list(json.loads(outputs[1]).items())[1:]:
        phase, finding = case.split()[0], findings(tmp_path / case)["straggler"]
        assert finding.worker == "worker_1" and f"longer in {phase}" in finding.message
        measured = breakdown(tmp_path / case).workers["worker_1"].phases[phase].median_ms
        assert measured == pytest.approx(1000 * median(slept), rel=0.1), case

    assert run_cli("profile", tmp_path / "forward", "--trace", tmp_path / "t.json").returncode == 0
    backward = ("p.name, s.ts, s.ts + s.dur", f"{WITH_PROCESS} WHERE s.name = 'backward'")
    errors, passes = perfetto.query(tmp_path / "t.json", ERRORS, backward)
    fast, slow = (sorted(x[1:] for x in passes if x[0].startswith(f"worker_{i}")) for i in (0, 1))
    assert errors == [] and len(fast) == len(slow) == 8
    # On one clock, the fast rank's all-reduce cannot end before the slow rank's has begun.
    assert all(
        ours[0] < theirs[0] < ours[1] for ours, theirs in zip(fast[1:], slow[1:], strict=True)
    )


def test_perfetto_reads_steps_loader_workers_samples_and_a_merged_trace(out_dir, tmp_path):
    model = jobs.Sleepy()
    with jobs.profiled(out_dir, model):
        loaded = jobs.train(model, DataLoader(jobs.Samples(6), num_workers=2))
        loaded += jobs.train(model, DataLoader(jobs.Samples(2)))
    start = int(smhook.create_trial(out_dir).tensor("profile/start").value(1) * 1e6)
    ids = {"pid": os.getpid(), "tid": os.getpid()}
    across_steps = {"name": "read", "cat": "POSIX", **ids, "ts": start - 50, "dur": 99, "ph": "X"}
    (tmp_path / "io.pfw").write_text(f"[\n{json.dumps(across_steps)}\n")
    trace = tmp_path / "t.json"
    assert (
        run_cli("profile", out_dir, "--trace", trace, "--merge", tmp_path / "io.pfw").returncode
        == 0
    )

    errors, slices, counters = perfetto.query(
        trace, ERRORS, ("s.name, s.depth, p.pid", WITH_PROCESS), ("name", "FROM counter_track")
    )
    assert errors == []
    assert slices.count(["step", 0, os.getpid()]) == slices.count(["forward", 1, os.getpid()]) == 8
    assert ["read", 0, os.getpid()] in slices
    assert sorted(pid for name, _, pid in slices if name == "load_batch") == sorted(
        pid for pid, _ in loaded
    )
    assert any("process_bytes" in name for (name,) in counters)
