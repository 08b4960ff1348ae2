"""What import-linter cannot see of the adapters."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ADAPTERS = sorted(path.name for path in ROOT.glob("smhook_*") if path.is_dir())
#: Python's own, and those that the adapter puts on the framework's objects.
NOT_THE_FRAMEWORKS = re.compile(r"_(fields|make|replace|asdict|getframe|private|smhook_\w+)")


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and not NOT_THE_FRAMEWORKS.fullmatch(name)


def nodes_of(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def names_defined_in(paths):
    for node in nodes_of(paths):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute):
            yield from [node.attr] if ast.unparse(node.value) == "self" else []


def names_used_in(path):
    for node in nodes_of([path]):
        if isinstance(node, ast.Attribute):
            yield from [] if ast.unparse(node.value) in ("self", "cls") else [node.attr]
        elif isinstance(node, ast.ImportFrom):
            yield from [*node.module.split("."), *(each.name for each in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", ".wrap")):
            yield from (str(x.value) for x in node.args if isinstance(x, ast.Constant))


@pytest.mark.parametrize("package", ADAPTERS)
def test_a_frameworks_private_names_are_in_one_file(package):
    files = [path for path in (ROOT / package).rglob("*.py") if path.name != "_private.py"]
    ours = set(
        names_defined_in([*files, ROOT / "smhook/hook.py", ROOT / "smhook/job/succession.py"])
    )
    used = {(x.name, name) for x in files for name in names_used_in(x)}
    found = {(file, name) for file, name in used if is_private(name) and name not in ours}
    assert files and found == set()
