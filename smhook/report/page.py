"""The report's one file."""

import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from smhook._messages import install_hint, printable, strict_json
from smhook._version import __version__
from smhook.exceptions import SMHookError
from smhook.reader.trial import Trial
from smhook.report import content, histories

try:
    import jinja2
    from plotly.offline import get_plotlyjs
except ImportError as error:
    raise SMHookError(install_hint(error.name or "plotly", "report")) from None


def render(trials: Sequence[Trial], progress: histories.Progress = iter) -> str:
    runs = [content.describe(trial, 1 / len(trials), progress) for trial in trials]
    if len({run["name"] for run in runs}) < len(runs):
        for run in runs:
            run["name"] = run["path"]
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters["printable"] = printable
    return templates.from_string(_asset("report.html")).render(
        runs=runs,
        version=__version__,
        style=_asset("report.css"),
        script=_asset("report.js"),
        plotly=get_plotlyjs(),
        data=_script_safe({"columns": histories.COLUMNS, "runs": runs}),
    )


def _asset(name: str) -> str:
    return (resources.files("smhook.report") / "assets" / name).read_text(encoding="utf-8")


def _script_safe(data: Any) -> str:
    """JSON in which no name can close the script element that holds it."""
    return json.dumps(strict_json(data), separators=(",", ":")).replace("<", "\\u003c")
