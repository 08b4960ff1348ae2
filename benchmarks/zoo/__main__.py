"""Trains the zoo, and scores the default rules on it.

    python -m benchmarks.zoo train runs/zoo --seeds 100 101 --frameworks torch keras xgboost
    .venv-mxnet/bin/python -m benchmarks.zoo train runs/zoo --seeds 100 101 --frameworks mxnet
    python -m benchmarks.zoo score runs/zoo --seeds 100 101

Runs are kept, so that a change to a rule's verdict needs only `score`, which imports no framework.
A change to when `health` looks needs `train` too.
"""

import argparse
import importlib
import json
import logging
import os
import re
import shutil
import statistics
import sys
from collections import Counter
from pathlib import Path

from benchmarks.zoo.case import is_right
from benchmarks.zoo.delay import found_at, later_looks
from smhook.rules import check
from smhook.rules.registry import choose

FRAMEWORKS = ("torch", "keras", "xgboost", "mxnet")


def train(folder: Path, framework: str, seeds: list[int], only: str) -> None:
    for seed in seeds:
        for case in importlib.import_module(f"benchmarks.zoo.{framework}_cases").CASES:
            run = folder.resolve() / str(seed) / framework / case.name
            label = run.with_suffix(".json")
            if re.search(only, case.name) and not label.exists():
                shutil.rmtree(run, ignore_errors=True)
                run.parent.mkdir(parents=True, exist_ok=True)
                case.run(str(run), seed)
                truth = {"rule": case.rule, "layer": case.layer, "onset": case.onset(seed)}
                label.write_text(json.dumps(truth))


def score(folder: Path, frameworks: list[str], seeds: list[int], only: str) -> bool:
    """Print each wrong verdict and the totals, and return whether the targets are met."""
    counts: Counter[str] = Counter()
    delays: dict[Path, int | None] = {}
    # By name, or the findings that the job recorded would be added.
    afresh = [choice.name for choice in choose(outside_the_job=True)]
    labels = [x for s in seeds for f in frameworks for x in (folder / str(s) / f).glob("*.json")]
    for label in sorted(x for x in labels if re.search(only, x.stem)):
        run, expected = label.with_suffix(""), json.loads(label.read_text())
        if (onset := expected.pop("onset", None)) is not None and expected["rule"]:
            at = found_at(run, **expected)
            delays[run.relative_to(folder)] = None if at is None or at < onset else at - onset
            continue
        result = check(run, afresh)
        group = "healthy" if expected["rule"] is None else "faults"
        if group == "healthy":
            looks, steps = later_looks(run)
            counts.update(looks=looks, steps=steps if looks else 0)
        counts[group] += 1
        serious = [finding for finding in result.findings if finding.severity != "info"]
        if is_right(result, **expected):
            counts[f"right {group}"] += 1
            counts["alone"] += len(serious) == 1
        if not is_right(result, **expected) or len(serious) > 1:
            verdict = "also" if is_right(result, **expected) else "WRONG"
            print(
                verdict, label.relative_to(folder).with_suffix(""), *filter(None, expected.values())
            )
            for finding in serious:
                print(f"    {finding} {sorted({x.rule for x in finding.consequences})}")
    for run, delay in delays.items():
        print(f"{run}: {'MISSED' if delay is None else f'named {delay} steps after its onset'}")
    print(f"Faults named by a leading finding: {counts['right faults']} of {counts['faults']}")
    print(f"    and by no other beside it: {counts['alone']}")
    print(f"Healthy runs without a warning: {counts['right healthy']} of {counts['healthy']}")
    print(f"    with {counts['looks']} looks in their {counts['steps']} steps after step 25")
    named = [delay for delay in delays.values() if delay is not None]
    print(f"Faults that begin in mid-run, named: {len(named)} of {len(delays)}")
    if named:
        middle, mean = statistics.median(named), statistics.mean(named)
        print(f"    steps after the onset: median {middle:g}, mean {mean:.0f}, most {max(named)}")
    names_enough = counts["right faults"] + len(named) >= 0.9 * (counts["faults"] + len(delays))
    return bool(labels) and names_enough and counts["right healthy"] == counts["healthy"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("train", "score"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100])
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS)
    parser.add_argument("--only", default="", help="a pattern for the names of cases")
    given = parser.parse_args()
    if given.action == "score":
        sys.exit(not score(given.folder, given.frameworks or FRAMEWORKS, given.seeds, given.only))
    logging.disable(logging.WARNING)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for framework in given.frameworks or FRAMEWORKS[:-1]:
        train(given.folder, framework, given.seeds, given.only)


if __name__ == "__main__":
    main()
