"""Spikes that only the gradient norm bears out, slow climbs, and healthy runs that look alike."""

import numpy as np
import pytest

from tests.rules.helpers import Run

STEPS, AT = 260, 200


def noise(size, seed=0):
    return np.random.default_rng(seed).lognormal(0, size, STEPS)


def language_model(size=0.04):
    """Its loss and gradient norm."""
    return (2.6 + 3 * np.exp(-np.arange(STEPS) / 12)) * noise(size), 0.7 * noise(0.12, seed=1)


def judged(out_dir, losses, norms, rates=0.01):
    run = Run(out_dir, rules=["loss_spike"])
    for loss, norm, rate in np.broadcast(losses, norms, rates):
        run.begin(loss, gradient_norm=norm, learning_rate=rate)
    return run.finish().findings


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize(
    ("loss", "norm", "fires"), [(3.6, 2.5, True), (3.6, 0.8, False), (2.9, 2.5, False)]
)
def test_a_small_jump_counts_if_the_norm_bears_it_out(out_dir, scale, loss, norm, fires):
    losses, norms = language_model()
    losses[AT], norms[AT] = loss, norm
    found = judged(out_dir, scale * losses, scale * norms)
    assert [(x.step, x.severity) for x in found] == [(AT, "warning")] * fires


def test_the_same_jump_is_noise_in_a_noisy_loss(out_dir):
    losses, norms = language_model(0.2)
    losses[AT], norms[AT] = 4.6, 2.5
    assert judged(out_dir, losses, norms) == []


def test_a_density_below_zero_may_be_surprised(out_dir):
    losses, norms = language_model()
    losses[AT], norms[AT] = 3.6, 2.5
    assert judged(out_dir, 10 * losses - 50, norms) == []


def test_a_loss_near_zero_may_multiply(out_dir):
    losses, norms = 2.3 * np.exp(-np.arange(STEPS) / 20) * noise(0.02), np.geomspace(1, 1e-4, STEPS)
    losses[AT], norms[AT] = 0.05, 0.5
    assert judged(out_dir, losses, norms) == []


def test_a_norm_that_dwarfs_all_others_is_only_worth_knowing(out_dir):
    losses, norms = language_model()
    norms[AT] = 500
    (finding,) = judged(out_dir, losses, norms)
    assert (finding.step, finding.severity) == (AT, "info") and "to 500" in finding.message


@pytest.mark.parametrize(("peak", "fires"), [(0.01, False), (0.05, True)])
def test_a_warm_restart_may_raise_the_loss(out_dir, peak, fires):
    (losses, norms), rates = language_model(), np.geomspace(0.01, 1e-4, STEPS)
    losses[AT:], norms[AT:], rates[AT - 1 :] = losses[AT:] + 1, 3 * norms[AT:], peak
    assert [x.step for x in judged(out_dir, losses, norms, rates)] == [AT] * fires


RAMP = np.clip((np.arange(STEPS) - 100) / 150, 0, 1)


@pytest.mark.parametrize(
    ("climb", "growth", "fires"), [(1.5, 6, True), (1.5, 0, False), (0.3, 6, False), (3.5, 0, True)]
)
def test_a_slow_climb_counts_if_the_norm_grows_or_little_is_left(out_dir, climb, growth, fires):
    losses, norms = language_model()
    found = judged(out_dir, losses + climb * RAMP, norms * (1 + growth * RAMP))
    assert ["climbed from about 2.6" in x.message for x in found] == [True] * fires
    assert all(96 <= x.step <= 128 for x in found)


@pytest.mark.parametrize(("first_rate", "fires"), [(0.01, False), (0.001, True)])
def test_a_loss_may_follow_a_cyclic_rate(out_dir, first_rate, fires):
    losses, norms = language_model()
    rates = np.interp(np.arange(STEPS), [0, 50, 100, 250], [first_rate, 0.001, 0.001, 0.01])
    found = judged(out_dir, losses + 1.5 * RAMP, norms * (1 + 6 * RAMP), rates)
    assert ["The learning rate rose" in x.message for x in found] == [True] * fires
