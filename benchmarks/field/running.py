"""Running one program with and without smhook."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.field.catalogue import Program
from benchmarks.field.checks import Evidence, Launch

TIMEOUT = 900
RECORDED = Path(__file__).resolve().with_name("recorded.py")

_REPEATABLE = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "TF_NUM_INTEROP_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_NO_PROGRESS_BARS = {
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}
_KEPT_TO_THIS_MACHINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


class BrokenProgram(Exception):
    """It fails without smhook."""


@dataclass(frozen=True)
class Bench:
    #: The virtual environment whose libraries and smhook are used.
    environment: Path
    out: Path
    #: An earlier `out`, whose plain launches stand for programs that have not changed since.
    reuse: Path | None = None

    def gather(self, program: Program) -> Evidence:
        plain = self.plain(program)
        folder = self.out / program.name / "hooked"
        command = ["smhook", "run", "--audit", "--out-dir", "run", *program.arguments()]
        hooked = self._launch(command, folder)
        reader = [self.environment / "bin/python", RECORDED, "run"]
        read = subprocess.run(reader, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
        (folder / "recorded.json").write_text(read.stdout or read.stderr)
        if read.returncode:
            return Evidence(plain, hooked, [], {"findings": [], "passed": []})
        return Evidence(plain, hooked, **json.loads(read.stdout))

    def plain(self, program: Program) -> Launch:
        if self.reuse:
            stamp = self.reuse / program.name / "plain/digest"
            if stamp.exists() and stamp.read_text() == program.digest:
                return _launch_in(stamp.parent, 0)
        folder = self.out / program.name / "plain"
        launch = self._launch(["python", *program.arguments()], folder)
        if launch.status or not launch.ledgers:
            raise BrokenProgram(f"it fails without smhook; see {folder / 'output.txt'}")
        (folder / "digest").write_text(program.digest)
        return launch

    def _launch(self, command: list[str], folder: Path) -> Launch:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with open(folder / "output.txt", "w") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=self.variables(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            process.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
        return _launch_in(folder, process.wait())

    def variables(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SMHOOK_")}
        path = {"PATH": f"{self.environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        return inherited | path | _REPEATABLE | _NO_PROGRESS_BARS | _KEPT_TO_THIS_MACHINE


def _launch_in(folder: Path, status: int) -> Launch:
    ledgers = [json.loads(path.read_text()) for path in sorted(folder.glob("ledger-*.json"))]
    return Launch(status, (folder / "output.txt").read_text(errors="replace"), ledgers)
