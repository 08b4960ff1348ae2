"""What the default hook, rules included, adds to XGBoost or to LightGBM.

    python benchmarks/overhead_xgboost.py [--lightgbm] [--repeats N] [CASE ...]

A plain fit and a hooked one take turns of a few rounds, with one compute thread. A hooked fit is
timed from the making of the hook until its data is written. The exit status is 1 if a case adds
more than its target, in wall time or in the CPU time of all threads.
"""

import argparse
import contextlib
import functools
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from turns import Turns, compare, two_processes


class Case(NamedTuple):
    rows: int
    features: int
    classes: int
    rounds: int
    rounds_in_a_turn: int
    repeats: int
    target: float


CASES = {
    "medium": Case(50_000, 50, classes=2, rounds=200, rounds_in_a_turn=2, repeats=2, target=0.05),
    "multiclass": Case(20_000, 30, 5, rounds=100, rounds_in_a_turn=1, repeats=2, target=0.05),
    "wide": Case(5_000, 1_000, classes=2, rounds=25, rounds_in_a_turn=1, repeats=2, target=0.05),
    "small": Case(5_000, 20, classes=2, rounds=300, rounds_in_a_turn=10, repeats=6, target=0.08),
    "long": Case(5_000, 20, classes=2, rounds=3_000, rounds_in_a_turn=20, repeats=2, target=0.08),
}
#: Given the rounds, what to call after each, and the hook's folder or None.
Fit = Callable[[int, Callable[[], None], str | None], None]


def with_xgboost(classes: int, train: Any, test: Any) -> Fit:
    import xgboost

    import smhook_xgb

    many = {"objective": "multi:softprob", "num_class": classes}
    params = {"nthread": 1, "eta": 0.1}
    params |= many if classes > 2 else {"objective": "binary:logistic"}
    data = xgboost.QuantileDMatrix(*train, nthread=1)
    evals = [(data, "train"), (xgboost.QuantileDMatrix(*test, ref=data), "test")]

    def fit(rounds: int, each_round: Callable[[], None], folder: str | None) -> None:
        class EachRound(xgboost.callback.TrainingCallback):
            def after_iteration(self, *_: Any) -> None:
                each_round()

        with smhook_xgb.Hook(folder, strict=True) if folder else contextlib.nullcontext() as hook:
            callbacks = [hook, EachRound()] if hook else [EachRound()]
            xgboost.train(params, data, rounds, evals=evals, callbacks=callbacks, verbose_eval=0)

    return fit


def with_lightgbm(classes: int, train: Any, test: Any) -> Fit:
    import lightgbm

    import smhook_lgb

    many = {"objective": "multiclass", "num_class": classes}
    # Left to itself, each fit would time two layouts of the data and take the faster.
    params = {"num_threads": 1, "verbose": -1, "force_col_wise": True}
    params |= many if classes > 2 else {"objective": "binary"}
    data = lightgbm.Dataset(*train)
    sets = [data, lightgbm.Dataset(*test, reference=data)]

    def fit(rounds: int, each_round: Callable[[], None], folder: str | None) -> None:
        with smhook_lgb.Hook(folder, strict=True) if folder else contextlib.nullcontext() as hook:
            callbacks = [lambda _: each_round(), *filter(None, [hook])]
            lightgbm.train(params, data, rounds, valid_sets=sets, callbacks=callbacks)

    return fit


@contextlib.contextmanager
def prepared(library: Callable[..., Fit], case: Case) -> Iterator[Callable[[Turns, bool], None]]:
    from sklearn.datasets import make_classification

    logging.disable(logging.WARNING)
    shape = {"n_informative": 15, "n_classes": case.classes, "flip_y": 0.05}
    x, y = make_classification(case.rows, case.features, **shape, random_state=0)
    split = case.rows * 4 // 5
    fit = library(case.classes, (x[:split], y[:split]), (x[split:], y[split:]))
    with tempfile.TemporaryDirectory() as folder:

        def job(turns: Turns, is_hooked: bool) -> None:
            fit(case.rounds, turns.each_step, tempfile.mkdtemp(dir=folder) if is_hooked else None)

        fit(2, lambda: None, tempfile.mkdtemp(dir=folder))  # imports and first allocations
        yield job


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--lightgbm", action="store_true")
    parser.add_argument("--repeats", type=int)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    library, misses = with_lightgbm if options.lightgbm else with_xgboost, 0
    print("| Case | Plain round | Added wall time | Added CPU time | Target |\n" + "|---" * 5 + "|")
    with two_processes() as pool:
        for name in options.cases or CASES:
            case = CASES[name]
            prepare = functools.partial(prepared, library, case)
            cost = compare(pool, prepare, options.repeats or case.repeats, case.rounds_in_a_turn)
            is_missed = max(cost.share) >= case.target
            misses += is_missed
            print(
                f"| {name}: {case.rows:,} x {case.features:,}, {case.rounds:,} rounds "
                f"| {1e3 * cost.plain:.2f} ms | {cost.share.wall:+.1%} | {cost.share.cpu:+.1%} "
                f"| {case.target:.0%}{', missed' * is_missed} |",
                flush=True,
            )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
