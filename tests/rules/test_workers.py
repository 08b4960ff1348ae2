from concurrent.futures import ThreadPoolExecutor

import pytest

from smhook.rules import check
from tests.helpers import run_python

RANK = """
    import sys
    from tests.rules.helpers import Run

    out_dir, rank, fault = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    run = Run(out_dir, rank=rank, world_size=2, save_all_workers=fault != "nan")
    for number in range(8):
        step = run.begin(2.0)
        drift = 0.01 * rank * (number > 3 and fault == "drift")
        run.network(step, weights=(0.25, 0.25 + drift, 0.25))
        batch = run.normal(1) + rank * (fault != "same_data")
        if run.probes.due(step):
            run.probes.batch(step, [batch], 16)
        if fault == "nan" and number == 5:
            run.probes.non_finite(step, ["other_rank", "forward"][rank], layer=[None, "fc3"][rank])
    run.hook.close()
"""


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", []),
        ("drift", [("replica_divergence", "fc2", 4, "worker_1")]),
        ("same_data", [("repeated_batch", None, 4, "worker_1")]),
        ("nan", [("exploding_tensor", "fc3", 5, "worker_1")]),
    ],
)
def test_two_ranks(out_dir, fault, expected):
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda rank: run_python(RANK, out_dir, rank, fault), (0, 1)):
            assert done.returncode == 0, done.stderr
    assert [(x.rule, x.layer, x.step, x.worker) for x in check(out_dir).findings] == expected
