import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from smhook import create_trial
from smhook.rules import check
from tests.smhook_torch.helpers import batches, hook_on, modes_of, seeded, series

SELECTED = {"include_collections": ["gradients", "health"]}


def run(out_dir, scale, steps=4, fused=False, clip=False, half=False, parts=1, poison_from=None):
    model, losses = seeded(), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=scale is not None)
    with hook_on(out_dir, model, **SELECTED):
        for step, (x, y) in enumerate(batches(steps)):
            losses.append(0)
            for _ in range(parts):
                with torch.autocast("cpu", torch.float16, enabled=half):
                    is_poisoned = poison_from is not None and step >= poison_from
                    loss = F.cross_entropy(model(x * math.nan if is_poisoned else x), y)
                scaled = scaler.scale(loss)
                (scaled / parts if parts > 1 else scaled).backward()
                losses[-1] += loss.item() / parts
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
    return create_trial(out_dir), losses


@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"clip": True}, {"fused": True, "clip": True}, {"parts": 2}]
)
def test_a_scaler_changes_nothing_that_is_stored(tmp_path, options):
    plain, losses = run(tmp_path / "plain", None, **options)
    scaled, _ = run(tmp_path / "scaled", 1024, **options)
    assert series(scaled, "loss") == pytest.approx(losses)
    assert series(scaled, "gradient_norm") == pytest.approx(series(plain, "gradient_norm"))
    for step in range(4):
        values = [x.tensor("gradient/Net_fc1.weight").value(step) for x in (plain, scaled)]
        np.testing.assert_allclose(*values, rtol=1e-5, atol=1e-8)
    assert series(scaled, "loss_scale") == [1024] * 4
    assert series(scaled, "update_skipped") == [0] * 4
    assert not plain.has_tensor("loss_scale")
    assert "exploding_tensor" in check(scaled).passed


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_updates_are_marked_steps(out_dir, fused):
    trial, losses = run(out_dir, 2.0**22, steps=10, fused=fused, half=True)
    assert modes_of(trial) == "T" * 10
    assert series(trial, "loss") == pytest.approx(losses)
    skipped, scales = series(trial, "update_skipped"), series(trial, "loss_scale")
    assert skipped[:2] == [1, 1] and skipped[-1] == 0
    assert [before / after - 1 for before, after in zip(scales, scales[1:])] == skipped[:-1]  # noqa: B905, RUF007
    updated = [step for step in range(10) if not skipped[step]]
    assert trial.tensor("gradient/Net_fc1.weight").steps() == updated
    assert len(series(trial, "learning_rate")) == 10
    assert "exploding_tensor" in check(trial).passed


def test_a_lasting_nan_is_not_hidden_by_the_scaler(out_dir):
    trial, _ = run(out_dir, 1024, steps=6, poison_from=3)
    assert series(trial, "update_skipped") == [0, 0, 0, 1, 1, 1]
    (finding,) = [x for x in check(trial).findings if x.rule == "exploding_tensor"]
    assert finding.step == 3
