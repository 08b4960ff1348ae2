"""Trains the zoo, and scores the default rules on it.

    python -m benchmarks.zoo train runs/zoo --seeds 100 101 --frameworks torch keras xgboost
    .venv-mxnet/bin/python -m benchmarks.zoo train runs/zoo --seeds 100 101 --frameworks mxnet
    python -m benchmarks.zoo score runs/zoo --seeds 100 101

Runs are kept, so that a change to a rule needs only `score`, which imports no framework.
"""

import argparse
import importlib
import json
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

from benchmarks.zoo.case import is_right
from smhook.rules import check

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
                label.write_text(json.dumps({"rule": case.rule, "layer": case.layer}))


def score(folder: Path, frameworks: list[str], seeds: list[int], only: str) -> bool:
    """Print each wrong verdict and the totals, and return whether the targets are met."""
    counts: Counter[str] = Counter()
    labels = [x for s in seeds for f in frameworks for x in (folder / str(s) / f).glob("*.json")]
    for label in sorted(x for x in labels if re.search(only, x.stem)):
        expected, result = json.loads(label.read_text()), check(label.with_suffix(""))
        group = "healthy" if expected["rule"] is None else "faults"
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
    print(f"Faults named by a leading finding: {counts['right faults']} of {counts['faults']}")
    print(f"    and by no other beside it: {counts['alone']}")
    print(f"Healthy runs without a warning: {counts['right healthy']} of {counts['healthy']}")
    names_enough = counts["right faults"] >= 0.9 * counts["faults"]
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
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for framework in given.frameworks or FRAMEWORKS[:-1]:
        train(given.folder, framework, given.seeds, given.only)


if __name__ == "__main__":
    main()
