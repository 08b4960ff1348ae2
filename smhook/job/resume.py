"""Carrying on from a trainer's checkpoint that holds no state of the hook's."""

from typing import Any

from smhook.exceptions import RunNotFound
from smhook.model.mode import Mode, Position
from smhook.reader.run import Run
from smhook.storage import open_store


def state_before_training_step(out_dir: str, train_step: int) -> dict[str, Any]:
    """For `load_state_dict`: where the run stood when this TRAIN step was next."""
    counts = dict.fromkeys(Mode, 0) | {Mode.TRAIN: train_step}
    after_last_kept = 0
    try:
        timeline = Run(open_store(out_dir)).timeline
    except RunNotFound:
        return {"steps": Position(train_step, counts).to_json()}
    repeated = (timeline.modes == Mode.TRAIN.value) & (timeline.mode_steps >= train_step)
    kept = int(repeated.argmax()) if repeated.any() else len(repeated)
    for mode in Mode:
        saved = timeline.mode_steps[:kept][timeline.modes[:kept] == mode.value]
        counts[mode] = max(counts[mode], int(saved.max(initial=-1)) + 1)
    if kept:
        after_last_kept = int(timeline.global_steps[kept - 1]) + 1
    return {"steps": Position(max(after_last_kept, sum(counts.values())), counts).to_json()}
