"""What `smhook run` tells the script's processes, and what they report back."""

import contextlib
import json
import os
import secrets
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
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
    #: The script's first process, or its parent, which prints the verdict; and where it started.
    pid: int
    folder: str
    #: A folder in which each process leaves a file for each thing that it reports.
    reports: str

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def current(cls) -> "Order":
        return cls(**json.loads(os.environ[VARIABLE]))


def report(folder: str, kind: str, text: str = "") -> None:
    """Of a "run", a run that is the script's "own", a finding that was "shown", or the "limit"."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with open(os.path.join(folder, secrets.token_hex(8)), "w") as file:
        json.dump([kind, text], file)


def read_reports(folder: str) -> defaultdict[str, set[str]]:
    """The texts, by kind."""
    reports = defaultdict(set)
    for path in Path(folder).glob("*"):
        with contextlib.suppress(ValueError):  # it is being written
            kind, text = json.loads(path.read_text())
            reports[kind].add(text)
    return reports
