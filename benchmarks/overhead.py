"""What recording a PyTorch job costs, beside smdebug, tensorboardX and wandb.

    python benchmarks/overhead.py                      the cases that have a peer
    python benchmarks/overhead.py read limits          opening a long run; the machine's limits
    python benchmarks/overhead.py mlp gpt              each tool's defaults, on short steps
    python benchmarks/overhead.py resnet18 distilgpt2  the default hook, on long steps
    python benchmarks/overhead.py floors               the least that those four could cost
    python benchmarks/overhead.py cuda                 the default hook, on a GPU

A figure is the median of --runs. It exits with 1 if a target is missed.
Each tool runs in a process of its own, with one compute thread. Run nothing else meanwhile.
wandb must be installed; smdebug gets an environment of its own.
"""

import argparse
import importlib.util
import json
import math
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

HERE = pathlib.Path(__file__).resolve().parent
MISSED = ", missed"
TOOLS = ("smhook", "smdebug", "tensorboardX", "wandb")

#: By tool, then case.
Results = dict[str, dict[str, dict[str, float]]]


class Case(NamedTuple):
    title: str
    #: How many times less than smdebug's smhook's cost should be.
    target: float
    #: The arguments of `measure.added` for each tool. A slow tool needs fewer steps.
    runs: dict[str, tuple[object, ...]]


def _case(title: str, target: float, model: str, saves: str, **sizes: tuple[int, int]) -> Case:
    runs = {tool: ("added", model, saves, *size) for tool, size in sizes.items()}
    return Case(f"{model}, {title}", target, runs)


PEERS = {
    "small-nothing": _case(
        "a step that saves nothing", 15, "small", "nothing", smhook=(100, 61), smdebug=(100, 9)
    ),
    "small-loss": _case(
        *("loss on every step", 20, "small", "loss"),
        smhook=(100, 61),
        smdebug=(100, 9),
        tensorboardX=(200, 5),
        wandb=(200, 5),
    ),
    "small-statistics": _case(
        *("statistics on every step", 100, "small", "statistics"),
        smhook=(100, 15),
        smdebug=(6, 5),
        tensorboardX=(10, 3),
        wandb=(10, 3),
    ),
    "small-tensors": _case(
        "whole tensors on every step", 20, "small", "tensors", smhook=(100, 15), smdebug=(20, 5)
    ),
    "wide-statistics": _case(
        *("statistics on every step", 12, "wide", "statistics"),
        smhook=(10, 15),
        smdebug=(6, 7),
        tensorboardX=(6, 3),
        wandb=(4, 2),
    ),
    "wide-tensors": _case(
        "whole tensors on every step", 2.5, "wide", "tensors", smhook=(12, 3), smdebug=(12, 3)
    ),
}
READ = Case("open 10,000 steps and read the loss", 50, dict.fromkeys(TOOLS[:2], ("reading",)))


def _by_default(model: str, steps: int, turn: int, route: str, target: float, *peers: str) -> Case:
    """Its target is the most that smhook may add, as a share of a step."""
    run = ("by_default", model, steps, turn, route)
    title = model if route in ("host", "cuda") else f"{model}, by the {route}'s route"
    return Case(title, target, dict.fromkeys(("smhook", *peers), run))


DEFAULTS = {
    "mlp": _by_default("mlp", 500, 5, "host", 0.10, "smdebug", "wandb"),
    "gpt": _by_default("gpt", 500, 5, "host", 0.04, "smdebug", "wandb"),
    "mlp-route": _by_default("mlp", 500, 5, "accelerator", math.inf),
    "gpt-route": _by_default("gpt", 500, 5, "accelerator", math.inf),
    "resnet18": _by_default("resnet18", 100, 1, "host", 0.01),
    "distilgpt2": _by_default("distilgpt2", 100, 1, "host", 0.01),
    "resnet18-cuda": _by_default("resnet18-cuda", 1000, 25, "cuda", 0.03),
    "gpt2-cuda": _by_default("gpt2-cuda", 200, 25, "cuda", 0.01),
}
RUNS = {
    **{name: case.runs for name, case in {**PEERS, "read": READ, **DEFAULTS}.items()},
    "limits": {"smhook": ("limits",)},
    "floors": {"smhook": ("floors", "mlp", "gpt", "resnet18", "distilgpt2")},
}


def run_tool(tool: str, cases: list[str], clock: str) -> dict[str, dict[str, float]] | None:
    """None if it fails, which should not cost the other tools' figures."""
    requests = {case: RUNS[case][tool] for case in cases if tool in RUNS[case]}
    if not requests:
        return {}
    print(f"timing {tool}", file=sys.stderr)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parent))),
        "OMP_NUM_THREADS": "1",
        # smdebug imports boto3, which must find no real account.
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_EC2_METADATA_DISABLED": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    if requests.keys() <= {*DEFAULTS, "floors"}:
        # Two copies share one heap. Each time glibc trims it, either may pay to fault it in again.
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
    python = sys.executable
    if tool == "smdebug":
        maker = [str(HERE / "make-smdebug-env")]
        python = subprocess.check_output(maker, text=True, env=environment | {"PYTHON": python})
    with tempfile.TemporaryDirectory() as folder:
        result = pathlib.Path(folder, "result.json")
        command = [python.strip(), "-m", "torch_overhead.measure", tool, clock]
        command += [json.dumps(requests), str(result)]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            print(f"{tool} failed:\n{process.stderr[-4000:]}", file=sys.stderr)
            return None
        return json.loads(result.read_text())


def at_one_speed(results: Results) -> None:
    """Scale each case's times to one plain step: a shared machine's speed drifts by half."""
    for name in (*PEERS, *DEFAULTS):
        found = [figures[name] for figures in results.values() if name in figures]
        plain = statistics.median(each["plain"] for each in found) if found else 0.0
        for each in found:
            each.update(plain=plain, added=each["added"] * plain / each["plain"])


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if abs(seconds) < 1 else f"{seconds:.3g} s"


def comparison(results: Results, name: str, case: Case) -> list[str]:
    found = {tool: results[tool][name] for tool in results if name in results[tool]}
    plain = next((ms(each["plain"]) for each in found.values() if "plain" in each), "")
    cells = [
        ms(found[tool]["added"]) + (f", {found[tool]['files']} files" if name == "read" else "")
        if tool in found
        else ""
        for tool in TOOLS
    ]
    ratio, verdict = "", f"{case.target:g}x"
    if "smhook" in found and "smdebug" in found:
        ours, theirs = found["smhook"]["added"], found["smdebug"]["added"]
        ratio = f"{theirs / ours:.1f}x" if ours > 0 else "below the noise"
        verdict += MISSED * (ours * case.target > theirs)
    return [case.title, plain, *cells, ratio, verdict]


def shares(results: Results, name: str, case: Case) -> list[str]:
    found = {tool: results[tool][name] for tool in results if name in results[tool]}
    share = {tool: each["added"] / each["plain"] for tool, each in found.items()}
    cells = [f"{share[tool]:+.1%}" if tool in share else "" for tool in TOOLS]
    target = f"{case.target:.0%}" if case.target < math.inf else ""
    plain = next((ms(each["plain"]) for each in found.values()), "")
    return [case.title, plain, *cells, target + MISSED * (share.get("smhook", 0) > case.target)]


def medians(runs: list[Results]) -> Results:
    return {
        tool: {
            name: {key: statistics.median(x[tool][name][key] for x in runs) for key in figures}
            for name, figures in cases.items()
        }
        for tool, cases in runs[0].items()
    }


def print_table(header: list[str], rows: list[list[str]]) -> None:
    if rows:
        for row in (header, ["---"] * len(header), *rows):
            print("| " + " | ".join(row) + " |")
        print()


def report(results: Results, cases: list[str]) -> bool:
    """Returns whether any target was missed."""
    compared = {**PEERS, "read": READ}
    ratios = [comparison(results, name, compared[name]) for name in cases if name in compared]
    print_table(["Case", "Plain step", *TOOLS, "Less than smdebug", "Target"], ratios)
    added = [shares(results, name, DEFAULTS[name]) for name in cases if name in DEFAULTS]
    print_table(["With no settings", "Plain step", *TOOLS, "Target"], added)
    ours = results.get("smhook", {})
    floors = [[name, f"{share:.1%}"] for name, share in ours.get("floors", {}).items()]
    print_table(["With no hook", "The gradients' norms alone"], floors)
    if limits := ours.get("limits"):
        costs = [
            ("The pause for one whole save", limits["pause"], "copy"),
            ("The same with rules=False", limits["pause alone"], "copy"),
        ]
        if "wide-statistics" in ours:
            costs.append(("Statistics", ours["wide-statistics"]["added"], "read"))
        if "wide-tensors" in ours:
            costs.append(("Whole tensors, until written", ours["wide-tensors"]["added"], "copy"))
        print_table(
            ["wide (84 MB a step)", "Time", "Limit", "Times the limit"],
            [
                [
                    title,
                    ms(cost),
                    f"one {limit}: {ms(limits[limit])}",
                    f"{cost / limits[limit]:.1f}",
                ]
                for title, cost, limit in costs
            ],
        )
    return any(row[-1].endswith(MISSED) for row in (*ratios, *added))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all, cuda, {', '.join(RUNS)}")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument(
        "--clock", choices=("wall", "cpu"), default="wall", help="cpu, on a busy machine"
    )
    parser.add_argument("--json", action="store_true", help="also print each run's figures")
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    on_cuda = [name for name in RUNS if name.endswith("-cuda")]
    groups = {"cuda": on_cuda, "all": [name for name in RUNS if name not in on_cuda]}
    cases = [x for name in options.cases or [*PEERS, "limits"] for x in groups.get(name, [name])]
    if unknown := set(cases) - RUNS.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}. Choose from {', '.join(RUNS)}.")
    needs_wandb = "wandb" in options.tools and any("wandb" in RUNS[case] for case in cases)
    if needs_wandb and importlib.util.find_spec("wandb") is None:
        parser.error("wandb is not installed: pip install wandb, or leave it out of --tools.")
    runs = []
    for _ in range(options.runs):
        outcomes = {tool: run_tool(tool, cases, options.clock) for tool in options.tools}
        runs.append({tool: figures for tool, figures in outcomes.items() if figures is not None})
        at_one_speed(runs[-1])
        if len(runs[-1]) < len(outcomes):
            report(runs[-1], cases)
            sys.exit(1)
    if options.json:
        print(json.dumps(runs, indent=2))
    sys.exit(report(medians(runs), cases))


if __name__ == "__main__":
    main()
