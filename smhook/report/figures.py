"""What a notebook shows of a trial: plotly figures, and the whole report in a frame."""

import html
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook._messages import install_hint, nearest, printable
from smhook.config import checks
from smhook.exceptions import SMHookError, TensorUnavailable
from smhook.reader.tensor import Tensor
from smhook.reader.trial import Trial
from smhook.report.axis import Axis
from smhook.report.curves import CHARTED, charts, points_of, scalar_names
from smhook.report.page import render
from smhook.values import statistics
from smhook.values.histograms import BINS
from smhook.values.info import Kind
from smhook.values.names import LEARNING_RATE

try:
    from plotly import graph_objects, subplots
except ImportError:
    raise SMHookError(install_hint("plotly", "report")) from None

_MOST_POINTS, _MOST_CHARTS, _MOST_HISTOGRAMS = 2000, 12, 200
_CHART_HEIGHT = 260
_HISTOGRAM = "histogram"

#: A line's label, its tensor and its statistic.
_Line = tuple[str, str, str]


@dataclass(frozen=True, repr=False)
class Report:
    """The page that `smhook report` writes."""

    html: str
    height: int

    def _repr_html_(self) -> str:
        size = f'width="100%" height="{self.height}" style="border:0"'
        return f'<iframe sandbox="allow-scripts" {size} srcdoc="{html.escape(self.html)}"></iframe>'


def report(trial: Trial, height: int) -> Report:
    trial.refresh()
    return Report(render([trial]), checks.whole_number("height", height, 1))


def plot_trial(trial: Trial, regex: str | Sequence[str] | None) -> Any:
    infos, patterns = trial.infos(), checks.patterns("regex", regex)
    if patterns:
        scalars = scalar_names(trial._timeline)
        names = [x.name for x in infos if any(re.search(each, x.name) for each in patterns)]
        groups = {
            "Values": [(x, x, "mean") for x in names if x in scalars],
            "Norms": [(x, x, "l2") for x in names if x not in scalars],
        }
    else:
        found = list(charts([x for x in infos if x.kind in CHARTED]))[:_MOST_CHARTS]
        groups = {each["title"]: [(x, x, "mean") for x in each["names"]] for each in found}
    if not any(groups.values()):
        what = f"tensor that matches {regex!r}" if patterns else "loss, metric or scalar yet"
        raise TensorUnavailable(f"{trial.path} has no {what}.")
    return _lines(Axis(trial._timeline), {k: x for k, x in groups.items() if x})


def plot_tensor(tensor: Tensor, statistic: str | None) -> Any:
    axis, name = Axis(tensor._trial._current()), tensor.name
    if statistic == _HISTOGRAM:
        return _histograms(axis, tensor)
    if statistic is not None and statistic not in statistics.ALL:
        hint = nearest(statistic, [*statistics.ALL, _HISTOGRAM])
        raise ValueError(f"{statistic!r} is not a statistic. {hint}")
    if name in scalar_names(axis.timeline) or tensor.info.kind is Kind.LOSS:
        return _lines(axis, {name: [(name, name, statistic or "mean")]})
    columns = [statistic] if statistic else ["max", "std", "mean", "min"]
    return _lines(axis, {name: [(column, name, column) for column in columns]})


def _lines(axis: Axis, groups: Mapping[str, Sequence[_Line]]) -> Any:
    titles = list(map(_label, groups))
    figure = subplots.make_subplots(
        len(groups), shared_xaxes=True, subplot_titles=titles, vertical_spacing=0.2 / len(groups)
    )
    for row, lines in enumerate(groups.values(), start=1):
        for column in dict.fromkeys(column for _, _, column in lines):
            labels = {name: label for label, name, each in lines if each == column}
            for name, mode, steps, values in points_of(axis, list(labels), _MOST_POINTS, column):
                label = labels[name] + f" ({mode.name.lower()})" * (mode is not axis.modes[0])
                style = "lines" if len(steps) > 50 else "lines+markers"
                figure.add_scatter(
                    x=steps, y=values, name=_label(label), mode=style, row=row, col=1
                )
                if len(bad := steps[~np.isfinite(values)]):  # a line would only show a gap
                    figure.add_vline(int(bad[0]), row=row, col=1, line_color="red")
                elif name == LEARNING_RATE and len(lines) == 1 and values.max() > 0:
                    # Plotly would draw a constant rate on a scale from -1 to 1.
                    figure.update_yaxes(range=[0, 1.1 * values.max()], row=row)
    if not figure.data:
        raise TensorUnavailable(f"No step has such a statistic of {', '.join(groups)}.")
    figure.update_xaxes(title_text=f"{axis.modes[0].name} step", row=len(groups))
    return _styled(figure, len(groups))


def _histograms(axis: Axis, tensor: Tensor) -> Any:
    """A column for each histogram, all on one scale of values."""
    found = list(tensor.histograms().items())
    if not found:
        raise TensorUnavailable(f"The run has no histogram of {tensor.name}.")
    found = found[:: -(len(found) // _MOST_HISTOGRAMS + 1)][::-1]
    edges = np.histogram_bin_edges([x for _, each in found for x in each.edges], 2 * BINS)
    below = [np.interp(edges, x.edges, np.append(0, x.counts.cumsum())) for _, x in found]
    shares = np.array([np.diff(each) / each[-1] for each in below]).T
    steps = axis.steps[axis.timeline.global_steps.searchsorted([step for step, _ in found])]
    figure = graph_objects.Figure(layout={"title": _label(tensor.name)})
    figure.add_heatmap(y=edges, z=shares, colorscale="Blues", colorbar={"tickformat": ".0%"})
    every = len(steps) // 12 + 1
    figure.update_xaxes(tickvals=list(range(len(steps)))[::every], ticktext=steps.tolist()[::every])
    return _styled(figure.update_xaxes(title_text=f"{axis.modes[0].name} step"), 1)


def _styled(figure: Any, rows: int) -> Any:
    margin = {"l": 50, "r": 20, "t": 50, "b": 40}
    figure.update_yaxes(exponentformat="e")
    return figure.update_layout(height=90 + _CHART_HEIGHT * rows, margin=margin)


def _label(name: str) -> str:
    """Plotly reads tags in its texts."""
    return html.escape(printable(name), quote=False)
