"""Runs each case and its twin under smhook, and prints the leading findings and the score."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.silent.expected import RULES

CASES = Path(__file__).resolve().parent / "cases"
SMHOOK = [sys.executable, "-m", "smhook"]
OPTIONS = ["--audit"]
COLUMNS = ["rule", "severity", "layer", "step", "message"]
TIMEOUT = 600


class Outcome(NamedTuple):
    #: For a case: named, other or silent. For a twin: alarm or silent. For either: unjudged.
    word: str
    findings: list[dict[str, Any]]


def findings_of(name: str, is_twin: bool, out: Path) -> list[dict[str, Any]] | None:
    """The leading findings, or None if the script failed or no rule could judge it."""
    run = out / (f"{name}-fixed" if is_twin else name)
    script = [str(CASES / f"{name}.py"), *(["fixed"] if is_twin else [])]
    with run.with_suffix(".log").open("w") as log:
        try:
            training = [*SMHOOK, "run", *OPTIONS, "--out-dir", str(run), *script]
            subprocess.run(training, stdout=log, stderr=log, timeout=TIMEOUT)
            check = [*SMHOOK, "check", "--json", str(run)]
            verdict = subprocess.run(check, stdout=subprocess.PIPE, stderr=log, timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            return None
    has_ended = "RESULT " in run.with_suffix(".log").read_text()
    if not (has_ended and verdict.stdout and verdict.returncode in (0, 1)):
        return None
    return json.loads(verdict.stdout)["findings"]


def judge(name: str, is_twin: bool, out: Path) -> Outcome:
    findings = findings_of(name, is_twin, out)
    if findings is None:
        return Outcome("unjudged", [])
    alarms = {each["rule"] for each in findings if each["severity"] != "info"}
    if not alarms:
        return Outcome("silent", findings)
    if is_twin:
        return Outcome("alarm", findings)
    return Outcome("named" if alarms.intersection(RULES[name]) else "other", findings)


def print_row(cells: list[Any]) -> None:
    texts = ["" if cell is None else " ".join(str(cell).split()) for cell in cells]
    print("|", " | ".join(text.replace("|", r"\|") for text in texts), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.silent", description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs and their output")
    parser.add_argument("names", nargs="*", metavar="name", help="cases to run (default: all)")
    parser.add_argument("--jobs", type=int, default=2, help="scripts at a time")
    options = parser.parse_args()
    names = list(dict.fromkeys(options.names or RULES))
    if unknown := [name for name in names if name not in RULES]:
        parser.error(f"there is no case {', '.join(unknown)}")
    if any(options.out.glob("*")):
        parser.error(f"{options.out} is not empty")
    options.out.mkdir(parents=True, exist_ok=True)

    header = ["Case", "Outcome", *map(str.capitalize, COLUMNS)]
    print_row(header)
    print_row(["---"] * len(header))
    runs = [(name, is_twin) for name in names for is_twin in (False, True)]
    cases: list[str] = []
    twins: list[str] = []
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(lambda run: judge(*run, options.out), runs)
        for (name, is_twin), (word, findings) in zip(runs, outcomes, strict=True):
            (twins if is_twin else cases).append(word)
            for finding in findings or [{}]:
                print_row([f"`{name}`" + " fixed" * is_twin, word, *map(finding.get, COLUMNS)])
    print(
        f"\nOf {len(cases)} cases, {cases.count('named')} are named, {cases.count('other')} have "
        f"only other errors or warnings, and {cases.count('silent')} have none."
        f"\nOf {len(twins)} twins, {twins.count('alarm')} have an error or a warning."
    )
    if unjudged := (cases + twins).count("unjudged"):
        print(f"{unjudged} runs failed or could not be judged; see the logs in {options.out}.")
    return int(bool(unjudged))


if __name__ == "__main__":
    sys.exit(main())
