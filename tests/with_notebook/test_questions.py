"""docs/questions.md, cell by cell in a real kernel, and then its commands and its test."""

import re
import shlex
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests import docs
from tests.helpers import run_cli

PAGE = docs.ROOT / "docs/questions.md"
FIGURE = "application/vnd.plotly.v1+json"


@pytest.mark.long
def test_the_page_in_a_kernel(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    cells = [nbformat.v4.new_code_cell(each) for each in docs.snippets(PAGE)]
    cells.append(nbformat.v4.new_code_cell("trial.setup()['command']"))
    resources = {"metadata": {"path": str(tmp_path)}}
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=400, startup_timeout=300, resources=resources).execute()
    shown = {
        cell.source.splitlines()[-1]: output.data
        for cell in notebook.cells
        for output in cell.outputs
        if "data" in output
    }
    figures = [data[FIGURE]["data"] for line, data in shown.items() if ".plot(" in line]
    assert [[trace.get("name", trace["type"]) for trace in each] for each in figures][1:] == [
        ["gradient/Sequential_0.weight", "gradient/Sequential_2.weight"],
        ["max", "std", "mean", "min"],
        ["heatmap"],
    ]
    assert {trace["name"] for trace in figures[0]} == {"loss", "gradient_norm", "learning_rate"}
    assert "TRAIN steps 0 to 99" in shown["trial.report()"]["text/html"]
    assert "update ratio" in shown["trial.layers()"]["text/html"]
    assert "notebook" in shown["trial.setup()['command']"]["text/plain"]

    commands = re.findall(r"```sh\nsmhook (.*)\n```\n\n(?:```\n(.*))?", PAGE.read_text())
    assert len(commands) == 5
    for command, first_line in commands:
        result = run_cli(*shlex.split(command), cwd=tmp_path)
        assert result.returncode == command.startswith("diff"), result.stderr
        assert result.stdout.split()[: len(first_line.split())] == first_line.split()

    snippets = docs.snippets(PAGE)
    test = snippets[0] + snippets[-1]
    (tmp_path / "test_sound.py").write_text(test)
    (tmp_path / "test_broken.py").write_text(
        test.replace("train(tmp_path)", "train(tmp_path, lr=3)")
    )
    command = [sys.executable, "-m", "pytest", "-q", "test_sound.py", "test_broken.py"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=300
    ).stdout
    assert "1 failed, 1 passed" in output and "FAILED test_broken.py" in output
    assert "weight_update_ratio" in output and "Try:" in output
