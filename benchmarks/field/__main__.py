"""Runs programs with and without smhook, prints a table, and exits with 1 for a new fault."""

import argparse
import fnmatch
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.field import checks
from benchmarks.field.catalogue import Program, programs
from benchmarks.field.running import Bench, BrokenProgram

COLUMNS = [check.__name__ for check in checks.CHECKS]


def judge(bench: Bench, program: Program) -> tuple[list[str], dict[str, list[str]]]:
    """Its row of the table, and its faults."""
    try:
        evidence = bench.gather(program)
    except BrokenProgram as error:
        return [f"`{program.name}`", "", "", *["?"] * len(COLUMNS)], {"program": [str(error)]}
    faults, told = checks.faults(evidence), evidence.plain.ledgers[0]
    cells = {name: "**no**" if name in faults else "yes" for name in COLUMNS}
    if "validation" not in faults and not any(each["validations"] for each in told):
        cells["validation"] = "-"
    count = sum(len(each["losses"]) for each in told)
    size = f"{count} in {len(told)}" if len(told) > 1 else str(count)
    passed = str(len(evidence.verdict["passed"]))
    return [f"`{program.name}`", size, passed, *cells.values()], faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/field", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="programs, or patterns such as 'sb3_*'")
    add("--list", action="store_true", help="say what each program trains, and run none")
    add("--out", type=Path, default=Path("runs/field"), help="where runs and output are kept")
    add("--reuse", type=Path, help="an earlier --out, whose plain launches are used again")
    add("--environment", type=Path, default=Path(sys.prefix), help="use this venv's smhook")
    add("--jobs", type=int, default=2, help="programs at a time")
    options = parser.parse_args()

    known = {each.name: each for each in programs()}
    chosen = {}
    for pattern in options.names:
        if not (names := fnmatch.filter(known, pattern)):
            parser.error(f"no program matches {pattern!r}; see --list")
        chosen |= {name: known[name] for name in names}
    if options.list:
        print_header(["Program", "Trains"])
        for each in chosen.values():
            print_row([f"`{each.name}`", each.summary])
        return 0
    if not (options.environment / "bin/smhook").exists():
        parser.error(f"{options.environment} has no bin/smhook")

    bench = Bench(options.environment.resolve(), options.out.resolve(), options.reuse)
    print_header(["Program", "Length", "Rules passed", *map(str.capitalize, COLUMNS)])
    wrong = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda each: judge(bench, each), chosen.values())
        for name, (row, faults) in zip(chosen, results, strict=True):
            print_row(row)
            wrong |= {name: faults} if faults else {}
    print()
    for name, faults in wrong.items():
        for check, (first, *others) in faults.items():
            print(f"- `{name}`, {check}: {first}" + (f" (and {len(others)} more)" * bool(others)))
    right = len(chosen) - len(wrong)
    wordy = sum(list(faults) == ["lines"] for faults in wrong.values())
    print(f"\n{right} of {len(chosen)} are right; {right + wordy} if printed lines do not count.")
    return int(any(list(faults) != [chosen[name].misses] for name, faults in wrong.items()))


def print_header(cells: list[str]) -> None:
    print_row(cells)
    print("|---" * len(cells) + "|")


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
