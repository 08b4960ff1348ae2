"""Routers that leave experts without tokens."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from smhook.capture.looks import FIRST_LOOKS, WATCHFUL
from smhook.capture.open_step import OpenStep
from smhook.rules.context import is_training, place_of
from smhook.rules.course import Course
from smhook.rules.finding import Finding, Severity
from smhook.rules.parameters import Count, Share
from smhook.rules.probe import FedProbe, on_host
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.statistics import Array
from smhook.values.step import Step

_FEWEST_LOOKS, _MOST_LOOKS = 3, 256
_CHOICES_PER_EXPERT = 40  # so that an idle one is no accident of the sample
_SETTLED = 50  # steps; a new router swings from one expert to another
_BUSY = 0.25  # of an even share
_NEARLY_ALL = 0.75
_MOST_LISTED = 12


class RoutingProbe(FedProbe):
    """A mixture of so many experts, and tensors with the numbers of those that tokens went to.

    `place` is as in TensorInfo.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Each mixture's experts that have ever been seen to get a token.
        self.chosen: dict[str, set[int]] = {}

    def __call__(
        self, step: OpenStep, name: str, experts: int, choices: list[Any], **place: Any
    ) -> None:
        def measure(*arrays: Array) -> None:
            counts = np.bincount(np.concatenate(arrays, axis=None), minlength=experts)
            self.chosen.setdefault(name, set()).update(np.flatnonzero(counts).tolist())
            step.probe(names.EXPERT_CHOICES + name, counts.sum(), **place)
            for expert, share in enumerate(counts / counts.sum()):
                step.probe(f"{names.EXPERT_SHARE}{name}/{expert}", share, **place)

        on_host(step, choices, measure)


def _counts_by_mixture(step: Step) -> dict[str, Array]:
    """How often each expert was chosen, by the name of the probe that has their sum."""
    counts = {}
    for name in (x for x in step.scalars if x.startswith(names.EXPERT_CHOICES)):
        stem = name.replace(names.EXPERT_CHOICES, names.EXPERT_SHARE, 1)
        shares: list[float] = []
        while (share := step.scalars.get(f"{stem}/{len(shares)}")) is not None:
            shares.append(share)
        counts[name] = step.scalars[name] * np.array(shares)
    return counts


class _Mixture:
    def __init__(self, experts: int) -> None:
        self.experts = experts
        #: The latest looks: as few as give a verdict.
        self.window: deque[tuple[Step, Array]] = deque(maxlen=_MOST_LOOKS)
        self.total = np.zeros(experts)
        #: Which were busy on one of the first looks, and since which look each has not been.
        self.was_busy = np.zeros(experts, bool)
        self.quiet_since: list[Step | None] = [None] * experts
        self.severity: Severity | None = None

    def add(self, place: Step, counts: Array, is_early: bool, steps: int) -> None:
        is_busy = counts >= _BUSY * counts.mean()
        self.was_busy |= is_busy & is_early
        pairs = zip(is_busy, self.quiet_since, strict=True)
        self.quiet_since = [None if busy else since or place for busy, since in pairs]
        window = self.window
        window.append((place, counts))
        self.total = np.sum([each for _, each in window], axis=0)
        while self.is_enough(steps, without=1):
            self.total -= window.popleft()[1]

    def is_enough(self, steps: int, without: int = 0) -> bool:
        if len(self.window) - without < _FEWEST_LOOKS:
            return False
        span = self.window[-1][0].mode_step - self.window[without][0].mode_step
        choices = self.total.sum() - without * self.window[0][1].sum()
        return bool(span >= steps and choices >= _CHOICES_PER_EXPERT * self.experts)


@dataclass(kw_only=True, eq=False)
class RouterCollapse(NetworkRule):
    """Many experts of a mixture get next to no tokens, and stay so."""

    threshold_idle: Share = 0.05
    threshold_experts: Share = 0.3
    num_steps: Count = 75

    needs = "`health` on three training steps of a PyTorch mixture of experts, not compiled"
    explains = (
        *("parameter_not_updated", "unchanged_tensor", "all_zero", "vanishing_gradient"),
        *("dead_relu", "loss_not_decreasing"),
    )

    def start(self) -> None:
        self._course = Course(self.context)
        #: Each over `num_steps`, and over a longer time.
        self._mixtures: dict[str, _Mixture] = {}
        self._longer: dict[str, _Mixture] = {}

    def observe(self, step: Step) -> Iterator[Finding]:
        found = _counts_by_mixture(step) if is_training(step) else {}
        if not found:
            return
        self._course.add(step, {})
        for name, counts in found.items():
            if name not in self._mixtures or self._mixtures[name].experts != len(counts):
                self._mixtures[name], self._longer[name] = (_Mixture(len(counts)) for _ in range(2))
            mixture, longer = self._mixtures[name], self._longer[name]
            if mixture.severity == "warning":
                continue
            is_ripe = self._follow(mixture, step, counts, self.num_steps)
            is_long_ripe = self._follow(longer, step, counts, self.num_steps * 3 // 2)
            self.has_data |= mixture.is_enough(0)
            if is_ripe and self._is_narrow(mixture.total):
                finding = self._describe(name, mixture, self._idle(mixture.total))
            elif is_long_ripe and (is_starved := self._starved(longer.total)).any():
                finding = self._describe(name, longer, is_starved)
            else:
                if self._is_narrow(counts):
                    self.context.look_again(step, WATCHFUL)
                continue
            mixture.severity = finding.severity
            yield finding

    def _follow(self, mixture: _Mixture, step: Step, counts: Array, steps: int) -> bool:
        """Whether its window can now be judged."""
        course = self._course
        mixture.add(place_of(step), counts, course.age <= FIRST_LOOKS, steps)
        # Sound routers too pass through a collapse, while the first and easy things are learnt.
        first_age = course.age - step.mode_step + mixture.window[0][0].mode_step
        return first_age > _SETTLED and not course.is_learning_fast and mixture.is_enough(steps)

    def conclude(self) -> None:
        for name, mixture in self._mixtures.items():
            place, counts = mixture.window[-1]
            is_in_doubt = mixture.is_enough(0) and self._starved(mixture.total).any()
            if is_in_doubt or (self._is_narrow(counts) and self._is_narrow(mixture.total)):
                self.skip_reason = (
                    f"no data: experts of {place.infos[name].layer} are idle at step "
                    f"{place.mode_step}, and it is too early to tell whether they stay so"
                )

    def _idle(self, counts: Array) -> Array:
        return np.asarray(counts <= self.threshold_idle * counts.mean())

    def _starved(self, counts: Array) -> Array:
        """The less busy half, if it gets little. Idle experts may each have a turn now and then."""
        is_lesser = counts.argsort().argsort() < (len(counts) + 1) // 2
        is_little = counts[is_lesser].mean() < 3 * self.threshold_idle * counts.mean()
        return np.asarray(is_lesser & is_little)

    def _is_narrow(self, counts: Array) -> bool:
        """Beyond those that an even router would leave out of so small a sample."""
        idle, by_chance = self._idle(counts).mean(), math.exp(-counts.mean())
        return bool(idle > 0 and idle >= self.threshold_experts + by_chance - 1e-3)

    def _describe(self, name: str, mixture: _Mixture, is_idle: Array) -> Finding:
        shares = mixture.total / mixture.total.sum()
        idle, (first, _), (last, _) = np.flatnonzero(is_idle), mixture.window[0], mixture.window[-1]
        all_quiet = max((mixture.quiet_since[x] or first for x in idle), key=lambda x: x.mode_step)
        listed = ", ".join(map(str, idle[:_MOST_LISTED])) + ", ..." * (len(idle) > _MOST_LISTED)
        # A trained router leaves many experts out of narrow data, from the first step on.
        has_lost = mixture.was_busy[idle].mean() >= self.threshold_experts
        is_harmful = (has_lost or is_idle.mean() >= _NEARLY_ALL) and not self._course.is_solved
        return self.finding(
            min(all_quiet, first, key=lambda x: x.mode_step),
            f"{len(idle)} of its {mixture.experts} experts ({listed}) get next to no tokens: "
            f"{shares[idle].sum():.1%} together from step {first.mode_step} to {last.mode_step}, "
            f"where expert {shares.argmax()} gets {shares.max():.0%} and an even share is "
            f"{1 / mixture.experts:.1%}. An idle expert does not learn.",
            "Turn on the load-balancing loss or give it more weight, add noise to the router, or "
            "lower the learning rate.",
            severity="warning" if is_harmful else "info",
            tensor=name,
        )
