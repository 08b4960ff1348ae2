import gc
import io
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import smhook
from smhook.exceptions import TensorUnavailable
from smhook_torch import reproduce
from smhook_torch.losses.rows import LossTerm, first_term
from smhook_torch.probes import spikes
from tests.smhook_torch.diagnosis.spiking import (
    AT,
    BAD_ROWS,
    ROWS,
    STEPS,
    Speller,
    carriers,
    corrupt,
    of_tokens,
    spell,
    text,
    the_spike,
)
from tests.smhook_torch.diagnosis.test_device_waits import Operations, stream  # noqa: F401
from tests.smhook_torch.diagnosis.trainings import alarms, hooked

BAD_INDICES = [AT * ROWS + row for row in BAD_ROWS]


def test_corrupt_rows_are_named_with_their_indices_and_losses(out_dir):
    said = []
    hooked_model = spell(out_dir, corrupt(), on_finding=said.append)
    finding, facts = the_spike(out_dir)
    assert said == [finding] and (finding.step, finding.layer) == (AT, None)
    assert "Rows 3, 7, 11 and 12 of the batch's 16" in finding.message
    assert "they are 915, 919, 923 and 924" in finding.message
    assert "points to the data" in finding.message

    torch.manual_seed(0)
    batch, before = corrupt()[AT * ROWS :][:ROWS], spell(None, corrupt()[: AT * ROWS])
    truth = F.cross_entropy(before(batch[:, :-1]).mT, batch[:, 1:], reduction="none").mean(1)
    stored = {each["row"]: each["loss"] for each in facts["rows"]["worst"]}
    assert stored == pytest.approx(dict(enumerate(truth.tolist())), rel=1e-5)
    torch.manual_seed(0)
    plain = spell(None, corrupt()).state_dict()
    torch.testing.assert_close(hooked_model.state_dict(), plain, rtol=0, atol=0)


def test_a_spike_leaves_the_steps_before_it_and_looks_at_those_after(out_dir):
    spell(out_dir, corrupt())
    _, facts = the_spike(out_dir)
    trial = smhook.create_trial(out_dir)
    ring = np.load(io.BytesIO(trial.read_attachment(facts["ring"], "worker_0", 0)))
    assert ring["steps"].tolist() == list(range(AT - 31, AT + 1))
    name, whole = "Speller_head.weight", trial.tensor("gradient_norm")
    own = ring["norms"][list(ring["steps"]).index(50), list(ring["parameters"]).index(name)]
    assert own == pytest.approx(trial.tensor(f"gradient/{name}").reduction_value(50, "l2"))
    assert np.linalg.norm(ring["norms"][-1]) == pytest.approx(float(whole.value(AT)))
    assert [(x["position"], x["indices"][0]) for x in facts["batches"]] == [
        (step, step * ROWS) for step in range(AT - 4, AT + 1)
    ]
    assert {AT + 1, AT + 2, AT + 3} <= set(trial.tensor(name).steps())
    with pytest.raises(TensorUnavailable):  # no training data by default
        reproduce(out_dir, Speller())


def test_sound_data_leaves_nothing(out_dir):
    spell(out_dir, text())
    result = smhook.check(out_dir)
    assert result.findings == [] and "loss_spike" in result.passed
    assert smhook.create_trial(out_dir).notes("spike") == []


def test_a_whole_bad_batch_is_named_by_its_place(out_dir):
    spell(out_dir, corrupt(range(ROWS)))
    finding, facts = the_spike(out_dir)
    assert carriers(facts) == [] and "points to the data" in finding.message
    assert f"batch {AT} of the loader's epoch, with the indices 912, 913" in finding.message


def reading_ahead(batches):
    return (first for first, _ in itertools.pairwise(batches))


@pytest.mark.long
def test_indices_are_right_from_shuffled_workers_that_a_trainer_reads_ahead_of(out_dir):
    order = torch.randperm(STEPS * ROWS).tolist()
    bad = [order[each] for each in BAD_INDICES]
    loader = DataLoader(text(bad), ROWS, sampler=order, num_workers=2)
    spell(out_dir, reading_ahead(loader))
    assert carriers(the_spike(out_dir)[1], "index") == sorted(bad)


def test_a_batch_that_is_not_the_loaders_gets_no_indices(out_dir):
    pairs = zip(DataLoader(text(seed=1), ROWS), corrupt().split(ROWS), strict=True)
    spell(out_dir, (own for _, own in pairs))
    facts = the_spike(out_dir)[1]
    assert (carriers(facts), carriers(facts, "index")) == (list(BAD_ROWS), [])


@pytest.mark.parametrize("most_held", [spikes.MOST_HELD_BYTES, 0])
def test_rows_count_on_through_micro_batches(out_dir, monkeypatch, most_held):
    monkeypatch.setattr(spikes, "MOST_HELD_BYTES", most_held)
    spell(out_dir, corrupt(), parts=4)
    facts = the_spike(out_dir)[1]
    assert (carriers(facts), carriers(facts, "index")) == (list(BAD_ROWS), BAD_INDICES)


def test_on_an_accelerator_the_norms_come_later(out_dir, stream):  # noqa: F811
    spell(out_dir, corrupt())
    finding, facts = the_spike(out_dir)
    assert (finding.step, carriers(facts)) == (AT, list(BAD_ROWS))
    stored = smhook.create_trial(out_dir).tensor("gradient_norm").value(AT)
    assert facts["norm"][0] == pytest.approx(float(stored))


@pytest.mark.parametrize(("most_held", "kernels"), [(spikes.MOST_HELD_BYTES, 0), (1000, 1)])
@pytest.mark.usefixtures("stream")
def test_only_small_scores_are_kept_until_the_update(out_dir, monkeypatch, most_held, kernels):
    monkeypatch.setattr(spikes, "MOST_HELD_BYTES", most_held)
    model, batch = Speller(), text()[:ROWS]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hooked(out_dir, model):
        for _ in range(14):
            scores = model(batch[:, :-1]).flatten(0, 1).log_softmax(1)
            loss, storage = F.nll_loss(scores, batch[:, 1:].flatten()), scores.untyped_storage()
            kept = weakref.ref(storage)
            del scores, storage
            with Operations() as operations:
                loss.backward()
            was_kept = kept() is not None
            optimizer.step()
    counts = operations.counts
    assert counts["nll_loss_forward"] + counts["nll_loss_nd"] == kernels
    assert (was_kept, kept()) == (not kernels, None)


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_under_a_loss_scaler_and_without_an_optimizer(out_dir, is_by_hand):
    model, scaler = Speller(), torch.amp.GradScaler("cpu", 256.0, enabled=not is_by_hand)
    optimizer = None if is_by_hand else torch.optim.Adam(model.parameters(), 0.02)
    with hooked(out_dir, model):
        for batch in DataLoader(corrupt(), ROWS):
            scaler.scale(of_tokens(model(batch[:, :-1]), batch[:, 1:])).backward()
            if is_by_hand:
                for each in model.parameters():
                    each.data -= 3 * each.grad
            else:
                scaler.step(optimizer)
                scaler.update()
            model.zero_grad()
    finding, facts = the_spike(out_dir)
    assert (finding.step, carriers(facts, "index")) == (AT, BAD_INDICES)


def masked(x, y):
    mask = (torch.arange(y.shape[1]) < 4).expand_as(y)
    return (F.cross_entropy(x.mT, y, reduction="none") * mask).sum() / mask.sum()


def padded(x, y):
    return of_tokens(x, y.masked_fill(torch.arange(y.shape[1]) >= 4, -100))


def hot(y):
    return F.one_hot(y, 5).float()


@pytest.mark.parametrize(
    "loss_of",
    [
        of_tokens,
        masked,
        padded,
        lambda x, y: F.cross_entropy(x.mT, y),
        lambda x, y: F.cross_entropy(x.flatten(0, 1), hot(y).flatten(0, 1)),
        lambda x, y: F.mse_loss(x, hot(y)),
        lambda x, y: F.l1_loss(x, hot(y)),
        lambda x, y: F.huber_loss(x, hot(y), delta=0.3),
        lambda x, y: F.smooth_l1_loss(x, hot(y), beta=0.3),
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), hot(y)),
        lambda x, y: F.binary_cross_entropy_with_logits(x, hot(y)),
        lambda x, y: (x - hot(y)).square().mean(),
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_a_rows_loss_is_that_of_a_batch_of_it_alone(loss_of, is_large):
    x, y = torch.randn(6, 7, 5, requires_grad=True), torch.randint(5, (6, 7))
    loss = 1024 * loss_of(x, y) / 3
    term = LossTerm.of(first_term([loss]))
    if is_large:
        term.let_go_of_scores(6)
    loss.backward()
    sums, counts = term.by_row(6)
    torch.testing.assert_close(sums / counts, torch.stack([*map(loss_of, x.split(1), y.split(1))]))


def test_rows_are_not_blamed_for_another_terms_jump(out_dir):
    count = itertools.count()

    def penalised(logits, targets):
        return of_tokens(logits, targets) + logits.square().mean() * (next(count) == AT)

    spell(out_dir, text(), loss_of=penalised)
    assert "rows" not in the_spike(out_dir)[1]


def scaling(layer, at=AT):
    return lambda step, model, _: step == at and getattr(model, layer).weight.mul_(300)


@pytest.mark.parametrize(("layer", "at"), [("mix", 50), ("head", 33)])
def test_a_layer_that_was_multiplied_is_named(out_dir, anywhere, layer, at):
    spell(out_dir, text(), tamper=scaling(layer, at))
    finding, _ = the_spike(out_dir)
    assert (finding.step, finding.layer) == (at, layer)
    assert "points to the weights" in finding.message


def test_a_rate_that_jumps_blames_no_layer_and_no_data(out_dir):
    def bolder(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 0.02 if step < AT else 3.0

    spell(out_dir, text(), tamper=bolder)
    finding = smhook.check(out_dir).findings[0]
    assert (finding.rule, finding.step, finding.layer) == ("loss_spike", AT + 1, None)
    assert "points to the weights: it followed larger updates" in finding.message


def test_the_layer_whose_gradient_rose_before_the_loss_comes_first(out_dir):
    def fault(step, model, optimizer):
        if step == AT - 3:
            model.mix.weight.register_hook(lambda gradient: 8 * gradient)
        if step == AT:
            model.head.weight.copy_(model.head.weight.flip(0))

    spell(out_dir, text(), tamper=fault)
    (cause,) = smhook.check(out_dir).findings
    assert (cause.rule, cause.layer, cause.step) == ("weights_changed_outside", "head", AT)
    (finding,) = [each for each in cause.consequences if each.rule == "loss_spike"]
    assert "rose first in mix (" in finding.message and f"from step {AT - 3}" in finding.message
    assert "points to the weights" in finding.message


def test_a_layer_that_thaws_may_shake_the_loss(out_dir):
    def thaw(step, model, optimizer):
        model.embed.requires_grad_(step >= AT - 1)
        if step == AT:  # as far as the first, full-sized updates of a bold rate would
            model.embed.weight.add_(torch.randn_like(model.embed.weight))

    spell(out_dir, text(), tamper=thaw)
    assert any(x.data.get("thawed") for x in smhook.create_trial(out_dir).notes("spike"))
    assert alarms(out_dir) == []


@pytest.mark.parametrize(("outliers", "severity"), [(1, "info"), (6, "warning")])
def test_one_outlier_in_a_noisy_loss_is_no_warning(out_dir, outliers, severity):
    x = torch.randn(STEPS * ROWS, 4)
    y = x.sum(1, keepdim=True) + 0.5 * torch.randn(len(x), 1)
    y[AT * ROWS :][:outliers] += 14 / outliers**0.5
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.08, betas=(0.5, 0.99))
    with hooked(out_dir, model):
        for inputs, targets in DataLoader(TensorDataset(x, y), ROWS):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    finding, facts = the_spike(out_dir)
    assert finding.severity == severity
    assert carriers(facts, "index") == [AT * ROWS + row for row in range(outliers)]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_full_incident_replays_the_spike(out_dir, parts):
    spell(out_dir, corrupt((1, 2, 5)), Speller(dropout=0.1), parts=parts, incidents="full")
    _, facts = the_spike(out_dir)
    model, rows = Speller(dropout=0.1).eval(), ROWS // parts
    found = reproduce(out_dir, model)
    batch = corrupt((1, 2, 5))[AT * ROWS :][:rows]
    assert (found.origin, found.global_step) == ("spike", AT)
    assert found.args[0].equal(batch[:, :-1]) and found.targets.equal(batch[:, 1:].flatten())
    stored = {each["row"]: each["loss"] for each in facts["rows"]["worst"]}
    assert found.row_losses == pytest.approx([stored[row] for row in range(rows)], rel=1e-5)
    again = of_tokens(model(*found.args), found.targets)
    assert again.item() == pytest.approx(np.mean(found.row_losses), rel=1e-5)
    model.mix.register_forward_hook(lambda *call: -call[-1])
    assert reproduce(out_dir, model).origin == "unknown"


def test_a_closed_hook_leaves_loaders_and_batches_alone(out_dir):
    iterator = type(iter(DataLoader([0])))
    batches = []

    def remembered():
        for batch in DataLoader(text(), ROWS):
            batches.append(weakref.ref(batch))
            yield batch

    def count(step, *_):
        assert sum(each() is not None for each in batches) <= 6

    before = iterator.__next__
    spell(out_dir, remembered(), tamper=count)
    gc.collect()
    assert iterator.__next__ is before and not any(each() is not None for each in batches)
