"""Run one training and one analysis script under smdebug and, imports changed, under smhook.

    python benchmarks/migration/compare.py --smdebug-python "$(benchmarks/make-smdebug-env)"

Whole tensors must agree bit for bit, in dtype and shape too. Reductions, which each library
computes in its own way, must agree to a relative 1e-5. Two differences are expected, and
checked: smhook adds the step's `loss`, equal to the loss module's output, and gives a number from
`save_scalar` the shape () where smdebug gave (1,). The exit status is 1 for any other.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
IMPORT_LINE = re.compile(r"^(import|from) smdebug\S*", re.MULTILINE)


def migrated(script):
    return IMPORT_LINE.sub(
        lambda x: x[0].replace("smdebug.pytorch", "smhook_torch").replace("smdebug", "smhook"),
        script,
    )


def run(python, folder, script, *arguments, change=str):
    (folder / script).write_text(change((HERE / script).read_text()))
    # smdebug imports boto3. Nothing here uses S3, and nothing should look for it.
    offline = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    command = [python, folder / script, *(folder / each for each in arguments)]
    result = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{script} failed under {python}:\n{result.stderr}")


def results(folder, name):
    with np.load(folder / name) as file:
        return dict(file)


def as_smhook_stores(found):
    """smdebug's results, with the two expected differences."""
    numbers = {key: x.reshape(()) for key, x in found.items() if key.startswith("value scalar/")}
    module = "CrossEntropyLoss_output_0"
    added = {key.replace(module, "loss"): x for key, x in found.items() if module in key}
    lists = {key: np.array(sorted([*found[key], "loss"])) for key in ("names", "names in losses")}
    return found | numbers | added | lists


def agrees(key, a, b):
    if key.startswith("reduction"):
        return np.allclose(a, b, rtol=1e-5, atol=1e-7)
    return np.array_equal(a, b) and (a.dtype == b.dtype or not key.startswith("value"))


def report(title, expected, got):
    faults = [f"only under smdebug: {key}" for key in expected.keys() - got.keys()]
    faults += [f"only under smhook: {key}" for key in got.keys() - expected.keys()]
    for key in expected.keys() & got.keys():
        if not agrees(key, expected[key], got[key]):
            faults.append(f"{key}: {expected[key]!r} against {got[key]!r}")
    tensors, reductions = (sum(x.startswith(y) for x in expected) for y in ("value", "reduction"))
    print(
        f"{title}: {len(expected['names'])} names, {len(expected['steps GLOBAL'])} steps, "
        f"{tensors} tensors, {reductions} reductions; {len(faults)} differences"
    )
    for fault in sorted(faults)[:20]:
        print(" ", fault)
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--smdebug-python", required=True, help="a Python that has smdebug")
    smdebug_python = parser.parse_args().smdebug_python
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(smdebug_python, folder, "train.py", "old")
        run(smdebug_python, folder, "analyse.py", "old", "old.npz")
        run(sys.executable, folder, "train.py", "new", change=migrated)
        run(sys.executable, folder, "analyse.py", "new", "new.npz", change=migrated)
        run(sys.executable, folder, "analyse.py", "old", "reread.npz", change=migrated)
        expected = results(folder, "old.npz")
        verdicts = [
            report(
                "Trained and read by smhook, with its `loss`",
                as_smhook_stores(expected),
                results(folder, "new.npz"),
            ),
            report("smdebug's run read by smhook", expected, results(folder, "reread.npz")),
        ]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
