"""A run, as its reader sees it."""

import copy
import numbers
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from smhook import notebook
from smhook._messages import install_hint, nearest
from smhook.config import checks
from smhook.config.collection import Collection
from smhook.exceptions import (
    ConfigError,
    RunNotFound,
    TensorUnavailable,
)
from smhook.model.mode import Mode, as_mode
from smhook.reader import query, tabular
from smhook.reader.collections import stored_collections
from smhook.reader.run import Run
from smhook.reader.setup import Setup, setup_of
from smhook.reader.step_axis import StepAxis, catch_up_with, polls
from smhook.reader.tensor import Tensor
from smhook.storage import open_store
from smhook.values.info import Kind, TensorInfo
from smhook.values.statistics import Array

if TYPE_CHECKING:
    import pandas

    from smhook.report.figures import Report
    from smhook.report.layers import Layers

_MOST_ROWS_SHOWN = 30


def create_trial(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    training: int | None = None,
    attempt: int | None = None,
    range_steps: tuple[int | None, int | None] | None = None,
    timeout: float = 0.0,
    **smdebug_options: Any,
) -> "Trial":
    """Open the run at a path or URL, finished or not.

    It shows the newest training, or number `training`. Where attempts repeat steps the newest is
    shown; `attempt` shows one alone. Both count from 0, through the whole run.
    `range_steps` limits the global steps, end excluded. `timeout` is how long to wait for a run
    that does not exist yet.
    """
    for option in smdebug_options.keys() - _SMDEBUG_OPTIONS:
        valid = {"attempt", "name", "range_steps", "timeout", "training"}
        raise ConfigError(f"create_trial has no argument {option!r}. {nearest(option, valid)}")
    for argument, number in (("training", training), ("attempt", attempt)):
        if number is not None:
            checks.whole_number(argument, number, 0)
    if range_steps is not None and not _is_range(range_steps):
        raise ConfigError(f"range_steps must be a pair such as (100, 200), not {range_steps!r}.")
    store = open_store(path)
    catch_up_with(store.url)
    for is_last_try in polls(timeout):
        try:
            run = Run(store, attempt, range_steps, training)
            break
        except RunNotFound:
            if is_last_try:
                raise
    return Trial(run, name or store.url.rpartition("/")[2])


#: They tuned smdebug's reader, and are accepted so that its scripts run.
_SMDEBUG_OPTIONS = {"profiler", "output_dir", "parallel", "check", "index_mode", "cache"}


def _is_range(value: object) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    return all(end is None or isinstance(end, numbers.Real) for end in value)


class Trial(StepAxis):
    """Steps are numbered within `mode`; GLOBAL counts all.

    While the job may still be running, listing steps or names, or asking for one that is not
    there, looks at the store again.
    """

    def __init__(self, run: Run, name: str) -> None:
        super().__init__(run)
        self.name = name

    def _still_of(self, training: str) -> "Trial":
        return Trial(self._run.still_of(training), self.name)

    def __repr__(self) -> str:
        timeline = self._timeline
        counts = f"{len(timeline.global_steps)} steps, {len(timeline.infos)} tensors"
        return f"Trial({self.path!r}, {counts})"

    def _repr_html_(self) -> str:
        infos = self.infos()
        whole = self.with_health()
        counts = [
            f"{len(whole.steps(mode))} {mode.name}" for mode in whole.modes() or [Mode.GLOBAL]
        ]
        caption = f"{self.path} ({self.status}): {', '.join(counts)} steps, {len(infos)} tensors"
        rows: list[Sequence[object]] = [
            (info.name, info.kind, info.layer, info.layer_type) for info in infos
        ]
        if len(rows) > _MOST_ROWS_SHOWN:
            rows[_MOST_ROWS_SHOWN:] = [(f"{len(rows) - _MOST_ROWS_SHOWN} more", "", None, None)]
        return notebook.table(caption, ("tensor", "kind", "layer", "layer type"), rows)

    def with_health(self) -> "Trial":
        """The same run, also listing the steps and names that `health` added to a selection."""
        trial = copy.copy(self)
        trial._with_health, trial._listed = True, None
        return trial

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: Mode = Mode.GLOBAL,
        regex: str | Sequence[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        """Sorted names, of all tensors or of those that pass each filter given."""
        listing, mode = self._listing(self._current()), as_mode(mode)
        if step is not None:
            at = self._locate_listed(step, mode)
            listing, views = self._listing(self._timeline), self._timeline.views
            names = {x for v in views for x in query.names_in(v, v.rows_at(at), listing)}
        elif mode is not Mode.GLOBAL:
            in_mode = ((view, view.rows["mode"] == mode.value) for view in listing.timeline.views)
            names = {x for view, rows in in_mode for x in query.names_in(view, rows, listing)}
        else:
            names = listing.names
        if regex is not None:
            patterns = checks.patterns("regex", regex)
            names = {name for name in names if any(re.search(x, name) for x in patterns)}
        if collection is not None:
            chosen = collection if isinstance(collection, str) else collection.name
            names = names & self.collection(chosen).tensor_names
        return sorted(names)

    def infos(self, *kinds: Kind | str) -> list[TensorInfo]:
        """What is known of the tensors of these kinds, or of all, in execution order."""
        infos = [x for x in self._current().infos.values() if not kinds or x.kind in kinds]
        return sorted(infos, key=lambda info: (info.order is None, info.order or 0))

    def has_tensor(self, tname: str) -> bool:
        return (
            tname in self._listing(self._timeline).names
            or tname in self._listing(self._current()).names
        )

    def tensor(self, tname: str) -> Tensor:
        if tname not in self._timeline.infos and tname not in self._current().infos:
            hint = nearest(tname, self._timeline.infos)
            raise TensorUnavailable(f"{self.path} has no tensor {tname!r}. {hint}")
        return Tensor(self, tname)

    def collections(self) -> dict[str, Collection]:
        notes, timeline = self.notes("collections"), self._timeline
        names = self._listing(timeline).names
        return stored_collections(notes, (x for x in timeline.infos.values() if x.name in names))

    def collection(self, coll_name: str) -> Collection:
        collections = self.collections()
        if coll_name not in collections:
            hint = nearest(coll_name, collections)
            raise TensorUnavailable(f"{self.path} has no collection {coll_name!r}. {hint}")
        return collections[coll_name]

    def inputs(self, step: int, mode: Mode = Mode.GLOBAL) -> list[Array]:
        """The model's inputs at this step."""
        return self._values_of(Kind.BATCH, step, mode)

    def labels(self, step: int, mode: Mode = Mode.GLOBAL) -> list[Array]:
        return self._values_of(Kind.LABEL, step, mode)

    def predictions(self, step: int, mode: Mode = Mode.GLOBAL) -> list[Array]:
        return self._values_of(Kind.PREDICTION, step, mode)

    def _values_of(self, kind: Kind, step: int, mode: Mode) -> list[Array]:
        saved = set(self.tensor_names(step=step, mode=mode))
        names = [info.name for info in self.infos(kind) if info.name in saved]
        if not names:
            raise TensorUnavailable(f"Step {step} has no tensor of kind {kind}.")
        return [self.tensor(name).value(step, mode) for name in names]

    def to_pandas(
        self, mode: Mode = Mode.GLOBAL, regex: str | Sequence[str] | None = None
    ) -> "pandas.DataFrame":
        """Every scalar and stored statistic, one number a row: see `tabular.COLUMNS`."""
        names = set(self.with_health().tensor_names(regex=regex))
        steps = tabular.every_step(self, as_mode(mode))
        try:
            import pandas
        except ImportError:
            raise ImportError(install_hint("pandas", "pandas")) from None
        training = self.training
        rows = [row for step in steps for row in tabular.rows_of(step, training) if row[5] in names]
        return pandas.DataFrame(rows, columns=list(tabular.COLUMNS))

    def setup(self) -> Setup:
        """The training's settings, command, git commit, files, versions and hardware."""
        return setup_of(self._current())

    # These are short cuts to `smhook.report`, which a job that only records never loads.

    def layers(self, depth: int | None = None, regex: str | None = None) -> "Layers":
        """Each layer's gradient, update ratio, growth, dead units and trend.

        It shows `depth` levels of the model's tree, by default as many as fit on a screen.
        """
        from smhook.report.layers import layers

        return layers(self, depth, regex)

    def plot(self, regex: str | Sequence[str] | None = None) -> Any:
        """A plotly figure of the losses, metrics and scalars, or of the tensors that match."""
        from smhook.report.figures import plot_trial

        return plot_trial(self, regex)

    def report(self, height: int = 800) -> "Report":
        """The page of `smhook report`, which a notebook shows in a frame of so many pixels."""
        from smhook.report.figures import report

        return report(self, height)
