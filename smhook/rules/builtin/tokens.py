"""A sequence model's targets, against the tokens that it was fed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from smhook.capture.open_step import OpenStep
from smhook.rules.builtin.shapes import MISLED
from smhook.rules.context import at_line, noted, place_of
from smhook.rules.finding import Finding
from smhook.rules.parameters import Share
from smhook.rules.probe import FedProbe
from smhook.rules.rule import NetworkRule
from smhook.values import names
from smhook.values.statistics import Array
from smhook.values.step import Step

_FEWEST_TOKENS = 12
_SHORTEST = 4


class _Rows(NamedTuple):
    """A sequence in each row. The targets may be up to two positions shorter."""

    tokens: Array
    targets: Array
    counted: Array


class TokensProbe(FedProbe):
    """The token arrays that a model was fed, and the class numbers that its loss compared.

    All are NumPy arrays, from one pass of each of the first `LOOKS` looks. `may_be_masked` says
    that the loss may leave out more than `ignored`; `is_causal` that no position sees later ones;
    `may_shift` that the model moves values between positions itself.
    """

    LOOKS = 4

    def __call__(
        self,
        step: OpenStep,
        inputs: Sequence[Array],
        targets: Array,
        *,
        ignored: int | None,
        may_be_masked: bool,
        is_causal: bool,
        may_shift: bool,
        line: str | None = None,
    ) -> None:
        pairs = [rows for tokens in inputs for rows in _as_rows(tokens, targets, ignored)]
        if not pairs:
            return
        # An encoder may be fed the very targets, so one input that is shifted right settles it.
        shifts = (x for x in (1, 0, 2) if any(_is_shifted_by(x, rows) for rows in pairs))
        shift = next(shifts, None)
        facts: dict[str, Any] = {"shift": shift, "is_causal": is_causal, "may_shift": may_shift}
        if not (may_be_masked or shift == 0):  # an autoencoder must give back its padding too
            sides = (_padding(rows, side) for rows in pairs for side in (1, -1))
            facts["padding"], facts["token"] = max(sides)
        step.note(names.TOKENS, **facts, line=line)


def _as_rows(tokens: Array, targets: Array, ignored: int | None) -> Iterator[_Rows]:
    """Either axis may be that of time. Arrays that only count positions are passed over."""
    if tokens.ndim != 2 or any((np.diff(tokens, axis=x) == 1).all() for x in _long_axes(tokens)):
        return
    for axis in _long_axes(tokens):
        length, rest = divmod(targets.size, tokens.shape[1 - axis])
        if not rest and 0 <= tokens.shape[axis] - length <= 2:
            shaped = targets.reshape(-1, length) if axis else targets.reshape(length, -1).T
            yield _Rows(tokens if axis else tokens.T, shaped, shaped != ignored)


def _long_axes(tokens: Array) -> list[int]:
    return [axis for axis in (1, 0) if tokens.shape[axis] >= _SHORTEST and tokens.size]


def _is_shifted_by(shift: int, rows: _Rows) -> bool:
    """Only positions count where the right shift and a wrong one would differ."""
    span = min(rows.targets.shape[1], rows.tokens.shape[1] - max(shift, 1))
    tokens, rivals = (rows.tokens[:, x : x + span] for x in (shift, int(shift != 1)))
    telling = rows.counted[:, :span] & (tokens != rivals)
    matches = (rows.targets[:, :span] == tokens)[telling]
    return matches.size >= _FEWEST_TOKENS and bool(matches.mean() >= (0.8 if shift == 1 else 0.99))


def _padding(rows: _Rows, side: int) -> tuple[float, int]:
    """The share of the loss that is spent on padding at the right or left, and the target there.

    Padding is a token that ends rows in runs of several lengths, and is rare elsewhere.
    """
    tokens = rows.tokens[:, : rows.targets.shape[1]][:, ::-side]
    targets, counted = rows.targets[:, ::-side], rows.counted[:, ::-side]
    is_token = tokens == _commonest(tokens[:, 0])
    in_run = np.logical_and.accumulate(is_token, axis=1)
    inside = targets[:, :-1][in_run[:, 1:] & counted[:, :-1]]
    is_fixed = len(tokens) > 1 and not np.ptp(in_run.sum(axis=1))
    if not inside.size or is_fixed or (is_token & ~in_run).sum() > 0.1 * (~in_run).sum():
        return 0.0, 0
    target = _commonest(inside)
    share = (in_run & counted & (targets == target)).sum() / counted.sum()
    return (float(share), target) if (inside == target).mean() > 0.9 else (0.0, 0)


def _commonest(values: Array) -> int:
    unique, counts = np.unique(values, return_counts=True)
    return int(unique[counts.argmax()])


class _OfTokens(NetworkRule):
    """Judges once, from all the probe's looks, or those that a shorter run has."""

    def start(self) -> None:
        self._looks: list[tuple[Step, Mapping[str, Any]]] = []

    def observe(self, step: Step) -> Finding | None:
        self._looks += [(place_of(step), each) for each in noted(step, names.TOKENS)]
        return self.conclude() if len(self._looks) >= TokensProbe.LOOKS else None

    def conclude(self) -> Finding | None:
        looks, self._looks = self._looks, []
        return self._judge(looks[0][0], [facts for _, facts in looks]) if looks else None

    def _judge(self, step: Step, looks: Sequence[Mapping[str, Any]]) -> Finding | None:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class LabelAlignment(_OfTokens):
    """A language model's targets are its inputs unshifted, or shifted twice."""

    needs = "`health`, and a target for each input token in PyTorch or Keras"
    explains = ("padding_in_loss", "attention_collapse", *MISLED)

    def _judge(self, step: Step, looks: Sequence[Mapping[str, Any]]) -> Finding | None:
        self.has_data = True
        first, shifts = looks[0], {each["shift"] for each in looks}
        if shifts not in ({0}, {2}):
            return None
        if first["may_shift"]:
            self.skip_reason = "the model moves tokens between positions itself"
            return None
        targets = f"The targets of the loss{at_line(first)} are the input tokens"
        if shifts == {2}:
            return self.finding(
                step,
                f"{targets} two positions ahead, so the model learns to skip a token.",
                "Shift the targets only once. A Hugging Face model shifts `labels` itself: give "
                "it labels equal to input_ids.",
            )
        advice = "Shift the targets by one: feed tokens[:, :-1], and compare with tokens[:, 1:]."
        return self.finding(
            step,
            f"{targets} at the same positions, so the model only learns to copy what it sees.",
            advice if first["is_causal"] else f"In an autoencoder nothing is wrong. {advice}",
            severity="warning" if first["is_causal"] else "info",
        )


@dataclass(kw_only=True, eq=False)
class PaddingInLoss(_OfTokens):
    """Much of the loss is spent on positions where the input is padding."""

    threshold: Share = 0.25

    needs = "`health`, and a plain cross-entropy with a target for each input token"
    explains = ("class_imbalance", "confusion", "loss_spike")

    def _judge(self, step: Step, looks: Sequence[Mapping[str, Any]]) -> Finding | None:
        if not (known := [each for each in looks if "padding" in each]):
            return None
        self.has_data = True
        share = sum(each["padding"] for each in known) / len(known)
        if share <= self.threshold:
            return None
        worst = max(known, key=lambda each: each["padding"])
        token = worst["token"]
        return self.finding(
            step,
            f"{share:.0%} of the targets of the loss{at_line(worst)} are {token} where the input "
            "is padding, and the loss does not ignore them. It looks better than the model is.",
            self.context.worded(
                "Leave those positions out of the loss.",
                torch="Set those targets to -100. If no real target has that number, "
                f"ignore_index={token} does the same.",
                tensorflow="Give the Embedding mask_zero=True, or those positions a sample_weight "
                f"of 0. If no real target has that number, ignore_class={token} does the same.",
            ),
        )
