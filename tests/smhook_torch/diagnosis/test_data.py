"""Loaders that repeat themselves, and validation that overlaps training or differs from it."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

import smhook
from tests.smhook_torch.diagnosis.trainings import batch, hooked

X, Y = batch(0, rows=400)
ALL = TensorDataset(X, Y)
TRAINING, HELD = Subset(ALL, range(320)), Subset(ALL, range(320, 400))
RULES = ["repeated_batch", "validation_leak", "data_shift"]

needs_fork = pytest.mark.skipif(
    multiprocessing.get_start_method() != "fork", reason="spawned workers tell nothing"
)


def fit(out_dir, loader, *held, epochs=3, before=lambda epoch: None, parts=1):
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with hooked(out_dir, model, rules=RULES):
        for epoch in range(epochs):
            before(epoch)
            model.train()
            for number, (x, y) in enumerate(loader, 1):
                F.cross_entropy(model(x), y).backward()
                if number % parts == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            model.eval()
            with torch.no_grad():
                for x, y in (pair for each in held for pair in each):
                    F.cross_entropy(model(x), y)
    return smhook.check(out_dir, RULES).findings


def the_message(findings, rule):
    (finding,) = findings
    assert (finding.rule, finding.severity) == (rule, "warning")
    assert " at test_data.py:" in finding.message
    return f"{finding.message} {finding.advice}"


def distributed(dataset):
    return DataLoader(dataset, 16, sampler=data.DistributedSampler(dataset, 1, 0))


@pytest.mark.parametrize(("parts", "steps"), [(1, "0 to 19"), (4, "0 to 4")])
def test_a_sampler_that_never_gets_its_epoch(out_dir, parts, steps):
    said = the_message(fit(out_dir, distributed(TRAINING), epochs=2, parts=parts), "repeated_batch")
    assert f"steps {steps} " in said and "set_epoch" in said


def test_a_seed_that_is_set_in_each_epoch(out_dir):
    found = fit(out_dir, DataLoader(TRAINING, 16, True), before=lambda _: torch.manual_seed(0))
    assert "Seed once" in the_message(found, "repeated_batch")


def test_orders_that_repeat_without_a_fault(tmp_path):
    loader = distributed(TRAINING)
    assert not fit(tmp_path / "a", loader, distributed(HELD), before=loader.sampler.set_epoch)
    assert not fit(tmp_path / "b", DataLoader(TRAINING, 16))
    stages = {"epochs": 4, "before": lambda epoch: epoch % 2 or torch.manual_seed(0)}
    assert not fit(tmp_path / "c", DataLoader(TRAINING, 16, True), **stages)


class Noisy(data.Dataset):
    def __init__(self, draw, size=320):
        self.draw, self.size, self.rng = draw, size, np.random.default_rng(0)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return X[index] + 0.1 * torch.tensor(self.draw(self, index), dtype=torch.float32), Y[index]


def from_its_own(dataset, index):
    return dataset.rng.normal(size=8)


def from_numpy(dataset, index):
    return np.random.normal(size=8)


def from_the_index(dataset, index):
    dataset.rng.bit_generator.state = np.random.PCG64(index).state
    return dataset.rng.normal(size=8)


def reseed(worker):
    data.get_worker_info().dataset.rng = np.random.default_rng(torch.initial_seed())


@needs_fork
@pytest.mark.parametrize(
    ("draw", "start", "words"),
    [
        (from_its_own, None, "dataset.rng as each other"),
        (from_numpy, np.random.seed, "numpy.random in each epoch"),
        (from_its_own, reseed, None),
        (from_numpy, None, None),
        (from_the_index, None, None),
    ],
)
def test_the_random_numbers_of_workers(out_dir, draw, start, words):
    found = fit(out_dir, DataLoader(Noisy(draw), 32, num_workers=2, worker_init_fn=start))
    assert words in the_message(found, "repeated_batch") if words else not found


class Stream(data.IterableDataset):
    def __init__(self, is_divided):
        self.is_divided = is_divided

    def __iter__(self):
        worker = data.get_worker_info()
        rows = range(worker.id, 320, worker.num_workers) if self.is_divided else range(320)
        return (ALL[row] for row in rows)


@needs_fork
@pytest.mark.parametrize("is_divided", [True, False])
def test_workers_that_each_read_the_whole_stream(out_dir, is_divided):
    """With two batches to a step, the steps' first batches all differ."""
    found = fit(out_dir, DataLoader(Stream(is_divided), 16, num_workers=2), epochs=1, parts=2)
    assert not found if is_divided else "get_worker_info" in the_message(found, "repeated_batch")


def test_subsets_that_overlap_are_known_despite_augmentation(out_dir):
    training, held = (Noisy(from_numpy, 400) for _ in range(2))
    loaders = (
        DataLoader(Subset(training, range(320)), 16),
        DataLoader(Subset(held, range(300, 380))),
    )
    assert "Of 80 validation examples" in (said := the_message(fit(out_dir, *loaders), RULES[1]))
    assert "20 are among the 320 training examples." in said


def test_validation_that_is_a_copy_of_training_rows(out_dir, anywhere):
    found = fit(out_dir, DataLoader(TRAINING, 16, True), [(X[:100].clone(), Y[:100])])
    assert "that were sampled" in the_message(found, "validation_leak")


def test_a_part_of_the_training_set_beside_a_true_validation(out_dir):
    watched, held = DataLoader(Subset(ALL, range(120)), 8), DataLoader(HELD, 80)
    assert not fit(out_dir, DataLoader(TRAINING, 16, True), watched, held)


def test_a_pass_that_labels_training_rows_is_no_validation(out_dir):
    model, generator = nn.Linear(8, 4), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with hooked(out_dir, model, rules=RULES):
        for _ in range(30):
            known, unknown = (torch.randperm(x, generator=generator)[: x // 8] for x in (128, 400))
            with torch.no_grad():
                guesses = model(X[unknown]).argmax(1)
            optimizer.zero_grad()
            F.cross_entropy(model(X[known]), Y[known]).backward()
            F.cross_entropy(model(X[unknown] + 0.1), guesses).backward()
            optimizer.step()
    assert smhook.check(out_dir, RULES).findings == []


def test_a_trained_models_answers_for_a_student_are_no_validation(out_dir):
    loader, held = DataLoader(TRAINING, 32, True), [(X[320:], Y[320:])]

    def teach_at_the_end(epoch):
        if epoch == 2:
            held.clear()
            teaching.append(loader)

    class FirstBatch:
        def __iter__(self):
            return (next(iter(each)) for each in teaching)

    teaching = []
    assert not fit(out_dir, loader, held, FirstBatch(), before=teach_at_the_end)


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        (10 * X + 5, Y, f"a mean of {10 * X[320:].mean() + 5:.3g}"),
        (X, (Y + 1) % 4, "numbers its classes"),
    ],
)
def test_validation_that_differs(out_dir, anywhere, x, y, words):
    found = fit(out_dir, DataLoader(TRAINING, 16, True), [(x[320:], y[320:])])
    assert words in the_message(found, "data_shift")
