"""Runs each sound training under smhook, and prints every warning or error that it draws."""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SMHOOK = [sys.executable, "-m", "smhook"]
TIMEOUT = 600
THEMES = {
    name: path.stem
    for path in sorted(HERE.glob("trainings/*.py"))
    for name in re.findall(r"^def (\w+)\(\):", path.read_text(), re.MULTILINE)
}


def alarms_of(name: str, seed: int, out: Path) -> list[dict] | None:
    """The warnings and errors, or None if the training failed or no rule could judge it."""
    paths = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    env = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": paths, "SEED": str(seed)}
    module = ["-m", "benchmarks.sound.train", THEMES[name], name]
    training = [*SMHOOK, "run", "--out-dir", str(out / name), *module]
    check = [*SMHOOK, "check", "--json", str(out / name)]
    with (out / f"{name}.log").open("w") as log:
        try:
            subprocess.run(training, stdout=log, stderr=log, env=env, timeout=TIMEOUT, check=True)
            verdict = subprocess.run(check, stdout=subprocess.PIPE, stderr=log, timeout=TIMEOUT)
        except subprocess.SubprocessError:
            return None
    if not verdict.stdout or verdict.returncode not in (0, 1):
        return None
    return [each for each in json.loads(verdict.stdout)["findings"] if each["severity"] != "info"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sound", description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs and their output")
    parser.add_argument("names", nargs="*", metavar="name", help="trainings (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    names = list(dict.fromkeys(options.names or THEMES))
    if unknown := [name for name in names if name not in THEMES]:
        parser.error(f"there is no training {', '.join(unknown)}")
    if any(options.out.glob("*")):
        parser.error(f"{options.out} is not empty")
    options.out.mkdir(parents=True, exist_ok=True)
    warned = failed = 0
    for name in names:
        alarms = alarms_of(name, options.seed, options.out)
        warned, failed = warned + bool(alarms), failed + (alarms is None)
        print(f"{name}:", "FAILED" if alarms is None else "warned" if alarms else "ok", flush=True)
        for alarm in alarms or []:
            print("  {severity} {rule} at step {step}: {message}".format(**alarm), flush=True)
    print(f"\n{warned} of {len(names)} warned")
    if failed:
        print(f"{failed} crashed or could not be judged; see the logs in {options.out}.")
    return int(bool(warned or failed))


if __name__ == "__main__":
    sys.exit(main())
