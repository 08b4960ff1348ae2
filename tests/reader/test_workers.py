"""Reading what several workers wrote."""

import numpy as np
import pytest

import smhook
from smhook import modes
from smhook.exceptions import TensorUnavailableForStep
from smhook.values.info import Kind, Shard
from tests.helpers import record, saving_all


def hooks(out_dir, size=2, **arguments):
    return [saving_all(out_dir, rank=rank, world_size=size, **arguments) for rank in range(size)]


def run_epochs(hook, evaluations, epochs=3):
    """Each value tells its rank, its mode and its step within the mode."""
    for _ in range(epochs):
        for mode in [modes.TRAIN] * 4 + [modes.EVAL] * evaluations:
            hook.recorder.ensure_started()
            code = 1000 * hook.recorder.worker.rank + 100 * mode.value
            value = code + hook.recorder.position.mode_steps[mode]
            record(hook, {"w": np.full(2, value, float), "loss": np.float64(value)}, mode)


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("evaluations", [(2, 0), (3, 2), (2, 3), (0, 2), (2, 2)])
def test_workers_that_evaluate_unequally_line_up_by_mode(out_dir, evaluations, every):
    both = smhook.ReductionConfig(reductions=["max"], save_raw_tensor=True)
    group = hooks(out_dir, every=every, save_all_workers=True, reduction_config=both, health=False)
    for hook, count in zip(group, evaluations, strict=True):
        with hook:
            run_epochs(hook, count)
    trial = smhook.create_trial(out_dir)
    assert trial.steps(modes.TRAIN) == list(range(0, 12, every))
    assert trial.steps(modes.EVAL) == list(range(0, 3 * max(evaluations), every))
    assert trial.global_step(modes.TRAIN, 9) == 9 + 2 * evaluations[0]
    for rank, count in enumerate(evaluations):
        for mode, total in ((modes.TRAIN, 12), (modes.EVAL, 3 * count)):
            right = {n: 1000 * rank + 100 * mode.value + n for n in range(0, total, every)}
            values = trial.tensor("w").values(mode, f"worker_{rank}")
            assert {step: value[0] for step, value in values.items()} == right
            for name in ("w", "loss"):
                series = trial.tensor(name).series("max", mode, f"worker_{rank}")
                assert dict(zip(*series, strict=True)) == right


def test_a_live_step_is_complete_once_all_have_it_though_only_the_chief_evaluates(out_dir):
    chief, other = hooks(out_dir, save_all_workers=True)
    run_epochs(chief, 5, epochs=2)
    run_epochs(other, 0, epochs=3)
    assert chief.flush() and other.flush()
    trial = smhook.create_trial(out_dir)
    assert trial.steps(modes.TRAIN) == list(range(8))
    assert trial.steps(modes.TRAIN, show_incomplete_steps=True) == list(range(12))
    run_epochs(chief, 5, epochs=2)
    assert chief.flush()
    assert trial.steps(modes.TRAIN) == list(range(12))


def test_a_value_that_only_one_worker_saved_lands_on_its_step(out_dir):
    chief, other = hooks(out_dir, every=4, save_all_workers=True)
    with chief, other:
        run_epochs(chief, 3)
        run_epochs(other, 0, epochs=2)
        other.save_scalar("late", 1.0)
    trial = smhook.create_trial(out_dir)
    assert trial.tensor("scalar/late").steps(modes.TRAIN) == [7]
    assert trial.steps(modes.EVAL) == [0, 4, 8]


def test_the_rank_that_failed_first_explains_the_attempt(out_dir):
    group = hooks(out_dir, save_all_workers=True)
    for hook, error in zip(group, (KeyboardInterrupt, MemoryError), strict=True):
        with pytest.raises(error), hook:
            run_epochs(hook, 0, epochs=1)
            raise error
    assert smhook.create_trial(out_dir).status == "exception"


WHOLE = np.random.default_rng(0).normal(100, 0.003, (5, 3))


def save_shards(hook, first, last):
    recorder = hook.recorder
    step = recorder.begin_step(modes.TRAIN)
    entry = recorder.declare("w", Kind.WEIGHT, shard=Shard((first, 0), WHOLE.shape))
    step.capture([entry], [WHOLE[first:last]])
    hook.close()


@pytest.mark.parametrize("whole", [True, False])
def test_shards_give_the_whole_tensor_and_global_statistics(out_dir, whole):
    wanted = smhook.ReductionConfig(reductions=["std", "min"], norms=["l2"], save_raw_tensor=whole)
    cuts = [(0, 3), (3, 5), (5, 5), (0, 3)]  # uneven, empty, and a replica
    for hook, cut in zip(hooks(out_dir, 4, reduction_config=wanted), cuts, strict=True):
        save_shards(hook, *cut)
    tensor = smhook.create_trial(out_dir).tensor("w")
    assert (tensor.shape(0), tensor.shape(0, worker="worker_1")) == ((5, 3), (2, 3))
    assert tensor.reduction_value(0, "std") == pytest.approx(WHOLE.std(), rel=1e-9)
    assert tensor.reduction_value(0, "min") == WHOLE.min()
    assert tensor.series("l2").values == pytest.approx([np.linalg.norm(WHOLE)])
    if whole:
        np.testing.assert_array_equal(tensor.value(0), WHOLE)


def test_one_shard_is_never_shown_as_the_whole(out_dir):
    save_shards(hooks(out_dir)[0], 0, 3)
    trial = smhook.create_trial(out_dir)
    assert (trial.steps(), trial.steps(show_incomplete_steps=True)) == ([], [0])
    with pytest.raises(TensorUnavailableForStep, match="lacks some shards"):
        trial.tensor("w").reduction_value(0, "l2")


def test_a_value_saved_again_after_its_commit_wins_in_a_series(out_dir):
    with saving_all(out_dir) as hook:
        with hook.step():
            hook.save_scalar("x", 0.0)
        with hook.step():
            hook.save_scalar("x", 1.0)
            hook.save_scalar("y", 1.0)
        hook.save_scalar("x", 2.0)
    assert smhook.create_trial(out_dir).tensor("scalar/x").series().values.tolist() == [0, 2]
