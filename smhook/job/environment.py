"""What a start records of its surroundings: command, code, libraries and hardware.

All of it is read from memory and from small files. No process is started, nothing is imported,
and neither a variable of the environment nor a git remote is stored.
"""

import contextlib
import functools
import glob
import os
import platform
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

import psutil

from smhook._redaction import redacted
from smhook.job.command import stored_command

_MOST_FILES, _MOST_BYTES = 100, 1 << 20
_INSTALLED = ("site-packages", "dist-packages")


def describe(runtime: Mapping[str, object]) -> dict[str, Any]:
    """`runtime` is what the adapter knows of its devices."""
    loaded = sys.modules.copy()
    modules = {
        name: _attributes(module)
        for name, module in loaded.items()
        if "." not in name and name not in sys.stdlib_module_names
    }
    is_notebook = "ipykernel" in modules
    script = None if is_notebook else modules.get("__main__", {}).get("__file__")
    folder = Path(os.path.abspath(script)).parent if script and _is_own(script) else Path.cwd()
    root = next((x for x in (folder, *folder.parents) if os.path.exists(x / ".git")), folder)
    return {
        "command": ["notebook"] if is_notebook else stored_command(sys.argv),
        "git": _git(root),
        "files": dict(_checksums(root, modules, loaded)),
        "versions": {"python": platform.python_version(), **dict(sorted(_versions(modules)))},
        "runtime": {**_machine(), **runtime},
    }


def _git(root: Path) -> dict[str, str]:
    own = root / ".git"
    if link := _read(own):  # a worktree or a submodule
        own = root / link.removeprefix("gitdir: ")
    shared, head = own / _read(own / "commondir"), _read(own / "HEAD")
    if not head.startswith("ref: refs/"):
        return {"commit": head} if head.isalnum() else {}
    ref = head.removeprefix("ref: ")
    commit = _read(shared / ref) or next(
        (x.split()[0] for x in _read(shared / "packed-refs").splitlines() if x.endswith(f" {ref}")),
        "",
    )
    branch = redacted(ref.removeprefix("refs/heads/"))
    return {"commit": commit, "branch": branch} if commit.isalnum() else {}


def _checksums(
    root: Path, packages: Mapping[str, Mapping[str, Any]], loaded: Mapping[str, object]
) -> Iterator[tuple[str, str]]:
    """Of the project's own imported files. A commit says nothing of edits made since."""
    own = {k for k, x in packages.items() if _is_own(x.get("__file__") or "") and k[:6] != "smhook"}
    files = (
        _attributes(x).get("__file__") for k, x in loaded.items() if k.partition(".")[0] in own
    )
    prefix = os.path.join(root, "")
    paths = [x for x in files if _is_own(x) and x.startswith(prefix) and x.endswith(".py")]
    for path in paths[:_MOST_FILES]:
        yield path.removeprefix(prefix), f"{zlib.crc32(_read(Path(path)).encode()):08x}"


def _is_own(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and not any(folder in path for folder in _INSTALLED)


def _attributes(module: object) -> Mapping[str, Any]:
    """Past the module's own `__getattribute__`, which may import it or warn."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _versions(modules: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """Of the libraries that are imported. Some make their `__version__` only when asked."""
    installed = _installed(tuple(x for x in sys.path if str(x).endswith(_INSTALLED)))
    for name, module in modules.items():
        if not name.startswith("_"):
            version = module.get("__version__") or installed.get(name.lower())
            if isinstance(version, str):
                yield name, version[:40]


@functools.cache
def _installed(folders: tuple[str, ...]) -> dict[str, str]:
    """From the folders' names, since `importlib.metadata` would parse a long file for each."""
    names = (x for folder in reversed(folders) for x in glob.glob("*.dist-info", root_dir=folder))
    parts = (name.removesuffix(".dist-info").partition("-") for name in names)
    return {name.lower(): version for name, _, version in parts}


@functools.cache
def _machine() -> dict[str, object]:
    gpus = [_field(x, "Model") for x in glob.glob("/proc/driver/nvidia/gpus/*/information")]
    found = {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _field("/proc/cpuinfo", "model name"),
        "cores": os.cpu_count(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "gpus": ", ".join(f"{gpus.count(x)} x {x}" for x in sorted(set(gpus))),
        "driver": _read(Path("/sys/module/nvidia/version")),
    }
    return {key: value for key, value in found.items() if value}


def _field(path: str, name: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as lines:
        return next((x.partition(":")[2].strip() for x in lines if x.startswith(name)), "")
    return ""


def _read(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError), path.open(errors="replace") as file:
        return file.read(_MOST_BYTES).strip()
    return ""
