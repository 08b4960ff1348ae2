"""What the default hook, rules included, adds to XGBoost.

    python benchmarks/overhead_xgboost.py [--repeats N] [CASE ...]

Plain and hooked fits alternate in one process, with one compute thread. A hooked fit is timed
from the making of the hook until its data is written. Run nothing else meanwhile.
"""

import argparse
import logging
import statistics
import tempfile
import time
from typing import NamedTuple

import xgboost
from sklearn.datasets import make_classification

import smhook_xgb


class Case(NamedTuple):
    rows: int
    features: int
    classes: int
    rounds: int


CASES = {
    "medium": Case(rows=50_000, features=50, classes=2, rounds=200),
    "multiclass": Case(rows=20_000, features=30, classes=5, rounds=100),
    "wide": Case(rows=5_000, features=1_000, classes=2, rounds=50),
    "small": Case(rows=5_000, features=20, classes=2, rounds=300),
    "long": Case(rows=5_000, features=20, classes=2, rounds=3_000),
}


class Times(NamedTuple):
    wall: float
    cpu: float
    #: In the hook's callbacks, on the training thread.
    own: float


def matrices(case: Case) -> list[tuple[xgboost.DMatrix, str]]:
    x, y = make_classification(
        case.rows,
        case.features,
        n_informative=15,
        n_classes=case.classes,
        flip_y=0.05,
        random_state=0,
    )
    split = case.rows * 4 // 5
    train = xgboost.QuantileDMatrix(x[:split], y[:split], nthread=1)
    return [(train, "train"), (xgboost.QuantileDMatrix(x[split:], y[split:], ref=train), "test")]


def fit(case: Case, evals: list[tuple[xgboost.DMatrix, str]], is_hooked: bool) -> Times:
    many = {"objective": "multi:softprob", "num_class": case.classes}
    params = {"nthread": 1, "eta": 0.1} | (
        many if case.classes > 2 else {"objective": "binary:logistic"}
    )
    with tempfile.TemporaryDirectory() as folder:
        wall, cpu = time.perf_counter(), time.process_time()
        hooks = [smhook_xgb.Hook(folder, strict=True)] if is_hooked else []
        xgboost.train(
            params, evals[0][0], case.rounds, evals=evals, callbacks=hooks, verbose_eval=False
        )
        for hook in hooks:
            hook.close()
        own = sum(hook.recorder.own_seconds for hook in hooks)
        return Times(time.perf_counter() - wall, time.process_time() - cpu, own)


def report(name: str, repeats: int) -> str:
    case = CASES[name]
    evals = matrices(case)
    fit(case._replace(rounds=2), evals, is_hooked=True)  # imports and first allocations
    pairs = [(fit(case, evals, False), fit(case, evals, True)) for _ in range(repeats)]
    plain = statistics.median(without.wall for without, _ in pairs)
    wall = statistics.median(hooked.wall / without.wall - 1 for without, hooked in pairs)
    cpu = statistics.median(hooked.cpu / without.cpu - 1 for without, hooked in pairs)
    own = statistics.median(hooked.own for _, hooked in pairs)
    return (
        f"| {name}: {case.rows:,} x {case.features:,}, {case.rounds:,} rounds "
        f"| {1e3 * plain / case.rounds:.2f} ms | {wall:+.1%} | {cpu:+.1%} "
        f"| {1e3 * own / case.rounds:.3f} ms ({own / plain:.1%}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    logging.getLogger("smhook").setLevel(logging.ERROR)
    print("| Case | Plain round | Added wall time | Added CPU time | Hook's own time a round |")
    print("|---|---|---|---|---|")
    for name in arguments.cases or CASES:
        print(report(name, arguments.repeats), flush=True)


if __name__ == "__main__":
    main()
