"""What the steps of Keras and of sessions share: how they end, and what they hide of their time."""

from smhook.adapter import COMPUTING, Mode, Phase, Profiler, Recorder


def end_step(recorder: Recorder) -> str | None:
    """Mark the open step as done. Gives the reason if training must end with it.

    It is left open for values saved after it, unless the rules' verdict is needed at once.
    """
    step = recorder.step
    recorder.finish_step()
    if step is None or not recorder.settings.may_stop:
        return None
    recorder.end_step()
    return recorder.stop_reason if step.mode is Mode.TRAIN else None


def runs_as_one(profiler: Profiler, sees_batches: bool = False) -> None:
    profiler.cannot_tell(*COMPUTING, why="they run as one call of a step function")
    if not sees_batches:
        misses_data_wait(profiler)


def misses_data_wait(profiler: Profiler) -> None:
    profiler.cannot_tell(Phase.DATA_WAIT, why="the hook does not fetch the batches")
