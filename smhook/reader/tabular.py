"""A run's scalars and statistics as one long table."""

from collections.abc import Iterator

from smhook.model.mode import Mode
from smhook.reader.step_axis import StepAxis
from smhook.reader.steps import without
from smhook.values.step import Step

#: `step` counts within `mode`. A scalar's statistic is "value".
COLUMNS = (
    *("global_step", "mode", "step", "wall_time", "worker", "tensor", "statistic", "value"),
    *("training", "layer", "kind"),
)

Row = tuple[int, str, int, float, str, str, str, float, int, str | None, str]


def every_step(trial: StepAxis, mode: Mode) -> Iterator[Step]:
    """All workers' steps. A sharded tensor comes once, as a whole, under the chief."""
    workers = trial.workers()
    shown: set[tuple[int, str]] = set()
    for step in trial.iter_steps(mode):
        if len(workers) > 1:
            shown.add((step.global_step, step.worker))
        yield step
    for worker in workers if len(workers) > 1 else ():
        for step in trial.iter_steps(mode, worker):
            if (step.global_step, worker) not in shown:
                yield without(step, {name for name in step.specs if step.infos[name].shard})


def rows_of(step: Step, training: int) -> Iterator[Row]:
    place = step.global_step, step.mode.name, step.mode_step
    for name, value in step.scalars.items():
        info, time = step.infos[name], step.timestamps.get(name, step.wall_time)
        yield (
            *place,
            time,
            step.worker,
            name,
            "value",
            value,
            training,
            info.layer,
            info.kind.value,
        )
    for block in step.blocks:
        for name, row in zip(block.names, block.values.tolist(), strict=True):
            about = training, step.infos[name].layer, step.infos[name].kind.value
            for column, value in zip(block.columns, row, strict=True):
                yield (*place, step.wall_time, step.worker, name, column, value, *about)
