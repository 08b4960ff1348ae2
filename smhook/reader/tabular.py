"""A run's scalars and statistics as one long table."""

from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

from smhook._messages import install_hint
from smhook.model.mode import Mode
from smhook.model.step import Step

if TYPE_CHECKING:
    import pandas

    from smhook.reader.trial import Trial

#: `step` counts within `mode`. A scalar's statistic is "value". A sharded tensor is listed once,
#: as a whole, under the chief.
COLUMNS = ("global_step", "mode", "step", "wall_time", "worker", "tensor", "statistic", "value")

Row = tuple[int, str, int, float, str, str, str, float]


def rows(trial: "Trial", mode: Mode, names: Container[str]) -> Iterator[Row]:
    chiefs: dict[int, str] = {}
    for step in trial.iter_steps(mode):
        chiefs[step.attempt] = step.worker
        yield from _rows_of(step, names, shards_too=True)
    for worker in trial.workers():
        if set(chiefs.values()) != {worker}:
            for step in trial.iter_steps(mode, worker):
                if chiefs.get(step.attempt) != worker:
                    yield from _rows_of(step, names, shards_too=False)


def _rows_of(step: Step, names: Container[str], shards_too: bool) -> Iterator[Row]:
    when = step.global_step, step.mode.name, step.mode_step, step.wall_time, step.worker
    numbers = [(name, "value", value) for name, value in step.scalars.items()]
    for block in step.blocks:
        for name, row in zip(block.names, block.values.tolist(), strict=True):
            numbers += [(name, *pair) for pair in zip(block.columns, row, strict=True)]
    for name, statistic, value in numbers:
        if name in names and (shards_too or step.infos[name].shard is None):
            yield (*when, name, statistic, value)


def to_pandas(trial: "Trial", mode: Mode, names: Container[str]) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError:
        raise ImportError(install_hint("pandas", "pandas")) from None
    return pandas.DataFrame(list(rows(trial, mode, names)), columns=list(COLUMNS))
