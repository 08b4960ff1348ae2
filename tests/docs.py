"""Running the manual's snippets. A page's ```python blocks run in order, in one process."""

import pathlib
import re

from tests.helpers import run_python

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def needs_mxnet(snippet):
    return "mxnet" in snippet or "smhook_mx" in snippet


def scripts(with_mxnet):
    """Each page's code, by the page's name: MXNet's part of it, or the rest."""
    found = {}
    for page in (each for each in PAGES if each.stem != "jax"):  # which tests/smhook_jax runs
        is_mxnet_page = page.stem == "mxnet"
        chosen = [x for x in snippets(page) if (is_mxnet_page or needs_mxnet(x)) == with_mxnet]
        if chosen:
            found[page.name] = "\n".join(chosen)
    return found


def assert_runs(script, folder):
    (folder / "page.py").write_text(script)
    result = run_python("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=folder)
    assert result.returncode == 0, result.stderr
    assert "failed:" not in result.stderr, result.stderr
