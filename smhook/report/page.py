"""The page of some runs: its text, made here, and the data from which its script draws."""

import functools
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from smhook._messages import human_bytes, install_hint, printable, strict_json
from smhook._version import __version__
from smhook.exceptions import SMHookError
from smhook.reader import setup
from smhook.reader.summary import status_text
from smhook.reader.trial import Trial
from smhook.report import evidence, numbers, overview
from smhook.report.histories import Progress
from smhook.report.plots import Plots
from smhook.report.watched import Training, Watched

try:
    import jinja2
    from plotly.offline import get_plotlyjs
except ImportError as error:
    raise SMHookError(install_hint(error.name or "plotly", "report")) from None

#: The parts that are HTML, by the id of their element; and those with an item for each training.
TEXTS = ("verdict", "findings", "phases", "recording")
_OF_EACH = ("label", "axis", "marks", "charts", "curves", "maps", "bars", "time", "histories")
_TENSOR_COLUMNS = ("name", "kind", "layer", "dtype", "shape", "stored", "steps")


def render(trials: Sequence[Trial], progress: Progress = iter) -> str:
    """The one file that works offline."""
    runs = [Watched(trial) for trial in trials]
    for run in runs:
        run.look()
    parts = Page(runs).parts(progress)
    data = {name: part for name, part in parts.items() if name not in TEXTS}
    return template("report.html").render(parts=parts, data=to_json(data), is_live=False)


class Page:
    """A training that has not changed since the last call is not read again."""

    def __init__(
        self, runs: Sequence[Watched], training: int | None = None, is_live: bool = False
    ) -> None:
        self._runs = runs
        self._training = training
        self._is_live = is_live
        self._plots: dict[tuple[str, str], Plots] = {}
        self._described: dict[Training, dict[str, Any]] = {}
        self._made_from: object = None
        self._parts: dict[str, Any] = {}

    def parts(self, progress: Progress = iter) -> dict[str, Any]:
        made_from = [(list(run.trainings.values()), run.damage) for run in self._runs]
        if made_from != self._made_from:
            self._parts, self._made_from = self._make(progress), made_from
        return self._parts

    def _make(self, progress: Progress) -> dict[str, Any]:
        covered = [overview.covered(run, self._training) for run in self._runs]
        plotted = [overview.plotted(each) for each in covered]
        self._describe([x for each in plotted for x in each], progress)
        names = overview.short_names([run.trial.path for run in self._runs])
        runs: list[dict[str, Any]] = []
        series: list[dict[str, Any]] = []
        for run, name, trainings, some in zip(self._runs, names, covered, plotted, strict=True):
            for data in (self._described[each] for each in some):
                label = [name] * (len(names) > 1 or len(some) == 1)
                label += [f"training {data['training']}"] * (len(some) > 1)
                more = {"label": ", ".join(label), "marks": list(map(_mark, data["findings"]))}
                series.append(data | more | {"index": len(series)})
            runs.append({"name": name} | overview.overview(run, trainings, series[-len(some) :]))
        differing = setup.changes([each["setup"] for each in series])
        shared = {"is_live": self._is_live, "series": series, "changes": differing}
        texts = template("texts.html").make_module(shared)
        tensors = {x["name"]: x for each in series for x in each["tensors"]}
        return {
            **{name: str(getattr(texts, name)(runs)) for name in TEXTS},
            **{name: [each[name] for each in series] for name in _OF_EACH},
            "title": f"smhook: {', '.join(names)}",
            "columns": numbers.COLUMNS,
            "tensors": [[each[key] for key in _TENSOR_COLUMNS] for each in tensors.values()],
        }

    def _describe(self, trainings: Sequence[Training], progress: Progress) -> None:
        share, described = 1 / len(trainings), {}
        for each in trainings:
            plots = self._plots.setdefault((each.trial.path, each.trial._run.name), Plots())
            known, findings = self._described.get(each), each.verdict.findings
            data = known or plots.describe(each.trial, findings, share, progress)
            described[each] = data | {
                "status": each.status,
                "status_text": status_text(each.status),
            }
        self._described = described


def _mark(finding: Mapping[str, Any]) -> dict[str, Any]:
    return {key: finding[key] for key in ("rule", "severity", "at", "layer", "tensor", "plot")}


def to_json(data: Any) -> str:
    """JSON in which no name can close the script element that holds it."""
    return json.dumps(strict_json(data), separators=(",", ":")).replace("<", "\\u003c")


def plotly_script() -> str:
    return str(get_plotlyjs())


def template(name: str) -> jinja2.Template:
    return _templates().get_template(name)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        trim_blocks=True,
    )
    templates.filters["bytes"] = human_bytes
    templates.globals.update(
        asset=_asset, plotly=plotly_script, version=__version__, statistics=evidence.COLUMNS
    )
    return templates


def _asset(name: str) -> str:
    return (resources.files("smhook.report") / "assets" / name).read_text(encoding="utf-8")
