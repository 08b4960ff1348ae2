"""One tensor across a run's steps."""

from typing import Any, NamedTuple

from smhook._messages import nearest
from smhook.exceptions import ShapeUnavailableForStep, TensorUnavailableForStep
from smhook.model.mode import Mode, as_mode
from smhook.reader import query
from smhook.reader.journal import Integers
from smhook.reader.listing import HEALTH_HINT
from smhook.reader.step_axis import StepAxis
from smhook.reader.steps import read_steps
from smhook.reader.timeline import View
from smhook.values import histograms, statistics
from smhook.values.histograms import Histogram
from smhook.values.info import UNKNOWN_SHAPE, TensorInfo
from smhook.values.statistics import Array, Floats
from smhook.values.step import Note, Step


class Series(NamedTuple):
    steps: Integers
    values: Floats


class Tensor:
    """Steps are numbered within `mode`. With no `worker`, values are the chief's, and a sharded
    tensor is put together; with one, they are what that worker stored."""

    def __init__(self, trial: StepAxis, name: str) -> None:
        self.name = name
        self._trial = trial

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def info(self) -> TensorInfo:
        """Its kind, layer, layer type, place in execution order and collections."""
        return self._trial._timeline.infos[self.name]

    def steps(self, mode: Mode = Mode.GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        timeline, mode = self._trial._current(), as_mode(mode)
        mask = query.steps_with(timeline, {self.name}, None, self._trial._listing(timeline))
        mask &= timeline.in_mode(mode, show_incomplete_steps)
        return list(timeline.numbers(mode)[mask].tolist())

    def prev_steps(self, step: int, n: int | None = None, mode: Mode = Mode.GLOBAL) -> list[int]:
        """The last `n` saved steps up to and including `step`."""
        steps = [each for each in self.steps(mode) if each <= step]
        return steps if n is None else steps[max(0, len(steps) - n) :]

    def workers(self, step_num: int, mode: Mode = Mode.GLOBAL) -> list[str]:
        holders = self._holders(step_num, mode, None)
        return sorted({view.journal.worker for view, _ in holders}, key=lambda x: (len(x), x))

    def value(self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None) -> Array:
        view, row = self._holders(step_num, mode, worker)[0]
        is_shard = worker is None and view.journal.infos[self.name].shard is not None
        if not is_shard and self.name in view.journal.layout(row).whole:
            return view.journal.tensor(row, self.name)  # one read: the index gives its place
        value = self._step(step_num, mode, worker).value(self.name)
        if value is None:
            self._refuse_if_evicted(step_num, mode, worker)
            raise TensorUnavailableForStep(
                f"Step {step_num} has only statistics of {self.name}: use reduction_value. "
                f"To save it whole, {self._how_to_save()}."
            )
        return value

    def values(self, mode: Mode = Mode.GLOBAL, worker: str | None = None) -> dict[int, Array]:
        """The tensor at every step that has it whole."""
        timeline, mode = self._trial._current(), as_mode(mode)
        listing = self._trial._listing(timeline)
        mask = timeline.in_mode(mode) & query.steps_with(timeline, {self.name}, worker, listing)
        values = {}
        for step in query.steps(timeline, timeline.global_steps[mask], worker):
            if (value := step.value(self.name)) is not None:
                values[step.global_step if mode is Mode.GLOBAL else step.mode_step] = value
        if not values and (mask.any() or self.name not in listing.names):
            raise TensorUnavailableForStep(
                f"The run has only statistics of {self.name}: use series. "
                f"To save it whole, {self._how_to_save()}."
            )
        return values

    def shape(
        self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        try:
            shape = self._step(step_num, mode, worker).specs[self.name].shape
        except TensorUnavailableForStep as error:
            raise ShapeUnavailableForStep(str(error)) from None
        if shape == UNKNOWN_SHAPE:
            raise ShapeUnavailableForStep(f"Step {step_num} has no shape for {self.name}.")
        return shape

    def dtype(self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None) -> str:
        """The dtype that the tensor had in training, also where only statistics were kept."""
        return self._step(step_num, mode, worker).specs[self.name].dtype

    def timestamp(
        self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> float:
        """Seconds since 1970: the time that `save_scalar` was given, else the step's."""
        step = self._step(step_num, mode, worker)
        return step.timestamps.get(self.name, step.wall_time)

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: Mode = Mode.GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> float:
        """A stored statistic, or one computed from the whole tensor."""
        column = f"abs_{reduction_name}" if abs else reduction_name
        step = self._step(step_num, mode, worker)
        value = step.statistic(self.name, column)
        if value is not None:
            return value
        stored = self._stored(step)
        if not stored:
            self._refuse_if_evicted(step_num, mode, worker)
        if column not in statistics.ALL:
            hint = nearest(column, {*statistics.ALL, *stored})
            raise ValueError(f"{column!r} is not a reduction. {hint}")
        raise TensorUnavailableForStep(
            f"Step {step_num} has no {column} of {self.name}, only: "
            f"{', '.join(stored) or 'a shape'}. Add it to reduction_config."
        )

    def reduction_values(
        self, step_num: int, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], float]:
        """The stored statistics, by name and whether they are of the magnitudes.

        Counts of NaNs and infinities are listed only where there are any.
        """
        return {
            (column.removeprefix("abs_"), column.startswith("abs_")): value
            for column, value in self._stored(self._step(step_num, mode, worker)).items()
            if value or column not in ("nans", "infs")
        }

    def series(
        self, statistic: str = "mean", mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> Series:
        """One statistic at every step that has it. For a scalar, "mean" is its value."""
        steps, values = self._trial.table([self.name], [statistic], mode, worker)
        return Series(steps, values[:, 0, 0])

    def histograms(
        self, mode: Mode = Mode.GLOBAL, worker: str | None = None
    ) -> dict[int, Histogram]:
        """By step, each of a sample: those that `health` kept, and where the tensor is whole."""
        timeline, mode = self._trial._current(), as_mode(mode)
        views = query.views_of(timeline, worker)
        notes = [note for view in reversed(views) for note in view.notes]  # the chief's last
        holds = query.steps_with(timeline, {self.name}, worker) & timeline.in_mode(mode)
        for step in query.steps(timeline, timeline.global_steps[holds], worker):
            if self.name in step.tensors and statistics.has_statistics(step.specs[self.name].dtype):
                flat = step.tensors[self.name].real.reshape(-1)
                for sample in [histograms.sample(flat, flat.size)] if flat.size else ():
                    data = histograms.to_note([self.name], [sample])
                    notes.append(Note(histograms.NOTE, data, step.global_step))
        found = {x.global_step: each for x, _, each in histograms.from_notes(notes, self.name)}
        steps = zip(timeline.numbers(mode)[holds], timeline.global_steps[holds], strict=True)
        return {int(number): found[at] for number, at in steps if at in found}

    def plot(self, statistic: str | None = None) -> Any:
        """A plotly figure over the training's steps: of one statistic, or of "histogram"."""
        from smhook.report.figures import plot_tensor

        return plot_tensor(self, statistic)

    def _stored(self, step: Step) -> dict[str, float]:
        stored: dict[str, float] = {}
        for block in step.blocks:
            if self.name in block.names:
                row = block.values[block.names.index(self.name)].tolist()
                stored.update(zip(block.columns, row, strict=True))
        return stored

    def _refuse_if_evicted(self, step_num: int, mode: Mode, worker: str | None) -> None:
        for view, row in self._holders(step_num, mode, worker):
            if self.name in view.journal.layout(row).whole and view.journal.is_evicted(row):
                raise TensorUnavailableForStep(
                    f"{self.name} at step {step_num} was removed to keep the run under max_bytes."
                )

    def _how_to_save(self) -> str:
        named = [name for name in self.info.collections if name not in ("all", "health", "default")]
        choice = f"include_collections=[{named[0]!r}]" if named else "include_regex"
        return f"select it with {choice} and, with a reduction_config, set save_raw_tensor=True"

    def _holders(self, step_num: int, mode: Mode, worker: str | None) -> list[tuple[View, int]]:
        """For each worker that has the tensor at this step, its latest row."""
        global_step = self._trial._locate_listed(step_num, as_mode(mode))
        listing = self._trial._listing(self._trial._timeline)
        holders, hint = [], ""
        for view in query.views_of(listing.timeline, worker):
            for row in reversed(view.rows_at(global_step)):
                layout = listing.layout(view, int(view.rows["layout"][row]))
                if self.name in layout.scalars or self.name in layout.shaped:
                    holders.append((view, row))
                    break
                if self.name in view.journal.layout(row).names:
                    hint = f" {HEALTH_HINT}"
        if not holders:
            by = "" if worker is None else f" by {worker}"
            raise TensorUnavailableForStep(
                f"{self.name} was not saved at step {step_num}{by}.{hint}"
            )
        return holders

    def _step(self, step_num: int, mode: Mode, worker: str | None) -> Step:
        view, row = self._holders(step_num, mode, worker)[0]
        wanted = view.global_steps[[row]]
        if worker is not None or view.journal.infos[self.name].shard is None:
            step = next(read_steps(view, wanted))
        else:
            step = next(query.steps(self._trial._timeline, wanted, None))
        if self.name not in step.specs:
            raise TensorUnavailableForStep(
                f"Step {step_num} lacks some shards of {self.name}. Pass worker= to read one."
            )
        return step if self._trial._with_health else step.as_asked([self.name])
