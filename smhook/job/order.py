"""What `smhook run` tells the script's processes, and what they report back."""

import json
import os
import secrets
from dataclasses import asdict, dataclass
from typing import Any

#: startup/sitecustomize.py reads it too, without importing this module.
VARIABLE = "_SMHOOK_RUN"
ADAPTERS = "smhook.adapters"


@dataclass(frozen=True)
class Order:
    #: The hook's arguments.
    arguments: dict[str, Any]
    #: The top-level modules that have an adapter.
    frameworks: list[str]
    #: The script's first process, which prints the verdict, and the folder that it started in.
    pid: int
    folder: str
    #: A folder in which each process leaves a file for each hook that it saw.
    reports: str

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def current(cls) -> "Order":
        return cls(**json.loads(os.environ[VARIABLE]))


def report(folder: str, out_dir: str, is_own: bool) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with open(os.path.join(folder, secrets.token_hex(8)), "w") as file:
        json.dump([out_dir, is_own], file)


def take_reports(folder: str) -> dict[str, bool]:
    """Each run that a hook was made for, and whether the script made that hook itself."""
    runs: dict[str, bool] = {}
    if os.path.isdir(folder):
        for entry in list(os.scandir(folder)):
            with open(entry.path) as file:
                out_dir, is_own = json.loads(file.read() or '["", false]')
            os.remove(entry.path)
            runs[out_dir] = is_own or runs.get(out_dir, False)
        os.rmdir(folder)
    return {out_dir: runs[out_dir] for out_dir in sorted(runs) if out_dir}
