"""The programs, found without importing their libraries."""

import ast
import hashlib
import socket
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "programs"


@dataclass(frozen=True)
class Program:
    name: str
    summary: str
    script: Path
    ranks: int
    #: The check that smhook is known to fail, for a reason in docs/field.md.
    misses: str | None
    #: Changes with any source that the program runs.
    digest: str

    def arguments(self) -> list[str]:
        """What follows `python`, or `smhook run`."""
        if self.ranks == 1:
            return [str(self.script), self.name]
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}", *meeting]
        return [*launcher, str(self.script), self.name]


def programs() -> list[Program]:
    return [each for script in sorted(FOLDER.glob("with_*.py")) for each in programs_of(script)]


def programs_of(script: Path) -> list[Program]:
    body = ast.parse(script.read_text()).body
    marked = {node: options for node in body if (options := _options(node)) is not None}
    shared = [node for node in body if node not in marked]
    found = []
    for node, options in marked.items():
        digest = hashlib.sha256("".join(map(ast.unparse, [*shared, node])).encode())
        for helper in _helpers(shared):
            digest.update(helper.read_bytes())
        summary = ast.get_docstring(node).splitlines()[0].rstrip(".")
        ranks, misses = options.get("ranks", 1), options.get("misses")
        found.append(Program(node.name, summary, script, ranks, misses, digest.hexdigest()))
    return found


def _options(node: ast.stmt) -> dict | None:
    """Those of its `@program`, if it has one."""
    for decorator in getattr(node, "decorator_list", []):
        if ast.unparse(getattr(decorator, "func", decorator)) == "program":
            return {x.arg: ast.literal_eval(x.value) for x in getattr(decorator, "keywords", [])}
    return None


def _helpers(statements: list[ast.stmt]) -> list[Path]:
    modules = [x.module for x in statements if isinstance(x, ast.ImportFrom)]
    return [path for name in modules if (path := FOLDER / f"{name}.py").exists()]
