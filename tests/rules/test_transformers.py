"""attention_collapse, activation_growth and router_collapse, on made-up steps."""

import numpy as np
import pytest

from smhook.values.info import Kind
from tests.rules.helpers import TRAIN, Run, skipped

RULES = ["attention_collapse", "activation_growth", "router_collapse"]
EVEN = [1 / 8] * 8
NARROW = [0, 0.5, 0, 0.2, 0, 0, 0.2, 0.1]


@pytest.fixture
def run(out_dir):
    return Run(out_dir, rules=RULES)


def level(step):
    return 2.5 + 3 * 0.9**step


def runaway(step, start=0):
    return 5 * 1.03 ** min(max(step - start, 0), 500)


def looks(run, steps, loss):
    """The steps on which the hook looks, by its own schedule and at the rules' wish."""
    for _ in range(steps):
        step = run.begin(loss(run.recorder.next_step(TRAIN)))
        if run.probes.due(step):
            yield step


def attending(run, steps, logit, entropy=None, loss=level):
    for step in looks(run, steps, loss):
        largest = logit(step.mode_step)
        nats = 2.5 / (1 + largest / 30) if entropy is None else entropy
        run.probes.attention(
            step, [("attn", {"layer": "attn"})], [np.array([[[largest, 0, nats]]])]
        )
    return run


def growing(run, steps, size, given=lambda step: 1, made=lambda step: 1, loss=level):
    for step in looks(run, steps, loss):
        at = step.mode_step
        run.put(step, "Net_input_0", Kind.BATCH, run.normal(given(at)))
        for order, (layer, scale) in enumerate({"embed": 1, "a": size(at), "b": size(at)}.items()):
            place = {"layer": layer, "order": order}
            run.put(step, f"{layer}_output_0", Kind.OUTPUT, np.full(4, float(scale)), **place)
        run.put(step, "Net_output_0", Kind.PREDICTION, run.normal(made(at)), order=3)
    return run


def routing(run, steps, shares, tokens=1100, loss=level):
    for step in looks(run, steps, loss):
        now = np.array(shares(step.mode_step))
        if tokens < 100:
            chosen = run.random.choice(len(now), tokens, p=now)
        else:
            chosen = np.repeat(np.arange(len(now)), np.rint(tokens * now).astype(int))
        run.probes.routing(step, "moe", len(now), [chosen], layer="moe")
    return run


def verdicts(run):
    return [(each.rule, each.severity, each.layer) for each in run.finish().findings]


@pytest.mark.parametrize("start", [0, 1030])
def test_runaway_logits_are_named_within_two_looks_of_the_threshold(run, start):
    crossing = next(step for step in range(2000) if runaway(step, start) >= 200)
    attending(run, crossing + 27, lambda step: runaway(step, start))
    (finding,) = run.live
    assert (finding.rule, finding.severity, finding.layer) == (RULES[0], "warning", "attn")
    assert start < finding.step < crossing and "QK norm" in finding.advice
    assert verdicts(run) == [(RULES[0], "warning", "attn")]


@pytest.mark.parametrize(
    "course",
    [
        {"logit": lambda step: min(1 + 5 * step, 800)},
        {"logit": lambda step: 1 + 1.4 * step},
        {"logit": lambda step: 3e4 + step, "entropy": 0.8},
        {"logit": runaway, "entropy": 2.0},
        {"logit": runaway, "loss": lambda step: 3 * 0.9**step},
        {"logit": lambda step: 2e4 if step == 300 else 5},
    ],
    ids=["levels off", "keeps pace", "pretrained", "shifted", "solved", "one odd batch"],
)
def test_large_logits_alone_are_no_collapse(run, course):
    assert RULES[0] in attending(run, 610, **course).finish().passed


@pytest.mark.parametrize(("slope", "severity"), [(3, "info"), (30, "warning")])
def test_slow_growth_counts_once_it_has_gone_far(run, slope, severity):
    attending(run, 610, lambda step: 1 + slope * step)
    assert verdicts(run) == [(RULES[0], severity, "attn")]


def test_attention_that_never_was_sound_does_not_pass(run):
    result = attending(run, 110, lambda step: 1e5).finish()
    assert "one-hot from the first step" in skipped(result)[RULES[0]]


@pytest.mark.parametrize("start", [0, 1030])
def test_the_first_layer_that_runs_away_is_named(run, start):
    growing(run, start + 200, lambda step: runaway(step, start))
    assert verdicts(run) == [(RULES[1], "warning", "a")]


@pytest.mark.parametrize(
    "course",
    [
        {"size": lambda step: 1e4},
        {"size": lambda step: 1 + 10 * step},
        {"size": runaway, "made": runaway},
        {"size": runaway, "given": runaway},
        {"size": runaway, "loss": lambda step: 5 * 0.99**step},
        {"size": lambda step: 1e4 if step == 300 else 1},
    ],
    ids=["pretrained", "keeps pace", "large targets", "large inputs", "learns", "one odd batch"],
)
def test_large_activations_alone_are_no_runaway(run, course):
    assert verdicts(growing(run, 410, **course)) == []


@pytest.mark.parametrize("start", [10, 730])
def test_idle_experts_are_named(run, start):
    routing(run, start + 180, lambda step: NARROW if step >= start else EVEN)
    (finding,) = run.finish().findings
    assert (finding.rule, finding.severity, finding.layer) == (RULES[2], "warning", "moe")
    assert start <= finding.step < start + 100
    assert "4 of its 8 experts (0, 2, 4, 5)" in finding.message
    assert "expert 1 gets 50%" in finding.message


@pytest.mark.parametrize(
    "course",
    [
        {"shares": lambda step: [0.65, 0.2, 0.05, 0.02, 0.02, 0.02, 0.02, 0.02]},
        {"shares": lambda step: [0] + [1 / 7] * 7},
        {"shares": lambda step: NARROW if 3 < step < 110 else EVEN},
        {"shares": lambda step: np.roll(NARROW, step // 25)},
        {"shares": lambda step: EVEN, "tokens": 4},
        {
            "shares": lambda step: NARROW if 3 < step < 300 else EVEN,
            "loss": lambda step: 2 + 4 * 0.995**step,
        },
    ],
    ids=["uneven", "one idle", "recovers", "takes turns", "few tokens", "recovers slowly"],
)
def test_a_sound_router_may_be_uneven(run, course):
    assert verdicts(routing(run, 410, **course)) == []


def test_starved_experts_are_named_though_each_has_a_turn_now_and_then(run):
    def shares(step):
        return [0.24] * 4 + np.roll([0.02, 0.02, 0, 0], step // 25).tolist() if step > 3 else EVEN

    assert verdicts(routing(run, 310, shares)) == [(RULES[2], "warning", "moe")]


def test_experts_that_a_trained_router_never_chose_are_only_told(run):
    assert verdicts(routing(run, 210, lambda step: NARROW)) == [(RULES[2], "info", "moe")]


def test_a_run_that_ends_in_doubt_does_not_pass(run):
    result = routing(run, 60, lambda step: NARROW).finish()
    assert "too early to tell" in skipped(result)[RULES[2]]
