"""What every framework's hook must do. Subclass `Conformance` and name a `Driver`."""

import contextlib
import copy
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil
import pytest

import smhook
from smhook.adapter import Array, Function, Kind, Listener, OpenStep, Step, first_nan, names
from smhook.testing.driver import Driver, Functions
from smhook.testing.reading import as_a_script_reads
from smhook.values.info import NUMBER_KINDS

State = Sequence[Array]
Log = pytest.LogCaptureFixture

TRAIN = smhook.modes.TRAIN
STEPS = 5
SIGNAL = re.compile(
    r"learning_rate(_\d+)?(/\d+)?|gradient_norm|loss_scale|update_skipped|batch_size|short_batch"
)

STATISTICS: dict[str, Callable[[Array], Any]] = {
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "std": np.std,
    "variance": np.var,
    "sum": np.sum,
    "l1": lambda values: np.abs(values).sum(),
    "l2": lambda values: np.sqrt(np.square(values).sum()),
}
REDUCTIONS: dict[str, Any] = {
    "reductions": ["min", "max", "mean", "std", "variance", "sum"],
    "norms": ["l1", "l2"],
    "abs_reductions": ["min", "max", "mean"],
}

_NOISE = np.random.default_rng(0).normal(size=(300, 70))
AWKWARD: dict[str, Array] = {
    "narrow spread": (100 + 0.003 * _NOISE).astype(np.float32),
    "half precision": (3e4 + 5e3 * _NOISE).astype(np.float16),
    "squares overflow": (1e30 * _NOISE).astype(np.float32),
    "integers": (1000 * _NOISE).astype(np.int32),
    "one value": np.array([-2.5], np.float32),
    "NaN": np.array([1, np.nan, 0], np.float32),
    "infinite": np.array([1, np.inf, 0], np.float32),
}


def every(interval: int) -> smhook.SaveConfig:
    return smhook.SaveConfig(save_interval=interval)


def assert_same_state(found: State, expected: State) -> None:
    assert expected
    assert [np.asarray(x).tobytes() for x in found] == [np.asarray(x).tobytes() for x in expected]


def assert_statistics(
    tensor: smhook.Tensor, step: int, values: Any, mode: smhook.modes = TRAIN
) -> None:
    """As NumPy gives them in float64, to within float32's rounding."""
    values = np.asarray(values, np.float64)
    with np.errstate(invalid="ignore"):
        for name, is_abs in [(x, False) for x in STATISTICS] + [("max", True), ("mean", True)]:
            expected = STATISTICS[name](np.abs(values) if is_abs else values)
            # Sums cancel, so their error goes with the size of the terms.
            floor = 1e-6 * STATISTICS[name](np.abs(values)) if name in ("mean", "sum") else 0
            found = tensor.reduction_value(step, name, mode, abs=is_abs)
            close = pytest.approx(expected, rel=1e-4, abs=float(np.nan_to_num(floor)), nan_ok=True)
            assert found == close, (tensor.name, name, is_abs)


def warnings_of(caplog: Log) -> list[str]:
    ours = (record for record in caplog.records if record.name == "smhook")
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


@contextlib.contextmanager
def counting_calls(functions: Functions) -> Iterator[list[Function]]:
    calls: list[Function] = []

    def spy_on(original: Function) -> Function:
        def spy(*arguments: Any, **options: Any) -> Any:
            calls.append(original)
            return original(*arguments, **options)

        return spy

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in functions:
            patch.setattr(owner, name, spy_on(getattr(owner, name)))
        yield calls


class FailingDisk(Listener):
    """From the third step on, the run's open files are full and no new one can be made."""

    def __init__(self, hook: smhook.BaseHook) -> None:
        self.hook = hook
        self.folder, self.moved = Path(hook.out_dir), Path(f"{hook.out_dir}-moved")
        hook.recorder.listeners.add([self])

    def step_began(self, step: OpenStep) -> None:
        if step.mode_step == 2 and not self.moved.exists():
            assert self.hook.flush(60)
            with open("/dev/full", "wb") as full:
                for file in psutil.Process().open_files():
                    if Path(file.path).is_relative_to(self.folder):
                        os.dup2(full.fileno(), file.fd)
            self.folder.rename(self.moved)
            self.folder.touch()


class ObjectsToStepTwo(smhook.Rule):
    def observe(self, step: Step) -> smhook.Finding | None:
        return self.finding(step, "Planted.") if step.mode_step == 2 else None


class Conformance:
    driver: ClassVar[type[Driver]]

    @pytest.fixture
    def out_dir(self, tmp_path: Path) -> str:
        return str(tmp_path / "run")

    def hooked(self, out_dir: str, steps: int = STEPS, **arguments: Any) -> Driver:
        """A job that has trained with a hook, which is closed."""
        job = self.driver()
        with job.make_hook(out_dir, **{"strict": True} | arguments) as hook:
            job.train(steps, hook)
        return job

    def selection(self, interval: int = 1) -> dict[str, Any]:
        return {
            "include_collections": list(self.driver.collections),
            "save_config": every(interval),
        }

    @pytest.fixture(scope="class")
    @classmethod
    def plain_state(cls) -> State:
        job = cls.driver()
        job.train(STEPS)
        return job.state()

    def test_stored_values_are_the_frameworks_own(self, out_dir: str) -> None:
        self.hooked(out_dir, **self.selection(interval=2))
        trial = smhook.create_trial(out_dir)
        reference = self.driver().reference(STEPS)
        assert trial.steps(TRAIN) == [0, 2, 4]
        for step in trial.steps(TRAIN):
            assert reference[step]
            for name, expected in reference[step].items():
                found, expected = trial.tensor(name).value(step, TRAIN), np.asarray(expected)
                assert found.shape == expected.shape, name
                slack = self.driver.tolerance * np.abs(expected).max()
                np.testing.assert_allclose(found, expected, rtol=0, atol=slack, err_msg=name)

    @pytest.mark.parametrize("arguments", [{}, {"save_all": True, "save_config": every(2)}])
    def test_training_is_unchanged(
        self, out_dir: str, plain_state: State, arguments: dict[str, Any]
    ) -> None:
        assert_same_state(self.hooked(out_dir, **arguments).state(), plain_state)
        assert smhook.create_trial(out_dir).steps(TRAIN)

    def test_the_default_is_health(self, out_dir: str) -> None:
        self.hooked(out_dir, steps=12)
        trial = smhook.create_trial(out_dir)
        always = trial.tensor_names(collection=self.driver.hook_class.always_saved)
        assert list(range(12)) in [trial.tensor(name).steps(TRAIN) for name in always]
        health = trial.tensor_names(collection="health")
        looks = [trial.tensor(name).steps(TRAIN) for name in health]
        assert list(range(10)) in looks or [*range(10), 11] in looks  # if it knows the last step
        assert trial.status == "finished"

    def nan_findings(
        self, out_dir: str, step: int, saves_all: bool
    ) -> tuple[list[Any], str | None]:
        """The places found for a NaN on a step that the selection passes over, and its layer."""
        job = self.driver()
        chosen = {"save_all": True} if saves_all else {"include_collections": job.collections[2:3]}
        with job.make_hook(out_dir, strict=True, save_config=every(5), **chosen) as hook:
            job.train(step, hook)
            layer = job.poison()
            job.train(1, hook)
        findings = smhook.check(out_dir).findings
        return [(x.step, x.layer) for x in findings if x.rule == "exploding_tensor"], layer

    @pytest.mark.parametrize("saves_all", [False, True])
    def test_a_nan_is_found_at_its_step_and_layer_under_a_selection(
        self, out_dir: str, saves_all: bool
    ) -> None:
        found, layer = self.nan_findings(out_dir, 7, saves_all)
        assert found == [(7, layer)]

    @pytest.mark.parametrize("saves_all", [False, True])
    def test_a_nan_is_found_between_the_steps_that_health_measures(
        self, out_dir: str, saves_all: bool
    ) -> None:
        found, _ = self.nan_findings(out_dir, 11, saves_all)
        assert [step for step, _ in found] == [11]

    def test_a_scalar_keeps_its_timestamp(self, out_dir: str) -> None:
        job = self.driver()
        with job.make_hook(out_dir, strict=True) as hook:
            hook.save_scalar("reward", job.to_tensor(np.array([2], np.float32)), timestamp=12.5)
            job.train(1, hook)
        assert smhook.create_trial(out_dir).tensor("scalar/reward").timestamp(0) == 12.5

    @pytest.mark.parametrize("selects", ["collections", "statistics", "everything"])
    def test_a_selection_reads_back_as_it_does_without_health(
        self, out_dir: str, selects: str
    ) -> None:
        selections: dict[str, dict[str, Any]] = {
            "collections": {"include_collections": self.driver.collections[2:3]},
            # Of magnitudes: the plain sum of a softmax layer's gradient is only rounding.
            "statistics": {"reduction_config": smhook.ReductionConfig([], ["sum", "min"])},
            "everything": {"include_collections": None, "save_all": True},
        }
        arguments = self.selection(interval=3) | selections[selects]
        self.hooked(out_dir, **arguments)
        self.hooked(f"{out_dir}-bare", health=False, **arguments)
        trial, bare = smhook.create_trial(out_dir), smhook.create_trial(f"{out_dir}-bare")
        assert as_a_script_reads(trial) == as_a_script_reads(bare, self.driver.tolerance)
        assert trial.steps(TRAIN) == bare.with_health().steps(TRAIN) == [0, 3]
        assert trial.with_health().steps(TRAIN) == list(range(STEPS))

    def test_reductions_of_the_models_tensors_are_numpys(self, out_dir: str) -> None:
        both = smhook.ReductionConfig(**REDUCTIONS, save_raw_tensor=True)
        self.hooked(out_dir, reduction_config=both, **self.selection(interval=2))
        trial = smhook.create_trial(out_dir)
        tensors = [trial.tensor(name) for name in self.driver().reference(3)[2]]
        reduced = [tensor for tensor in tensors if tensor.info.kind not in NUMBER_KINDS]
        assert reduced
        for tensor in reduced:
            assert ("std", False) in tensor.reduction_values(2, TRAIN)
            assert_statistics(tensor, 2, tensor.value(2, TRAIN))

    def test_reductions_of_awkward_tensors_are_numpys(self, out_dir: str) -> None:
        job, reductions = self.driver(), smhook.ReductionConfig(**REDUCTIONS)
        with job.make_hook(out_dir, reduction_config=reductions, strict=True) as hook, hook.step():
            for name, values in AWKWARD.items():
                hook.save_tensor(name, job.to_tensor(values), "mine")
        trial = smhook.create_trial(out_dir)
        for name, values in AWKWARD.items():
            assert trial.tensor(name).dtype(0) == values.dtype.name
            assert_statistics(trial.tensor(name), 0, values, smhook.modes.GLOBAL)

    def test_a_tensor_that_cannot_be_stored_costs_only_itself(self, out_dir: str) -> None:
        job = self.driver()
        with job.make_hook(out_dir, **self.selection()) as hook:
            for _ in range(2):
                hook.save_tensor("odd", object())
            job.train(2, hook)
        trial = smhook.create_trial(out_dir)
        assert sum("odd" in note.data["message"] for note in trial.notes("notice")) == 1
        assert set(self.driver().reference(1)[0]) <= set(trial.tensor_names(step=0, mode=TRAIN))

    def test_a_step_that_saves_nothing_copies_nothing(self, out_dir: str) -> None:
        def calls_in(steps: int, folder: str | None) -> int:
            job = self.driver()
            bare = self.selection(interval=100) | {"health": False}
            hook = folder and job.make_hook(folder, strict=True, **bare)
            copying = [(hook.recorder.backend, x) for x in ("snapshot", "reduce")] if hook else []
            with counting_calls([*copying, *job.reading_functions()]) as calls:
                job.train(steps, hook)
                if hook:
                    hook.close()
            return len(calls)

        added_in_two = calls_in(2, f"{out_dir}-2") - calls_in(2, None)
        assert calls_in(6, f"{out_dir}-6") - calls_in(6, None) == added_in_two > 0

    def test_a_dry_run_writes_nothing_and_says_what_it_would(
        self, out_dir: str, plain_state: State, caplog: Log
    ) -> None:
        assert_same_state(self.hooked(out_dir, dry_run=True).state(), plain_state)
        assert not Path(out_dir).exists()
        assert any("dry run" in record.getMessage() for record in caplog.records)

    def test_the_off_switch_leaves_all_alone(
        self, out_dir: str, plain_state: State, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("USE_SMHOOK", "0")
        job = self.driver()
        before = job.attachments()
        hook = job.make_hook(out_dir, save_all=True)
        job.train(STEPS, hook)
        assert job.attachments() == before
        hook.save_scalar("ignored", 1)
        assert hook.flush()
        hook.close()
        assert_same_state(job.state(), plain_state)
        assert not Path(out_dir).exists()

    def test_close_detaches(self, out_dir: str) -> None:
        job = self.driver()
        job.train(1)
        before = job.attachments()
        hook = job.make_hook(out_dir, strict=True, save_all=True, save_config=every(1))
        job.train(2, hook)
        hook.close()
        assert job.attachments() == before
        steps = smhook.create_trial(out_dir).steps()
        job.train(2)
        hook.close()
        assert smhook.create_trial(out_dir).steps() == steps
        assert len(steps) == 2

    def test_a_store_that_cannot_be_opened_does_not_stop_training(
        self, out_dir: str, plain_state: State, caplog: Log
    ) -> None:
        job = self.driver()
        with job.make_hook(out_dir, **self.selection()) as hook:
            Path(out_dir).touch()
            job.train(STEPS, hook)
        assert_same_state(job.state(), plain_state)
        assert sum("failed" in message for message in warnings_of(caplog)) == 1

    def test_a_disk_that_fails_does_not_stop_training(
        self, out_dir: str, plain_state: State, caplog: Log
    ) -> None:
        job = self.driver()
        with job.make_hook(out_dir, flush_secs=0.2, **self.selection()) as hook:
            disk = FailingDisk(hook)
            job.train(STEPS, hook)
        assert_same_state(job.state(), plain_state)
        assert any("is incomplete" in message for message in warnings_of(caplog))
        assert smhook.create_trial(disk.moved).steps(TRAIN) == [0, 1]

    def test_strict_raises_when_the_disk_fails(self, out_dir: str) -> None:
        job = self.driver()
        hook = job.make_hook(out_dir, strict=True, flush_secs=0.2, **self.selection())
        FailingDisk(hook)
        with pytest.raises(OSError, match=r"No space left|Not a directory"), hook:
            job.train(STEPS, hook)

    def test_signals_have_the_names_that_rules_know(self, out_dir: str) -> None:
        job = self.driver()
        has_two_optimizers = job.add_optimizer()
        with job.make_hook(out_dir, strict=True) as hook:
            job.train(2, hook)
        trial = smhook.create_trial(out_dir)
        assert [x.name for x in trial.infos(Kind.SIGNAL) if not SIGNAL.fullmatch(x.name)] == []
        if has_two_optimizers:
            assert trial.tensor("learning_rate_2").values(TRAIN) == {0: 0.25, 1: 0.25}

    def test_a_finding_stops_training_before_the_next_step(self, out_dir: str) -> None:
        with contextlib.suppress(smhook.StopTraining):
            self.hooked(out_dir, on_finding="stop", rules=[ObjectsToStepTwo])
        trial = smhook.create_trial(out_dir)
        assert (trial.status, trial.steps(TRAIN)) == ("stopped", [0, 1, 2])

    def test_one_rank_of_several_never_stops_alone(
        self, out_dir: str, plain_state: State, caplog: Log
    ) -> None:
        job = self.hooked(
            out_dir, on_finding="stop", rules=[ObjectsToStepTwo], rank=0, world_size=2
        )
        assert_same_state(job.state(), plain_state)
        assert sum("training goes on" in message for message in warnings_of(caplog)) == 1

    def test_a_spell_of_nans_is_one_incident_in_each_attempt(self, out_dir: str) -> None:
        job, attempts = self.driver(), range(first_nan.MOST_INCIDENTS + 1)
        with job.make_hook(out_dir, strict=True) as hook:
            job.train(1, hook)
            is_placed = job.poison() is not None
            for _ in attempts:
                job.train(2, hook)
                hook.load_state_dict(hook.state_dict())
        notes = smhook.create_trial(out_dir).notes(names.NON_FINITE)
        assert [note.attempt for note in notes] == [*attempts] * is_placed

    @pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
    def test_a_copy_is_inert_or_set_up_alike_and_leaves_the_run_alone(
        self, out_dir: str, make_copy: Function
    ) -> None:
        job, chosen = self.driver(), self.driver.collections[0]
        with job.make_hook(out_dir, strict=True, save_config=every(1)) as hook:
            hook.add_collection(chosen)
            hook.set_mode(TRAIN)
            job.train(2, hook)
            recorder = make_copy(hook).recorder
            is_alike = chosen in recorder.selection.names() and recorder.fixed_mode is TRAIN
            assert is_alike or not recorder.active
            job.train(1, hook)
        assert smhook.create_trial(out_dir).steps(TRAIN) == [0, 1, 2]

    def test_hooks_can_close_in_the_order_in_which_they_came(self, out_dir: str) -> None:
        jobs = self.driver(), self.driver()
        jobs[0].train(1)
        before = jobs[0].attachments()
        hooks = [job.make_hook(f"{out_dir}-{n}", strict=True) for n, job in enumerate(jobs)]
        for job, hook in zip(jobs, hooks, strict=True):
            job.train(1, hook)
        hooks[0].close()
        jobs[1].train(1, hooks[1])
        hooks[1].close()
        assert jobs[0].attachments() == before
        assert smhook.create_trial(f"{out_dir}-1").steps(TRAIN) == [0, 1]

    def test_a_patch_that_another_library_made_later_stays(
        self, out_dir: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        job, adapter = self.driver(), self.driver.adapter
        functions = job.patched_functions()
        for owner, name in functions:  # so that they are put back in the end
            monkeypatch.setattr(owner, name, getattr(owner, name))
        undo = adapter.auto_attach(lambda hook_class: None) if adapter else lambda: None
        hook = job.make_hook(out_dir, strict=True)
        job.train(1, hook)
        with counting_calls(functions):
            theirs = [getattr(owner, name) for owner, name in functions]
            undo()
            hook.close()
            assert [getattr(owner, name) for owner, name in functions] == theirs
            job.train(1)
        assert smhook.create_trial(out_dir).steps(TRAIN) == [0]
